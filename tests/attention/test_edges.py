"""Empty arrays, integers near their limits, odd windows and shards, and where results lie."""

import functools
import re
import warnings

import cases
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from jax.sharding import NamedSharding

import charm_jax
from charm_jax import Topology, dot_product_attention, from_layout, to_layout
from charm_jax._base import performance
from charm_jax.attention.one_device import on_one_device
from charm_jax.flax import Segments, attention_fn, rotary

RNG = np.random.default_rng(3)


def seen(queries=8, keys=8, **options):
    """bool [queries, keys]: flat logits and identity values give the weights."""
    query, key = (np.zeros((1, n, 1, 1), np.float32) for n in (queries, keys))
    value = np.eye(keys, dtype=np.float32)[None, :, None]
    return dot_product_attention(query, key, value, mesh=cases.mesh(seq=2), **options)[0, :, 0] > 0


def gathers(function, *arguments):
    return re.findall("all-gather|all-to-all", function.lower(*arguments).compile().as_text())


@pytest.mark.parametrize(("batch", "queries", "keys"), [(0, 8, 8), (2, 0, 8), (2, 8, 0)])
def test_empty_arrays(batch, queries, keys):
    query, key = (np.ones((batch, n, 2, 4), np.float32) for n in (queries, keys))
    sinks, lengths = np.float32([1, 2]), [keys] * batch
    options = {"mesh": cases.mesh(seq=2), "key_value_seq_lengths": lengths, "return_residual": True}

    def attend(query, key, sinks):
        return dot_product_attention(query, key, key[..., :3], sinks=sinks, **options)

    (out, residual), back = jax.vjp(attend, query, key, sinks)
    np.testing.assert_array_equal(out, np.zeros_like(query[..., :3]), strict=True)
    np.testing.assert_array_equal(residual, 0 * query[..., 0] + sinks, strict=True)
    d_query, _, d_sinks = back((jnp.ones_like(out), jnp.ones_like(residual)))
    assert not d_query.any() and d_sinks.tolist() == [batch * queries] * 2
    assert np.isneginf(attend(query, key, None)[1]).all()
    flax = attention_fn(rotary=rotary())(query[None], key[None], key[None])
    assert flax.shape == (1, *query.shape) and not flax.any()
    assert to_layout(out, "striped", 2).shape == out.shape


def test_empty_shards_keep_their_sharding():
    spec = P(None, "seq")
    with jax.set_mesh(cases.mesh(True, seq=2)):
        query, key = (jax.device_put(np.ones((1, n, 1, 4), np.float32), spec) for n in (8, 0))
        local = jax.shard_map(charm_jax.shard_attention, out_specs=spec)
        for attend in (dot_product_attention, local):
            assert jax.typeof(jax.jit(attend)(query, key, key)) == jax.typeof(query)


@pytest.mark.parametrize(
    "window", [(None, 0), (5, 0), (2**31 - 1, 2**31), (2**30 + 9, -2), (-3, 2**32 - 9), (2**80, 0)]
)
def test_no_offset_wraps(window):
    options = {"is_causal": True} if window[0] is None else {"local_window_size": window}
    left, right = 2**80 if window[0] is None else window[0], window[1]
    traced = jax.jit(lambda offset: seen(query_offset=offset, **options))
    edges = [0, 2**30, 2**31 - 4, -(2**31) + 4, 2**32 - 4, -(2**40), left, -right]
    for offset in (edge + step for edge in edges for step in (-4, 3) if abs(edge) < 2**62):
        behind = np.arange(8)[:, None] + offset - np.arange(8)
        expected = (behind.astype(object) <= left) & (behind >= -right)
        found = [seen(query_offset=np.array([offset]), **options)]
        if -(2**31) <= offset < 2**32:
            found.append(traced(np.int32(offset) if offset < 2**31 else np.uint32(offset)))
        assert all((each == expected).all() for each in found), offset


def test_a_static_offset_near_the_limit():
    assert seen(is_causal=True, query_offset=2**31 - 4).all()
    assert not seen(is_causal=True, query_offset=-(2**31)).any()


def test_no_length_wraps():
    for length in (np.array([2**31]), [2**40], jnp.uint32(2**31), np.int8(100)):
        assert seen(query_seq_lengths=length, key_value_seq_lengths=length).all()
    assert not seen(key_value_seq_lengths=np.array([8 - 2**32])).any()


def test_traced_integers_of_64_bits():
    ids = np.array([0, 2**32, 2**33, -1, 2**32 - 1, 2**62, 0, 2**32])
    with jax.enable_x64():
        found = jax.jit(functools.partial(seen, is_causal=True))(
            segment_ids=ids, query_offset=np.int64(2**32), key_value_seq_lengths=np.int64(2**32)
        )
    np.testing.assert_array_equal(found, ids[:, None] == ids)


@pytest.mark.parametrize(
    ("window", "causal", "layout"),
    [
        ((3, -1), True, "zigzag"),
        ((-5, 9), False, "contiguous"),
        ((-2, 6), True, "contiguous"),
        ((1, -3), False, "striped"),
    ],
)
def test_a_window_with_a_negative_side(window, causal, layout):
    options = {"local_window_size": window, "is_causal": causal}
    arrays = cases.qkv(16)
    found, expected = cases.run(arrays | options, 4, layout, mesh=cases.mesh(seq=4))
    cases.assert_close(found, expected)
    some = np.isfinite(found["residual"])
    theirs = jax.jit(functools.partial(jax.nn.dot_product_attention, **options))(**arrays)
    np.testing.assert_allclose(found["out"][some], theirs[some], atol=1e-5)


