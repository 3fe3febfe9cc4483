"""Inputs at the edges of floating point, against float64 or a value known in closed form."""

import functools

import cases
import gpus
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from charm_jax import Topology, dot_product_attention, reference
from charm_jax.kernels.xla import XlaKernel

CHARM = {"schedule": "charm", "topology": Topology(2)}


def over(shards, **how):
    return {"mesh": cases.mesh(seq=shards), **how} if shards > 1 else {}


def with_gradients(attend, arrays, d_out):
    def both(d_out, *inputs):
        out, back = jax.vjp(attend, *inputs)
        return out, *back(d_out)

    found = jax.jit(both)(d_out, *arrays.values())
    return dict(zip(("out", *arrays), jax.device_get(found), strict=True))


@pytest.mark.parametrize(
    ("shards", "queries", "dtype", "bias"),
    [
        (1, 6, "float32", -1e9),
        (4, 6, "float32", -1e9),
        (4, 6, "bfloat16", np.finfo(np.float32).min),
        (4, 1, "float32", -1e9),
    ],
    ids=["one device", "four", "bfloat16 with the lowest bias", "decoding"],
)
def test_a_huge_bias_on_a_whole_row(shards, queries, dtype, bias):
    zeros, value = np.zeros((1, 6, 1, 1), dtype), np.arange(6).reshape(1, 6, 1, 1).astype(dtype)
    arrays = {"query": zeros[:, :queries], "key": zeros, "value": value}
    options = {"bias": np.full((1, 1, queries, 6), bias, np.float32), **over(shards, **CHARM)}
    attend = functools.partial(dot_product_attention, **options)
    found = with_gradients(attend, arrays, 1 + zeros[:, :queries])
    tolerance = 1e-6 if dtype == "float32" else 2**-7
    np.testing.assert_allclose(np.float32(found["out"]), 2.5, tolerance)
    np.testing.assert_allclose(np.float32(found["value"]), queries / 6, tolerance)


def test_left_padding_by_a_bias_has_the_gradients_of_jax_nn():
    """Under a causal mask, the first queries see nothing but padding."""
    arrays, d_out = cases.qkv(16), cases.qkv(16)["query"][::-1]
    options = {"bias": np.where(np.arange(16) < 5, -1e9, 0)[None, None, None], "is_causal": True}
    expected = with_gradients(
        functools.partial(jax.nn.dot_product_attention, **options), arrays, d_out
    )
    options |= over(2, implementation=XlaKernel(largest_block=4, smallest_block=2))
    found = with_gradients(functools.partial(dot_product_attention, **options), arrays, d_out)
    cases.assert_close(found, expected)


@pytest.mark.parametrize("shards", [1, 4])
def test_large_logits_are_as_near_float64_as_those_of_jax_nn(shards):
    arrays = cases.qkv(32, batch=1, heads=2, size=48)
    d_out = arrays["value"][:, ::-1].copy()
    arrays["query"] *= 600
    arrays["key"] *= 600
    expected = reference.attention(**arrays, d_out=d_out)
    assert expected["residual"].max() > 1e6
    ours = functools.partial(dot_product_attention, **over(shards, **CHARM))
    found, rival = (with_gradients(f, arrays, d_out) for f in (ours, jax.nn.dot_product_attention))
    for name in ("out", "value"):
        errors = [reference.error(x[name], expected[name]) for x in (found, rival)]
        assert errors[0] <= max(errors[1], 1e-6), name


def test_a_traced_scale_is_not_rounded_into_the_query():
    query, key, value = cases.qkv(8, dtype=np.float32).values()
    query, key, value = (x.astype(np.float16) for x in (query * 1000, key / 1000, value))
    attend = functools.partial(dot_product_attention, query, key, value, **over(2))
    traced = jax.jit(lambda scale: attend(scale=scale))(100.0)
    assert np.isfinite(traced).all()
    np.testing.assert_array_equal(traced, attend(scale=100.0))


@pytest.mark.parametrize("shards", [1, 4])
def test_a_traced_scale_has_a_gradient(shards):
    check_traced_scale(cases.qkv(16), 1e-5, **over(shards, **CHARM))


def check_traced_scale(arrays, tolerance, **how):
    d_out = arrays["query"][:, ::-1].copy()

    @jax.jit
    def gradients(scale, *inputs):
        def attend(scale, *inputs):
            return dot_product_attention(*inputs, scale=scale, is_causal=True, **how)

        return jax.vjp(attend, scale, *inputs)[1](d_out)

    def solved(scale):
        return reference.attention(**arrays, d_out=d_out, scale=scale, is_causal=True)

    for scale in (0.1, -0.2, 0.0):
        d_scale, *found = gradients(scale, *arrays.values())
        expected = {name: solved(scale)[name] for name in arrays}
        cases.assert_close(dict(zip(arrays, found, strict=True)), expected, tolerance)
        change = solved(scale + 1e-6)["out"] - solved(scale - 1e-6)["out"]
        assert d_scale == pytest.approx((change * d_out).sum() / 2e-6, rel=10 * tolerance)


