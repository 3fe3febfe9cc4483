import dataclasses
import functools
import zlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from charm_models import GPT, ModelConfig, build_step, preset
from charm_models.model import cross_entropy
from charm_models.model.weights import inventory, stored_names
from flax import nnx
from models.plain_gpt import GEMMA, GPT2, LLAMA, assert_close, mesh, random_tokens, random_weights

from models import plain_gpt

TOKENS, EVERY = random_tokens(3, 23), np.ones((3, 22), bool)
LEANEST = "recompute_attention"


@functools.cache
def expected_logits(config):
    return jax.jit(plain_gpt.logits, static_argnums=0)(config, random_weights(config), TOKENS)


def expected(config, tokens=TOKENS, counted=EVERY):
    """The loss and its gradients."""
    return plain_gpt.mean_loss_and_gradients(config, random_weights(config), tokens, counted)


def loss_and_gradients(model, *arguments):
    value, gradients = nnx.jit(nnx.value_and_grad(lambda model: model.loss(*arguments)))(model)
    return value, stored_names.arrays(gradients)


@pytest.mark.parametrize(
    ("config", "sizes"),
    [
        (LLAMA, {"data": 2, "tensor": 3, "explicit": True}),
        (GPT2, {"seq": 2, "tensor": 2, "explicit": True}),
    ],
)
def test_logits_at_an_odd_batch_length_and_vocabulary(config, sizes):
    model = GPT(config, mesh=mesh(**sizes), arrays=random_weights(config))
    assert_close(model(TOKENS), expected_logits(config))


@pytest.mark.parametrize(
    ("config", "sizes", "options"),
    [
        (GEMMA, {"data": 2, "seq": 2, "tensor": 2}, {"tensor_mode": "barrier", "remat": "offload"}),
        (LLAMA, {"tensor": 4, "explicit": True}, {"tensor_mode": "barrier"}),  # copied key heads
        (
            GPT2,
            {"data": 2, "tensor": 2},
            {"tensor_mode": "overlap", "remat": LEANEST},
        ),  # a head of zeros
        (GPT2, {"tensor": 3}, {"tensor_mode": "barrier"}),  # a hidden unit of zeros
    ],
)
def test_gradients(config, sizes, options):
    model = GPT(config, mesh=mesh(**sizes), arrays=random_weights(config), **options)
    value, gradients = loss_and_gradients(model, TOKENS)
    assert_close(value, expected(config)[0])
    assert_close(gradients, expected(config)[1])


def test_bfloat16_arithmetic_keeps_float32_weights_and_gradients():
    model = GPT(GPT2, mesh=mesh(seq=2), arrays=random_weights(GPT2), dtype=jnp.bfloat16)
    value, gradients = loss_and_gradients(model, TOKENS)
    assert {gradient.dtype for gradient in gradients.values()} == {np.dtype("float32")}
    assert 0 < abs(value - expected(GPT2)[0]) < 0.02
    assert_close(gradients, expected(GPT2)[1], tolerance=0.05)


def test_without_remat_the_loss_is_a_mean_over_tokens_and_not_over_shards():
    model, tokens = GPT(LLAMA, mesh=mesh(seq=4), arrays=random_weights(LLAMA), remat=False), TOKENS
    run = nnx.jit(nnx.value_and_grad(lambda model, mask: model.loss(tokens, mask)))
    for mask in (np.ones((3, 23), bool), np.arange(3 * 23).reshape(3, 23) == 5):
        value, gradients = run(model, mask)
        wanted = expected(LLAMA, counted=mask[:, 1:])
        assert_close(value, wanted[0])
        assert_close(stored_names.arrays(gradients), wanted[1])
    nothing = run(model, np.zeros((3, 23), bool))
    assert not any(np.any(leaf) for leaf in jax.tree.leaves(nothing))


def test_packed_documents_count_as_if_each_stood_alone():
    arrays, ids = random_weights(GPT2), np.repeat([[7, 2, 7]], [4, 9, 10], 1) << 32
    model = GPT(GPT2, mesh=mesh(seq=2, explicit=True), arrays=arrays)
    alone = expected(GPT2, *plain_gpt.each_alone(np.split(TOKENS[0], [4, 13]), 23))
    assert_close(model.loss(TOKENS[:1], segment_ids=ids), alone[0])


