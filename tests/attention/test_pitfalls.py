"""Faults that sharded attention is prone to. On a ramp, a row gives the mean position it sees."""

import cases
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import charm_jax
from charm_jax import Topology, dot_product_attention, from_layout, to_layout


def ramp(length):
    zeros = np.zeros((1, length, 1, 1), np.float32)
    return zeros, zeros, np.arange(length, dtype=np.float32).reshape(zeros.shape)


def charm(shards, group=2):
    return {"mesh": cases.mesh(seq=shards), "schedule": "charm", "topology": Topology(group)}


def test_empty_partials_merge():
    def attend(*arrays):
        return dot_product_attention(*arrays, segment_ids=np.arange(8)[None] // 4, **charm(4))

    out, back = jax.vjp(attend, *ramp(8))
    np.testing.assert_allclose(out.ravel(), [1.5] * 4 + [5.5] * 4, 1e-6)
    assert all(np.isfinite(gradient).all() for gradient in back(jnp.ones_like(out)))


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("queries", [1, 2])
def test_the_merge_does_not_overflow(order, queries):
    key, value = (np.float32(x[::order]).reshape(1, 2, 1, 1) for x in ([0, 200], [0, 1]))
    query = np.ones((1, queries, 1, 1), np.float32)
    out, residual = dot_product_attention(query, key, value, return_residual=True, **charm(2, 1))
    assert (out == 1).all() and (residual == 200).all()


@pytest.mark.parametrize(("schedule", "shards"), [("ring", 8), ("charm", 16)])
def test_bfloat16_error_does_not_grow_with_the_devices(schedule, shards):
    arguments = cases.qkv(512, batch=1, heads=2, size=32, dtype=jnp.bfloat16)

    def errors(**how):
        found, expected = cases.run(arguments, **how)
        names = ("out", "query", "key", "value")
        return np.array([np.std(np.float64(found[name]) - expected[name]) for name in names])

    how = {"mesh": cases.mesh(seq=shards), "schedule": schedule, "topology": Topology(4)}
    assert (errors(**how) <= 1.5 * errors()).all()


def test_an_odd_length_keeps_every_token():
    np.testing.assert_allclose(dot_product_attention(*ramp(7), **charm(2)).ravel(), [3] * 7, 1e-6)


def test_a_window_counts_natural_positions():
    arrays = (to_layout(x, "zigzag", 4) for x in ramp(16))
    out = dot_product_attention(
        *arrays, is_causal=True, local_window_size=(2, 0), layout="zigzag", **charm(4)
    )
    np.testing.assert_allclose(from_layout(out, "zigzag", 4).ravel(), [0, 0.5, *range(1, 15)], 1e-6)


def test_zigzag_positions():
    assert charm_jax.positions(8, "zigzag", 2).tolist() == [0, 1, 6, 7, 2, 3, 4, 5]
    assert charm_jax.positions(6, "striped", 2).tolist() == [0, 2, 4, 1, 3, 5]


def test_the_backward_pass_draws_the_same_dropout_mask():
    zeros, identity = np.zeros((1, 32, 1, 4), np.float32), jnp.eye(32).reshape(1, 32, 1, 32)
    dropout = {"dropout_rate": 0.5, "dropout_rng": jax.random.key(0)}
    out, back = jax.vjp(
        lambda v: dot_product_attention(zeros, zeros, v, **dropout, **charm(4)), identity
    )
    cotangent = np.random.default_rng(0).standard_normal(out.shape).astype(np.float32)
    expected = np.asarray(out)[0, :, 0].T @ cotangent[0, :, 0]
    np.testing.assert_allclose(back(cotangent)[0][0, :, 0], expected, atol=1e-6)
    assert set(np.unique(out * 16)) == {0, 1}


def test_dropout_is_independent_along_every_axis():
    keep = cases.dropout_scale(cases.qkv(128, batch=4), 0.25, jax.random.key(1)) > 0
    assert keep.mean() == pytest.approx(0.75, abs=0.005)
    for axis in range(4):
        assert (keep & np.roll(keep, 1, axis)).mean() == pytest.approx(0.75**2, abs=0.005)
    other = cases.dropout_scale(cases.qkv(128, batch=4), 0.25, jax.random.key(2)) > 0
    assert (keep & other).mean() == pytest.approx(0.75**2, abs=0.005)


@pytest.mark.parametrize("queries", [12, 1])
def test_a_query_that_sees_no_key(queries):
    arguments = cases.qkv(queries, 12) | {"key_value_seq_lengths": np.array([0, 12])}
    found, expected = cases.run(arguments, **charm(4))
    cases.assert_close(found, expected)
    assert np.isneginf(found["residual"][0]).all()
    assert not any(found[name][0].any() for name in ("out", "query", "key", "value"))


@pytest.mark.parametrize(
    ("queries", "hiding"),
    [
        (12, {"key_value_seq_lengths": np.array([9, 9]), "query_seq_lengths": np.array([9, 9])}),
        (12, {"mask": (np.arange(12) < 9).reshape(1, 1, 1, 12)}),
        (12, {"segment_ids": (np.zeros((2, 12), int), np.tile(np.arange(12) // 9, (2, 1)))}),
        (2, {"is_causal": True, "query_offset": 7}),
    ],
)
def test_what_a_masked_slot_holds_reaches_no_result(queries, hiding):
    def attend(query, key, value, **options):
        junk = jnp.where(jnp.arange(12) < 9, 0, jnp.array([jnp.nan, jnp.inf] * 6))[:, None, None]
        query = query + junk if "query_seq_lengths" in options else query
        return dot_product_attention(query, key + junk, value + junk, **options)

    cases.check(cases.qkv(queries, 12) | hiding, attend=attend, **charm(4))


def test_a_nan_shows_in_the_rows_that_see_it_and_in_no_other():
    query, key, value = ramp(8)
    value[0, 5] = np.nan
    out = dot_product_attention(query, key, value, is_causal=True, **charm(2))
    assert np.isnan(out).ravel().tolist() == [False] * 5 + [True] * 3
