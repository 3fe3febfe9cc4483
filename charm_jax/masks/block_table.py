"""The table of a block-sparse mask: how it is read, and what the planner knows of it.

A formula reads a table through a *lookup*, a term whose arguments are the two positions and the
table. Lookups are joined to other terms only by "and" and "or". No other part of a mask depends on
the head.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from charm_jax.masks import terms
from charm_jax.masks.terms import KEY_POSITION, QUERY_POSITION, Term

LOOKUP = "block_table"  # The operation of a lookup.
MOST_SUMMARY_BLOCKS = 2048  # On each side.
ALL_KEPT = 255


class TableSummary(NamedTuple):
    """A table that is known at trace time, averaged over batch and heads, and over neighbouring
    blocks if it has very many. It is hashable, so plans are cached by it."""

    block_size: tuple[int, int]  # (queries, keys)
    shape: tuple[int, int]
    kept: bytes  # For each block, its share in `ALL_KEPT`ths, rounded up.

    @classmethod
    def of(cls, table: np.ndarray, block_size: tuple[int, int]) -> "TableSummary":
        counts, entries, sizes = table, table.shape[0] * table.shape[1], list(block_size)
        for side in range(2):
            blocks = table.shape[2 + side]
            if (joined := 1 << ((blocks - 1) // MOST_SUMMARY_BLOCKS).bit_length()) > 1:
                counts = np.add.reduceat(counts, range(0, blocks, joined), 2 + side, np.int32)
            entries, sizes[side] = entries * joined, sizes[side] * joined
        kept = -(-ALL_KEPT * counts.sum((0, 1), np.int64) // entries)
        return cls((sizes[0], sizes[1]), kept.shape, kept.astype(np.uint8).tobytes())

    def kept_fraction(self, queries: np.ndarray, keys: np.ndarray) -> np.ndarray:
        """For blocks of positions, ``[B, blocks, tokens]``, the fraction that the table keeps
        between each block's first and last: ``[B, query blocks, key blocks]``. It is zero only
        where no example or head keeps any."""

        def edges(positions: np.ndarray, side: int) -> list[np.ndarray]:
            low, high = (x // self.block_size[side] for x in (positions.min(2), positions.max(2)))
            found = (x.clip(0, self.shape[side]) for x in (low, high.astype(np.int64) + 1))
            return [np.expand_dims(x, 2 - side) for x in found]

        (top, bottom), (left, right), sums = edges(queries, 0), edges(keys, 1), _running_sums(self)
        kept = sums[bottom, right] - sums[top, right] - sums[bottom, left] + sums[top, left]
        return kept / (ALL_KEPT * np.maximum((bottom - top) * (right - left), 1))


@functools.lru_cache(maxsize=4)
def _running_sums(summary: TableSummary) -> np.ndarray:
    """The summed-area table, from which any rectangle's sum takes four reads."""
    kept = np.frombuffer(summary.kept, np.uint8).reshape(summary.shape)
    return np.pad(kept, (1, 0)).cumsum(0, np.int32).cumsum(1, np.int32)


class Lookup(NamedTuple):
    """The `Term.detail` of a lookup."""

    block_size: tuple[int, int]  # (queries, keys)
    summary: TableSummary | None = None  # None if the table is known only when the call runs.


def lookup(place: int, detail: Lookup) -> Term:
    """The term that is true where the mask's table of that number keeps a pair."""
    table = terms.read("block_tables", place, bool)
    return terms.term(LOOKUP, (QUERY_POSITION, KEY_POSITION, table), bool, detail=detail)


def lookups(formula: Term) -> tuple[Term, ...]:
    """All the lookups in a formula."""
    if "block_tables" not in formula.fields:
        return ()
    return tuple(node for node in terms.subterms([formula]) if node.operation == LOOKUP)


def place_of(node: Term) -> int:
    """The number of the table that a lookup reads."""
    return node.arguments[2].detail.place


def with_summaries(formula: Term, tables: Sequence[np.ndarray | None]) -> Term:
    """The formula with a summary in each lookup whose table is not ``None``."""

    def rebuild(node: Term, arguments: list[Term]) -> Term:
        detail = node.detail
        if node.operation == LOOKUP and (table := tables[place_of(node)]) is not None:
            detail = detail._replace(summary=TableSummary.of(table, detail.block_size))
        return terms.term(node.operation, arguments, node.dtype, node.shape, detail)

    return terms.fold([formula], rebuild)[0]


def entries(table: Array, rows: Array | np.ndarray, columns: Array | np.ndarray) -> Array:
    """The table's entries at int32 ``rows``, ``[B or 1, m]``, and ``columns``, ``[B or 1, n]``:
    bool ``[B or 1, N or 1, m, n]``. Those outside the table are false."""
    height, width = table.shape[2:]
    examples = np.arange(len(table), dtype=np.int32)[:, None, None]
    rows, columns = rows[:, :, None], columns[:, None, :]
    row, column = rows.clip(0, height - 1), columns.clip(0, width - 1)
    found = table.at[examples, :, row, column].get(
        mode="promise_in_bounds", wrap_negative_indices=False
    )
    return jnp.moveaxis(found, 3, 1) & (row == rows)[:, None] & (column == columns)[:, None]