@pytest.mark.parametrize(("queries", "keys"), [(20, 20), (20, 24), (12, 19)])
def test_odd_shards_are_rebalanced(queries, keys):
    arguments = cases.qkv(queries, keys) | {
        "is_causal": True,
        "bias": RNG.standard_normal((1, 4, queries, keys)).astype(np.float32),
        "mask": RNG.random((2, 1, 1, keys)) < 0.9,
        "segment_ids": (RNG.integers(2, size=(2, queries)), RNG.integers(2, size=(2, keys))),
        "key_value_seq_lengths": np.array([99, keys - 2]),
        "query_offset": 4,
    }
    one_device = {"attend": functools.partial(on_one_device, shards=4)}
    how = one_device if keys == 24 else {"mesh": cases.mesh(seq=4)}
    cases.check(arguments, schedule="ring+rebalance", **how)


def test_auto_rebalances_an_odd_shard_as_estimate_says():
    topology, shape = Topology.preset("h100"), {"batch": 1, "heads": 1, "head_dim": 128}
    even, odd = (
        charm_jax.estimate("auto", topology, devices=8, length=n, is_causal=True, **shape)
        for n in (262_144, 262_152)
    )
    assert odd.schedule.rebalance and odd.seconds == pytest.approx(even.seconds, 0.02)
    sharding = NamedSharding(cases.mesh(True, seq=8), P(None, "seq"))
    x = jax.ShapeDtypeStruct((1, 262_152, 1, 128), jnp.bfloat16, sharding=sharding)
    attend = functools.partial(dot_product_attention, is_causal=True, topology=topology)
    (record,) = charm_jax.explain(attend, x, x, x)
    assert (record.schedule, record.forward_seconds) == (odd.schedule, odd.forward_seconds)
    assert not record.warnings


@pytest.mark.parametrize(
    ("explicit", "keys", "rows"),
    [
        *((True, keys, rows) for keys in (252, 256) for rows in ("seq", None)),
        (False, 252, "seq"),
        (False, 256, "seq"),
        (False, 256, None),
    ],
)
def test_results_are_sharded_as_the_queries_came(explicit, keys, rows):
    mesh, arrays = cases.mesh(explicit, seq=4), cases.qkv(64, keys, value_size=4)
    placed = {
        name: jax.device_put(x, NamedSharding(mesh, P(None, rows if name == "query" else "seq")))
        for name, x in arrays.items()
    }
    schedule = "all_gather" if explicit or rows else "auto"  # A schedule would shard the queries.
    attend = functools.partial(dot_product_attention, return_residual=True, schedule=schedule)
    results = jax.jit(attend)(**placed)
    assert [x.sharding.shard_shape(x.shape)[1] for x in results] == [16 if rows else 64] * 2
    np.testing.assert_allclose(
        results[0], charm_jax.reference.attention(**arrays)["out"], atol=1e-5
    )


@pytest.mark.parametrize("wrap", [jax.jit, lambda f: f])
def test_an_auto_axis_left_unnamed_warns_on_any_device(wrap, monkeypatch):
    monkeypatch.setattr(performance, "_told", set())
    mesh = cases.mesh(data=2, seq=2, tensor=2)
    x = jax.device_put(cases.qkv(8)["query"], NamedSharding(mesh, P("data", "seq", "tensor")))
    attend = functools.partial(dot_product_attention, batch_axis_name="data")
    with warnings.catch_warnings():
        warnings.simplefilter("error", charm_jax.PerformanceWarning)
        with pytest.raises(charm_jax.PerformanceWarning, match=r"\('tensor',\).*head_axis_name"):
            wrap(attend)(x, x, x)
        jax.eval_shape(functools.partial(attend, head_axis_name="tensor"), x, x, x)


@pytest.mark.parametrize(
    ("data", "layout", "named"),
    [(4, "zigzag", {"axis_name": "context"}), (2, "striped", {})],
)
def test_reordering_permutes_on_an_auto_axis_of_any_name(data, layout, named):
    host = np.arange(4 * 32).reshape(4, 32)
    sharding = NamedSharding(cases.mesh(data=data, context=4), P("data", "context"))
    x, order = jax.device_put(host, sharding), charm_jax.positions(32, layout, 4)
    for move, expected in ((to_layout, order), (from_layout, np.argsort(order))):
        moved = jax.jit(functools.partial(move, layout=layout, shards=4, **named))
        assert moved(x).sharding.is_equivalent_to(sharding, 2) and not gathers(moved, x)
        np.testing.assert_array_equal(moved(x), host[:, expected])


@pytest.mark.parametrize("x64", [False, True])
def test_the_adapter_and_layouts_under_jaxs_checking_modes(x64):
    x = cases.qkv(8, dtype=jnp.bfloat16)["query"]

    def program(x):
        options = {"rotary": rotary(), "bias": np.float32([0.5] * 8), "schedule": "ring"}
        attend = attention_fn(**options, layout="striped", query_offset=np.int16(0))
        x = from_layout(to_layout(x, "zigzag", 2), "striped", 2)
        whole = attend(x, x, x, bias=x[:1, :1, :1, :], mask=Segments(np.arange(8) // 4))
        step = attention_fn(**options)(
            x[:, :1], x, x, mask=np.ones((2, 1, 1, 8)), input_positions=np.uint8([[9]])
        )
        return whole, step

    with jax.enable_x64(x64), jax.set_mesh(cases.mesh(seq=2)):
        expected = jax.jit(program)(x)
        with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
            found = jax.jit(program)(x)
    jax.tree.map(np.testing.assert_array_equal, found, expected)
