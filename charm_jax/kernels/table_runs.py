"""Reads a block-sparse mask's table for the blocks that a kernel cuts a tile into.

The two kinds of block need not line up: a shard may start inside one of the table's, and a striped
shard crosses many. So each of the kernel's blocks is cut into *runs*, neighbouring tokens that lie
in one block of the table, and the table is read once for each pair of a query run and a key run.
Shapes are fixed at trace time, so `Spacing` bounds the number of runs then. Where the blocks do
line up, that number is one.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from jax import Array, lax

from charm_jax.masks import block_table
from charm_jax.masks.terms import Term

WIDEST_ALIGNMENT = 1024  # No kernel gains from more, and tiles that agree share a compilation.


class Spacing(NamedTuple):
    """How the positions of one side of a tile lie, on every device. From each token to the next
    they rise by ``stride``, except at *jumps*, such as that between a zigzag shard's halves."""

    stride: int
    between_jumps: int | None  # The fewest tokens from one jump to the next; None if it has none.
    # Each group of so many tokens has consecutive positions, from a multiple of this number on.
    alignment: int

    @classmethod
    def of(cls, positions: np.ndarray, offset: int | None) -> "Spacing":
        """``positions`` are ``[devices, tokens]``, before an ``offset`` that is ``None`` if it is
        not known yet."""
        tokens, steps = positions.shape[1], np.diff(positions)
        stride = max(int(np.median(steps[0])), 1) if tokens > 1 else 1
        jumps = 1 + np.flatnonzero((steps != stride).any(0))
        alignment = 1
        if stride == 1 and offset is not None:
            starts = positions[:, [0, *jumps]].astype(np.int64) + offset
            alignment = math.gcd(WIDEST_ALIGNMENT, int(np.gcd.reduce(starts, None)), *jumps)
        between = int(np.diff(jumps).min(initial=tokens)) if len(jumps) else None
        return cls(stride, between, alignment)

    def most_runs(self, tokens: int, table_block: int) -> int:
        """An upper bound on the runs in any of a kernel's blocks of ``tokens`` tokens."""
        stretches = 1 + (math.ceil((tokens - 1) / self.between_jumps) if self.between_jumps else 0)
        span = (tokens - stretches) * self.stride + stretches * (table_block - 1)
        aligned = math.gcd(self.alignment, tokens, table_block)
        return min(stretches + span // table_block, tokens // aligned)


class TableRuns(NamedTuple):
    """One table, for all the blocks of a tile."""

    kept: Array  # bool [B or 1, N or 1, query blocks, query runs, key blocks, key runs]
    # int32 [B or 1, tokens]: each token's run, counted within its block.
    query_runs: Any
    key_runs: Any


def run_counts(
    lookup: Term, spacing: tuple[Spacing, Spacing] | None, block: tuple[int, int]
) -> tuple[int, int]:
    """How many runs to make room for in a ``block`` of (queries, keys). With no ``spacing`` the
    tokens may come in any order, and each is a run."""
    if spacing is None:
        return block
    queries, keys = map(Spacing.most_runs, spacing, block, lookup.detail.block_size)
    return queries, keys


def read(
    lookup: Term,
    table: Array,
    positions: tuple[Any, Any],
    block: tuple[int, int],
    counts: tuple[int, int],
) -> TableRuns:
    """The ``positions`` of queries and keys are whole blocks, with any padding at the end."""
    (rows, query_runs), (columns, key_runs) = map(
        _runs, positions, lookup.detail.block_size, block, counts
    )
    # Unfenced, XLA works out all that follows from a constant table as it compiles, very slowly.
    kept = block_table.entries(
        lax.optimization_barrier(table), *(x.reshape(len(x), -1) for x in (rows, columns))
    )
    return TableRuns(
        kept.reshape(*kept.shape[:2], *rows.shape[1:], *columns.shape[1:]), query_runs, key_runs
    )


def _runs(positions: Any, table_block: int, block: int, count: int) -> tuple[Any, Any]:
    """The table's block for each run, ``[B or 1, blocks, count]``, and the run of each token. Spare
    runs repeat the last."""
    xp = positions.__array_namespace__()
    ids = (positions // table_block).reshape(len(positions), -1, block)
    if count in (1, block):
        runs = xp.broadcast_to(xp.arange(block, dtype=np.int32) % count, ids.shape)
        return ids[..., :count], runs.reshape(positions.shape)
    previous = xp.concatenate([ids[..., :1], ids[..., :-1]], 2)
    runs = xp.cumsum(ids != previous, 2, np.int32)
    before = runs[..., None, :] < np.arange(count, dtype=np.int32).reshape(1, 1, -1, 1)
    firsts = xp.minimum(before.sum(3, np.int32), block - 1)
    # Only padding can lie past the last run that has room.
    return xp.take_along_axis(ids, firsts, 2), xp.minimum(runs, count - 1).reshape(positions.shape)
