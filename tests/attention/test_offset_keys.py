"""In 16 bits, an offset that all keys share stays out of the gradient of the queries."""

import cases
import gpus
import jax
import jax.numpy as jnp
import numpy as np
import plain_cudnn
import pytest

from charm_jax import Topology, dot_product_attention, reference
from charm_jax.executor import centering
from charm_jax.kernels.cudnn import CudnnKernel

OFFSETS = {
    "100 on every channel": lambda shape: np.full(shape, 100.0),
    "a bias of rms 27": lambda shape: 27 * np.random.default_rng(3).standard_normal(shape),
}


def with_offset(offset="100 on every channel", length=32, **sizes):
    arrays = cases.qkv(length, **{"batch": 1, "heads": 2, "size": 32} | sizes)
    batch, _, heads, size = arrays["key"].shape
    arrays["key"] = arrays["key"] + OFFSETS[offset]((batch, 1, heads, size))
    return {name: x.astype(jnp.bfloat16) for name, x in arrays.items()} | {"is_causal": True}


def errors(arguments, *positional, pulled=("out",), **how):
    found, expected = cases.run(arguments, *positional, pulled=pulled, **how)
    return {name: reference.error(found[name], expected[name]) for name in expected}


@pytest.mark.parametrize("offset", OFFSETS)
@pytest.mark.parametrize("kernel", ["xla", CudnnKernel(plain_cudnn)], ids=["xla", "cudnn"])
def test_on_one_device(kernel, offset):
    assert max(errors(with_offset(offset), implementation=kernel).values()) < 0.015


@pytest.mark.parametrize("gpu", ["h100", "b200", "a100"], indirect=True)
def test_on_the_pallas_kernels(gpu):
    """One offset in each example of the batch, with sinks, which keep rows from summing to zero."""
    examples = [with_offset(offset) for offset in OFFSETS]
    arrays = {
        name: np.concatenate([x[name] for x in examples]) for name in ("query", "key", "value")
    }
    arguments = arrays | {"is_causal": True, "sinks": np.float32([-np.inf, 0])}
    found, expected = cases.run(arguments, pulled=("out",), implementation=gpus.kernel(gpu))
    for example, head in np.ndindex(2, 2):
        gradients = (x["query"][example, :, head] for x in (found, expected))
        assert reference.error(*gradients) < 0.015


def test_these_inputs_need_the_centering(monkeypatch):
    monkeypatch.setattr(centering, "key_center", lambda *_: None)
    assert errors(with_offset(length=31))["query"] > 0.1  # A shape that no other test has traced.


SHARDED = {
    "sinks and a pulled residual, under charm": (
        {"sinks": np.float32([40, -30, 90, 0])},
        {"schedule": "charm", "topology": Topology(2), "pulled": ("out", "residual")},
    ),
    "a bias, on slices of heads and batch": (
        {"bias": np.random.default_rng(1).standard_normal((1, 4, 30, 30), np.float32)},
        {"schedule": "all_to_all"},
    ),
    "a soft cap and a pulled residual": (
        {"logits_soft_cap": 50.0},
        {"schedule": "all_gather", "pulled": ("out", "residual")},
    ),
    "dropout and a soft cap, in a ring": (
        {"logits_soft_cap": 50.0},
        {"schedule": "ring", "dropout_rate": 0.2, "dropout_rng": jax.random.key(0)},
    ),
}


@pytest.mark.parametrize(("arguments", "how"), SHARDED.values(), ids=SHARDED)
def test_over_devices_that_pad_the_sequence(arguments, how):
    arrays = with_offset("a bias of rms 27", length=30, batch=2, heads=4)
    found = errors(arrays | arguments, 4, **how, **cases.over(4))
    assert max(found.values()) < 0.02, found


def test_hidden_slots_do_not_count_as_keys():
    arrays = with_offset() | {"key_value_seq_lengths": np.array([20])}
    arrays["key"][:, 20:] = 0
    assert errors(arrays)["query"] < 0.015


def test_a_row_hidden_by_a_huge_bias_keeps_its_weights():
    """Its logits are rounded away, so each of its keys has the same weight in both passes."""
    query, key, value, _ = with_offset().values()
    bias = np.full((1, 1, 1, 32), -1e12, np.float32)
    gradient = jax.grad(lambda x: dot_product_attention(query, key, x, bias=bias).sum())
    np.testing.assert_allclose(np.float32(jax.jit(gradient)(value)), 1.0, rtol=2**-7)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_subtracting_the_center_is_exact_and_enlarges_nothing(dtype):
    rng = np.random.default_rng(0)
    middle, width = np.exp(rng.uniform(-12, 10, (2, 1, 4000)))
    keys = (middle + np.minimum(width, 2 * middle) * rng.uniform(-1, 1, (16, 4000))).astype(dtype)
    center = np.asarray(jax.jit(centering._exact_center)(keys.min(0), keys.max(0)))
    exact = np.float64(keys) - np.float64(center)
    np.testing.assert_array_equal(np.float64(keys - center), exact)
    assert (abs(exact) <= abs(np.float64(keys))).all()
    assert (center != 0).mean() > 0.5
