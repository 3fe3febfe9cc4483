"""An unsharded Qwen3.5 that shares no code with the real one, and recurs token by token."""

import jax
import jax.numpy as jnp
import numpy as np


def normed(config, x, scale):
    return scale * x / jnp.sqrt((x * x).mean(-1, keepdims=True) + config.norm_epsilon)


def attention(config, w, x):
    length, half = x.shape[1], config.head_dim // 8
    turns = np.exp(
        1j * np.outer(np.arange(length), config.rotary_base ** (-np.arange(half) / half))
    )

    def rotate(y):
        turned = (y[..., :half] + 1j * y[..., half : 2 * half]) * turns[:, None]
        return jnp.concatenate([turned.real, turned.imag, y[..., 2 * half :]], -1)

    q, gate = jnp.split(jnp.tensordot(x, w["query"], 1), 2, -1)
    k, v = (
        jnp.repeat(jnp.tensordot(x, w[name], 1), config.heads // config.kv_heads, 2)
        for name in ("key", "value")
    )
    q, k = (rotate(normed(config, y, 1 + w[f"{n}_scale"])) for y, n in [(q, "query"), (k, "key")])
    scores = jnp.einsum("bqnh,bknh->bnqk", q, k) * config.head_dim**-0.5
    chances = jax.nn.softmax(jnp.where(np.tri(length, dtype=bool), scores, -jnp.inf))
    attended = jnp.einsum("bnqk,bknh->bqnh", chances, v)
    return jnp.tensordot(attended * jax.nn.sigmoid(gate), w["out"], 2)


def delta_net(config, w, x):
    (rows, length, _), size, heads = x.shape, config.linear_key_dim, config.linear_heads
    padded = jnp.pad(jnp.tensordot(x, w["qkv"], 1), [(0, 0), (3, 0), (0, 0), (0, 0)])
    y = jax.nn.silu(sum(padded[:, n : n + length] * w["conv"][n] for n in range(4)))
    q, k = (
        jnp.repeat(z / jnp.sqrt((z * z).sum(-1, keepdims=True) + 1e-6), heads // y.shape[2], 2)
        for z in (y[..., :size], y[..., size : 2 * size])
    )
    v = y[..., 2 * size :].reshape(rows, length, heads, -1)
    decay = jnp.exp(-jnp.exp(w["log_rate"]) * jax.nn.softplus(x @ w["decay"] + w["step_bias"]))

    def token(state, inputs):
        q, k, v, decay, beta = inputs
        state = state * decay[..., None, None]
        error = v - jnp.einsum("bnkv,bnk->bnv", state, k)
        state += jnp.einsum("bnk,bnv,bn->bnkv", k, error, beta)
        return state, jnp.einsum("bnkv,bnk->bnv", state, q) * size**-0.5

    inputs = [z.swapaxes(0, 1) for z in (q, k, v, decay, jax.nn.sigmoid(x @ w["beta"]))]
    out = jax.lax.scan(token, jnp.zeros((rows, heads, size, v.shape[-1])), inputs)[1].swapaxes(0, 1)
    gate = jax.nn.silu(jnp.tensordot(x, w["output_gate"], 1))
    return jnp.tensordot(normed(config, out, w["output_scale"]) * gate, w["readout"], 2)


def logits(config, weights, tokens):
    """For a config whose `layer_types` repeat a whole number of times."""
    ends = {name: weights[name] for name in ("embedding", "unembedding", "final_scale")}
    pattern = config.layer_types
    periods = config.layers // len(pattern)
    stacked = {n: w.reshape(periods, -1, *w.shape[1:]) for n, w in weights.items() if n not in ends}

    def period(x, stacked):
        for number, kind in enumerate(pattern):
            linear, index = kind == "linear_attention", pattern[:number].count(kind)
            w = {
                name.removeprefix("linear_"): value[index]
                for name, value in stacked.items()
                if name.startswith("linear_") == linear
            }
            mixer = delta_net if linear else attention
            x += mixer(config, w, normed(config, x, 1 + w["attention_scale"]))
            y = normed(config, x, 1 + w["mlp_scale"])
            x += (jax.nn.silu(y @ w["gate"]) * (y @ w["up"])) @ w["down"]
        return x, None

    x = jax.lax.scan(period, jnp.asarray(ends["embedding"])[tokens], stacked)[0]
    return normed(config, x, 1 + ends["final_scale"]) @ ends["unembedding"].T
