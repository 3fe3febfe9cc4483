"""Block-sparse masks in attention calls. The conformance suite draws them under every schedule."""

import functools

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
from charm_jax.attention import per_shard
from charm_jax.kernels.table_runs import Spacing
from charm_jax.kernels.xla import XlaKernel
from charm_jax.layouts import LAYOUTS


def random_table(*shape, seed=0):
    return np.random.default_rng(seed).random(shape) < 0.5


def test_two_tables_on_tiles_of_many_blocks():
    where = drawn_masks.natural(2, 32, 32)
    by_head = drawn_masks.block_sparse(random_table(1, 4, 4, 7), (8, 5), *where)
    by_row = drawn_masks.block_sparse(random_table(2, 1, 3, 3), 12, *where)
    mask = by_head | by_row
    np.testing.assert_array_equal(jax.jit(lambda x: x.to_array(32))(mask.mask), mask.dense)
    how = {"mesh": cases.mesh(explicit=True, tensor=2, seq=2), "head_axis_name": "tensor"}
    arguments = cases.qkv(32) | {"mask": mask, "is_causal": True}
    cases.check(arguments, 2, "zigzag", schedule="ring", implementation=XlaKernel(4, 4), **how)


def test_inside_shard_map_the_table_spans_the_whole_sequence():
    arrays, table = cases.qkv(16), random_table(2, 4, 4, 4)

    def on_shard(arrays, table):
        mask = masks.block_sparse(table, 4)
        return charm_jax.shard_attention(**arrays, mask=mask, axis_name="seq", schedule="ring")

    specs = {"in_specs": (P(None, "seq"), P()), "out_specs": P(None, "seq")}
    attend = jax.jit(jax.shard_map(on_shard, mesh=cases.mesh(seq=2), **specs))
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        out = attend(arrays, table)
    dense = table.repeat(4, 2).repeat(4, 3)
    assert reference.error(out, reference.attention(**arrays, mask=dense)["out"]) < 1e-5
    with pytest.raises(ValueError, match=r"blocks\] = \(2, 4, 4, 4\)"):
        attend(arrays, table[:, :, :2])


def test_a_new_table_never_recompiles(monkeypatch):
    """Neither as an argument of `jit`, nor in a call outside it."""
    traces, make_job = [], per_shard._job
    monkeypatch.setattr(per_shard, "_job", lambda *x: traces.append(x) or make_job(*x))
    attend = functools.partial(dot_product_attention, **cases.qkv(6, size=3))
    for call in (attend, jax.jit(attend)):
        first = call(mask=masks.block_sparse(random_table(2, 4, 3, 3), 2))
        count = len(traces)
        assert not np.allclose(call(mask=masks.block_sparse(~random_table(2, 4, 3, 3), 2)), first)
        assert len(traces) == count > 0


def test_a_table_known_at_trace_time_drops_transfers():
    how = {"mesh": cases.mesh(seq=4), "schedule": "all_gather"}

    def attend(arrays, table, other=masks.window(None, None)):  # noqa: B008
        return dot_product_attention(**arrays, mask=masks.block_sparse(table, 4) & other, **how)

    def senders(function, *arguments):
        found = traffic.sends(function, cases.qkv(32), *arguments)
        return sorted({pair for send in found for pair in send.pairs})

    table = np.broadcast_to(np.eye(8, dtype=bool), (2, 4, 8, 8)).copy()
    assert senders(functools.partial(attend, table=table)) == []
    table[1, 3, 6, 1] = table[0, 0, 2, 7] = True
    assert senders(functools.partial(attend, table=jnp.asarray(table))) == [(0, 3), (3, 1)]
    assert senders(functools.partial(attend, table=table, other=masks.causal())) == [(0, 3)]
    assert len(senders(attend, table)) == 4 * 3
    assert not jax.jit(functools.partial(attend, table=table & False))(cases.qkv(32)).any()


def test_explain_follows_the_blocks_that_a_known_table_keeps():
    x = jax.ShapeDtypeStruct((1, 2**19, 2, 128), jnp.bfloat16)

    def seconds(mask):
        [call] = charm_jax.explain(lambda x: dot_product_attention(x, x, x, mask=mask), x)
        return call.forward_seconds

    tenth = np.random.default_rng(0).random((1, 2, 4096, 256)) < 0.1
    share = seconds(masks.block_sparse(tenth, (128, 2048))) / seconds(None)
    assert share == pytest.approx(0.1, abs=0.01)


def test_a_kernel_has_room_for_every_run_and_needs_one_where_blocks_line_up():
    rng = np.random.default_rng(0)
    for _ in range(300):
        shards, tokens = rng.integers(1, 5), 2 * rng.choice([7, 24, 64, 384])
        order = charm_jax.positions(shards * tokens, rng.choice(LAYOUTS), shards)
        order, cut = order.reshape(shards, -1), rng.choice([0, 5, tokens // 2])
        positions = np.concatenate([order, np.roll(order, 1, 0)[:, cut:]], 1)
        offset, size, block = (int(rng.choice([1, 3, 8, 16, 48, 128])) for _ in range(3))
        ids = (positions + offset) // size
        runs = max(
            1 + np.count_nonzero(np.diff(row[start : start + block]))
            for row in ids
            for start in range(0, len(row), block)
        )
        assert runs <= Spacing.of(positions, rng.choice([offset, None])).most_runs(block, size)
    for layout in ("contiguous", "zigzag", "snake"):
        spacing = Spacing.of(charm_jax.positions(4096, layout, 4).reshape(4, -1), 256)
        assert {spacing.most_runs(n, size) for n in (64, 128) for size in (128, 384)} == {1}