def test_a_traced_scale_on_the_pallas_kernel(gpu):
    arrays = cases.qkv(128, batch=1, heads=1, kv_heads=1, size=64, dtype=np.float16)
    check_traced_scale(arrays, 2e-3, implementation=gpus.kernel(gpu))


def second_derivative(attend, query, key, value):
    gradient = jax.grad(lambda *x: jnp.square(attend(*x, is_causal=True)).sum(), (0, 1, 2))
    return jax.jvp(gradient, (query, key, value), (value.repeat(2, 2), value, key))[1]


@pytest.mark.parametrize("schedule", ["ring", "charm"])
def test_second_derivatives(schedule):
    ours = functools.partial(dot_product_attention, **over(4, **CHARM | {"schedule": schedule}))
    found, expected = (
        jax.jit(functools.partial(second_derivative, attend))(*cases.qkv(16).values())
        for attend in (ours, jax.nn.dot_product_attention)
    )
    assert max(map(reference.error, found, map(np.float64, expected))) < 1e-5


def test_the_pallas_kernel_refuses_second_derivatives():
    attend = functools.partial(dot_product_attention, implementation="pallas")
    arrays = cases.qkv(128, size=64, dtype=jnp.bfloat16).values()
    with pytest.raises(NotImplementedError, match=r'second derivatives.*"xla"'):
        jax.eval_shape(functools.partial(second_derivative, attend), *arrays)


def test_nan_in_a_padded_rows_cotangent_leaves_the_sinks_gradient_finite():
    arrays = cases.qkv(8) | {"sinks": np.float32([0, 1, 2, 3])}
    lengths, d_out = np.array([8, 5]), cases.qkv(8)["query"][::-1].copy()
    d_out[1, 5:] = 0
    expected = reference.attention(**arrays, d_out=d_out, query_seq_lengths=lengths)
    d_out[1, 5:] = np.nan

    def attend(query, key, value, sinks):
        options = {"sinks": sinks, "query_seq_lengths": lengths, **over(2)}
        return dot_product_attention(query, key, value, **options)

    del expected["residual"]
    cases.assert_close(with_gradients(attend, arrays, d_out), expected)


def features(dtype):
    rng = np.random.default_rng(2)
    return {
        "is_causal": True,
        "bias": rng.standard_normal((1, 4, 16, 16)).astype(dtype),
        "sinks": rng.standard_normal(4).astype(dtype),
        "alibi_slopes": (rng.random(4) / 8).astype(dtype),
        "logits_soft_cap": 3.0,
    }


def test_float64_is_float64_throughout():
    arrays = cases.qkv(16, dtype=np.float64) | features(np.float64)
    with jax.enable_x64(True):
        cases.check(arrays, 4, tolerance=1e-12, **over(4, **CHARM))


@pytest.mark.parametrize("queries", [16, 1], ids=["a plan", "decoding"])
def test_under_jaxs_checking_modes(queries):
    arrays = cases.qkv(queries, 16, dtype=jnp.bfloat16)
    options = features(np.float32) | {"key_value_seq_lengths": np.array([16, 9]), "query_offset": 3}
    options["bias"] = options["bias"][:, :, :queries]
    arrays["sinks"], d_out = options.pop("sinks"), arrays["query"][::-1]
    expected = reference.attention(**arrays, **options, d_out=d_out)

    def attend(query, key, value, sinks):
        return dot_product_attention(query, key, value, sinks=sinks, **options, **over(2))

    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        found = with_gradients(attend, arrays, d_out)
    cases.assert_close(found, {name: expected[name] for name in found}, 3e-2)


@pytest.mark.every_jax
@pytest.mark.parametrize("queries", [128, 1])
def test_the_pallas_kernels_lower_under_jaxs_checking_modes(queries):
    def attend(query, key, value):
        options = {"is_causal": True, "sinks": np.float32([0, 1, 2, 3]), "logits_soft_cap": 30.0}
        return dot_product_attention(query, key, value, **options, implementation="pallas")

    arrays = cases.qkv(queries, 128, size=64, dtype=jnp.bfloat16).values()
    both = jax.jit(lambda *x: jax.vjp(attend, *x)[1](x[0]))
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        assert "mosaic_gpu" in both.trace(*arrays).lower(lowering_platforms=("cuda",)).as_text()