def test_a_loss_past_the_models_length_warns():
    model = GPT(dataclasses.replace(LLAMA, max_length=22), arrays=random_weights(LLAMA))
    with pytest.warns(UserWarning, match="23 tokens are more than the 22"):
        jax.eval_shape(lambda: model.loss(TOKENS))


def test_the_loss_in_chunks_equals_the_whole(monkeypatch):
    monkeypatch.setattr(cross_entropy, "LOGITS_AT_ONCE", 30)
    random = np.random.default_rng(0)
    hidden, table = (random.standard_normal(shape, np.float32) for shape in [(2, 11, 4), (5, 4)])
    targets = random.integers(-1, 5, (2, 11))

    def whole(hidden, table):
        return -3 * (jax.nn.log_softmax(hidden @ table.T) * jax.nn.one_hot(targets, 5)).sum()

    def chunked(hidden, table):
        return -3 * cross_entropy.log_likelihood(hidden, table, targets)

    actual, wanted = (
        jax.jit(jax.value_and_grad(f, (0, 1)))(hidden, table) for f in (chunked, whole)
    )
    assert_close(actual[0], wanted[0])
    assert_close(actual[1], wanted[1])


def test_a_long_sequence_never_has_all_its_logits():
    config = dataclasses.replace(LLAMA, vocab_size=100_003, layers=1)
    step, state, batch = build_step(config, mesh(seq=1), batch=64, length=512, abstract=True)
    temporary = step.lower(state, batch).compile().memory_analysis().temp_size_in_bytes
    assert temporary < 64 * 512 * 100_003 * 4 / 4


def test_a_seed_gives_the_same_sharded_weights_on_any_mesh():
    one = GPT(LLAMA, seed=3).arrays()
    many = GPT(LLAMA, seed=3, mesh=mesh(data=2, seq=2, tensor=2)).arrays()
    jax.tree.map(np.testing.assert_array_equal, one, many)
    for name in inventory.matrices(LLAMA):
        assert many[name].addressable_shards[0].data.size * 8 == many[name].size
    for name, deviation in {"up": 0.02, "down": 0.01}.items():  # As in every release.
        key = jax.random.fold_in(jax.random.key(3), zlib.crc32(name.encode()))
        assert_close(one[name], deviation * jax.random.normal(key, one[name].shape), 1e-6)


def test_the_ambient_mesh_is_the_default():
    with jax.set_mesh(jax.make_mesh((2,), ("seq",))):
        logits = GPT(LLAMA, arrays=random_weights(LLAMA))(jnp.asarray(TOKENS[:, :20]))
    assert logits.addressable_shards[0].data.shape == (3, 10, 37)
    assert_close(logits, expected_logits(LLAMA)[:, :20])


def test_presets_have_their_sizes():
    assert inventory.count_parameters(preset("gpt3-350m")) == 355_871_744
    assert inventory.count_parameters(preset("llama3-8b")) == 8_030_261_248
    assert inventory.count_parameters(preset("gpt3-1.3b")) == 1_315_723_264


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda model: model(TOKENS[0]), r"shape \(23,\); give \[batch, length\]"),
        (lambda model: model(TOKENS + 0.0), "float64; give integers"),
        (lambda model: model(TOKENS + 37), "outside the model's 0 to 36"),
        (lambda model: model(random_tokens(1, 24)), "24 is more than this model's 23"),
        (lambda model: model.loss(TOKENS, TOKENS[0]), "mask has shape"),
        (lambda model: model.log_probabilities(TOKENS, temperature=0), "temperature is 0"),
        (lambda model: GPT(LLAMA, arrays=model.arrays()), "weight 'attention_bias' has shape"),
        (lambda model: GPT(GPT2, mesh=mesh(model=2)), "axis 'model'; use only data, seq, tensor"),
        (lambda model: GPT(GPT2, dtype="int8"), "can't compute in int8"),
        (lambda model: GPT(GPT2, tensor_mode="fast"), "unknown tensor mode 'fast'"),
        (lambda model: model(TOKENS, TOKENS[0]), "segment_ids has shape"),
        (lambda model: ModelConfig(windows=(0,)), "a window is 0"),
        (lambda model: ModelConfig(activation="relu"), "unknown activation 'relu'"),
        (lambda model: ModelConfig(heads=4, kv_heads=3), "kv_heads that divides 4"),
    ],
)
def test_mistakes_are_named(make, message):
    with pytest.raises(ValueError, match=message):
        make(GPT(GPT2, arrays=random_weights(GPT2)))
