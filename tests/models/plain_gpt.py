"""An unsharded GPT that shares no code with the real one, and small models to compare with it."""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from charm_models import ModelConfig
from charm_models.model.weights import inventory

from models import plain_qwen3_5

LLAMA = ModelConfig("llama", 37, 2, 24, 20, heads=4, kv_heads=2, head_dim=6, tied_embeddings=False)
GPT2 = ModelConfig("gpt2", 37, 2, 24, 20, heads=3, kv_heads=3, head_dim=8, max_length=23)
GEMMA = dataclasses.replace(
    LLAMA,
    family="gemma3",
    tied_embeddings=True,
    windows=(5, None),
    window_rotary_base=20.0,
    attention_scale=0.25,
)

# Two periods of its pattern. A `tensor` axis of 2 divides its heads, and one of 3 does not.
QWEN3_5 = dataclasses.replace(
    LLAMA,
    family="qwen3_5",
    layers=6,
    layer_types=("linear_attention", "linear_attention", "attention"),
    head_dim=16,
    linear_key_dim=6,
    linear_value_dim=5,
)


def mesh(explicit=False, **sizes):
    devices = np.array(jax.devices()[: math.prod(sizes.values())]).reshape(tuple(sizes.values()))
    kind = jax.sharding.AxisType.Explicit if explicit else jax.sharding.AxisType.Auto
    return jax.sharding.Mesh(devices, tuple(sizes), axis_types=(kind,) * len(sizes))


def random_weights(config, seed=0):
    """Large enough that attention is far from uniform, and no bias or scale is neutral."""
    random = np.random.default_rng(seed)
    return {
        name: (name.endswith("scale") + 0.3 * random.standard_normal(shape)).astype(np.float32)
        for name, shape in inventory.shapes(config).items()
    }


def random_tokens(*shape):
    return np.random.default_rng(1).integers(37, size=shape)


def logits(config, w, tokens):
    if config.family == "qwen3_5":
        return plain_qwen3_5.logits(config, w, tokens)
    length, half = tokens.shape[1], config.head_dim // 2
    gpt2, gemma = config.family == "gpt2", config.family == "gemma3"

    def norm(x, w, name):
        x = x - gpt2 * x.mean(-1, keepdims=True)
        x = x / jnp.sqrt((x * x).mean(-1, keepdims=True) + config.norm_epsilon)
        return x * (gemma + w[f"{name}_scale"]) + w.get(f"{name}_bias", 0)

    def gemma_norm(x, w, name):
        return norm(x, w, name) if gemma else x

    def project(x, w, name, axes=1):
        return jnp.tensordot(x, w[name], axes) + w.get(f"{name}_bias", 0)

    def rotate(x, base):
        angles = np.outer(np.arange(length), base ** (-np.arange(half) / half))
        turned = (x[..., :half] + 1j * x[..., half:]) * np.exp(1j * angles)[:, None]
        return x if gpt2 else jnp.concatenate([turned.real, turned.imag], -1)

    x = jnp.asarray(w["embedding"])[tokens] + (w["positions"][:length] if gpt2 else 0)
    x = x * math.sqrt(config.width) ** gemma
    for number in range(config.layers):
        window = config.windows[number % len(config.windows)]
        base = (window and config.window_rotary_base) or config.rotary_base
        seen = np.tri(length) > np.tri(length, k=-(window or length))
        layer = {name: value[number] for name, value in w.items()}
        q, k, v = (
            project(norm(x, layer, "attention"), layer, n) for n in ("query", "key", "value")
        )
        k, v = (jnp.repeat(y, config.heads // config.kv_heads, 2) for y in (k, v))
        q, k = (rotate(gemma_norm(y, layer, n), base) for y, n in [(q, "query"), (k, "key")])
        scale = config.attention_scale or 1 / math.sqrt(config.head_dim)
        scores = jnp.einsum("bqnh,bknh->bnqk", q, k) * scale
        chances = jax.nn.softmax(jnp.where(seen, scores, -jnp.inf))
        y = project(jnp.einsum("bnqk,bknh->bqnh", chances, v), layer, "out", 2)
        x = x + gemma_norm(y, layer, "post_attention")
        y = norm(x, layer, "mlp")
        up = project(y, layer, "up")
        activation = jax.nn.gelu if gemma else jax.nn.silu
        y = jax.nn.gelu(up) if gpt2 else up * activation(project(y, layer, "gate"))
        x = x + gemma_norm(project(y, layer, "down"), layer, "post_mlp")
    return norm(x, w, "final") @ w.get("unembedding", w["embedding"]).T


def losses(config, w, tokens):
    """`[B, T - 1]`: of each token but the first."""
    log_p = jax.nn.log_softmax(logits(config, w, tokens[:, :-1]))
    return -jnp.take_along_axis(log_p, tokens[:, 1:, None], -1)[..., 0]


@functools.partial(jax.jit, static_argnums=0)
def mean_loss_and_gradients(config, w, tokens, counted):
    """`counted` is as `losses`. Tests that differ only in it share one compilation."""
    return jax.value_and_grad(lambda w: losses(config, w, tokens).mean(where=counted))(w)


def each_alone(documents, length):
    """As `mean_loss_and_gradients` takes them: a row each, whose padding doesn't count."""
    rows = np.stack([np.pad(tokens, (0, length - len(tokens))) for tokens in documents])
    return rows, np.arange(1, length) < np.array([[len(tokens)] for tokens in documents])


def assert_close(actual, expected, tolerance=2e-5):
    """Relative to each tree's largest value: some gradients are zero but for rounding."""
    largest = max(np.abs(leaf).max() for leaf in jax.tree.leaves(expected))
    jax.tree.map(
        lambda a, b: np.testing.assert_allclose(a, b, rtol=0, atol=tolerance * largest),
        actual,
        expected,
    )
