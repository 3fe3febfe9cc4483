"""Masks in attention calls. The conformance suite draws them under every schedule."""

import functools
import operator

import cases
import drawn_masks
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import traffic
from jax import P

import charm_jax
from charm_jax import dot_product_attention, masks, reference
from charm_jax.kernels.xla import XlaKernel
from charm_jax.layouts import LAYOUTS

# "data" also hides keys from every query, which it does only if it is not joined to others by "or".
JOINED = [kind for kind in drawn_masks.KINDS if kind != "data"]
GROUPS = [JOINED[0::3], JOINED[1::3], JOINED[2::3], ["data"]]


@pytest.mark.parametrize(("index", "group"), [*enumerate(GROUPS)], ids=map(", ".join, GROUPS))
def test_each_kind_on_tiles_of_many_blocks(index, group):
    """Each row has a kind of its own, and devices of its own, which skip that kind's blocks."""
    rows = max(len(group), 2)
    kinds = drawn_masks.every_kind(np.random.default_rng(index), *drawn_masks.natural(rows, 32, 32))

    def in_row(row):
        on = np.broadcast_to(np.arange(rows)[:, None] % len(group) == row, (rows, 32))
        return drawn_masks.Ruled(masks.from_function(lambda q, k, on: on, on), on[:, None, :, None])

    mask = functools.reduce(operator.or_, (in_row(i) & kinds[kind] for i, kind in enumerate(group)))
    mesh = cases.mesh(explicit=index % 2, data=rows, seq=2)
    how = {"mesh": mesh, "batch_axis_name": "data", "implementation": XlaKernel(4, 4)}
    arguments = cases.qkv(32, batch=rows) | {"mask": mask}
    cases.check(arguments, 2, LAYOUTS[index], schedule="all_gather", **how)


def test_decoding_and_padding():
    where = drawn_masks.natural(2, 2, 21, offset=19)
    kinds = drawn_masks.every_kind(np.random.default_rng(0), *where)
    arguments = {"mask": kinds["spans"] & kinds["tables"] | kinds["data"], "query_offset": 19}
    cases.check(cases.qkv(2, 21) | arguments, 4, mesh=cases.mesh(seq=4))


def test_local_and_global_layers_alternate_under_one_scan():
    q, k, v = cases.qkv(16).values()
    mesh = cases.mesh(explicit=True, seq=4)
    windows, table = np.array([2, 2**31 - 1, 5]), np.array([0, 1, 3])

    @jax.jit
    def layers(windows, table):
        def layer(_, window):
            near = masks.from_function(lambda q, k: q - k <= window + jnp.searchsorted(table, -q))
            found = (dot_product_attention(q, k, v, mask=m) for m in (masks.window(window), near))
            return _, list(found)

        return jax.lax.scan(layer, None, windows)[1]

    with jax.set_mesh(mesh):
        causal, both_ways = layers(windows, table)
    for left, *found in zip(windows, causal, both_ways, strict=True):
        for right, out in zip((0, 16), found, strict=True):
            expected = reference.attention(q, k, v, local_window_size=(left, right))["out"]
            assert reference.error(out, expected) < 1e-5


def test_new_values_and_a_new_lambda_never_recompile():
    traces = []

    @jax.jit
    def attend(mask, bias):
        traces.append(mask)
        return dot_product_attention(**cases.qkv(8), mask=mask, bias=bias)

    def call(seed):
        ids, table = np.random.default_rng(seed).integers(0, 3, (2, 2, 8))
        mask = masks.from_function(lambda q, k, a, b: (a == b) | (q // 2 == k // 2), ids, ids)
        bias = masks.bias_from_function(lambda h, q, k: jnp.asarray(table)[h % 2, abs(q - k)])
        return attend(mask | masks.prefix_lm(ids[:, 0]), bias)

    assert not np.allclose(call(0), call(1))
    assert len(traces) == 1


def test_a_mask_known_at_trace_time_drops_transfers():
    mesh = cases.mesh(seq=8)

    def sent(mask):
        def attend(arrays):
            return dot_product_attention(**arrays, mask=mask, mesh=mesh, schedule="all_gather")

        return sum(x.size * len(x.pairs) for x in traffic.sends(attend, cases.qkv(64)))

    shard = sent(None) // (8 * 7)
    assert sent(masks.chunks(8)) == 0
    assert sent(masks.from_function(lambda q, k: q // 16 == k // 16)) == 8 * shard
    assert sent(masks.window(3) | masks.key_ranges(0, 2)) == (7 + 6) * shard
    assert sent(masks.window(3) & masks.prefix_lm(np.array([9, 30]))) == 7 * shard * 3 // 8
    assert sent(masks.prefix_lm(np.array([9, 30]))) == 8 * 7 * shard


def test_auto_balances_a_prefix_of_traced_length_as_it_does_a_causal_mask():
    x = jax.ShapeDtypeStruct((1, 2**17, 1, 128), jnp.bfloat16)
    how = {"mesh": cases.mesh(seq=8), "topology": charm_jax.Topology(8)}

    def attend(x, lengths):
        return dot_product_attention(x, x, x, mask=masks.prefix_lm(lengths), **how)

    [call] = charm_jax.explain(attend, x, np.array([5]))
    assert call.schedule.rebalance


def test_inside_shard_map_under_vmap_with_strict_promotion():
    arrays, where = cases.qkv(16), drawn_masks.natural(2, 16, 16)
    start = where[0] // 5 * 5
    kept = np.random.default_rng(0).random((3, 16)) < 0.8

    def on_shard(arrays, start, kept):
        def one(kept):
            mask = masks.key_ranges(start, 16) & masks.from_function(lambda q, k: kept[k])
            return charm_jax.shard_attention(**arrays, mask=mask, axis_name="seq")

        return jax.vmap(one)(kept)

    specs = {"in_specs": (P(None, "seq"), P(None, "seq"), P()), "out_specs": P(None, None, "seq")}
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        found = jax.jit(jax.shard_map(on_shard, mesh=cases.mesh(seq=2), **specs))(
            arrays, start, kept
        )
    for out, keys in zip(found, kept, strict=True):
        dense = ((where[1][:, None] >= start[..., None]) & keys)[:, None]
        assert reference.error(out, reference.attention(**arrays, mask=dense)["out"]) < 1e-5
