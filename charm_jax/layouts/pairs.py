"""Counts the (query, key) pairs that a sliding window leaves in each tile.

The counts are in closed form, since a long sequence has too many pairs, and even too many pairs of
runs, to list.
"""

import functools
import math
from collections.abc import Callable

import numpy as np

from charm_jax.layouts.order import is_snake, position_at, reverses, run_length


def visible_pairs(
    layout: str, shards: int, queries: int, keys: int, left: int | None, right: int | None
) -> np.ndarray:
    """``[query shard, key shard]``: how many pairs of each tile lie in the window. ``queries`` and
    ``keys`` are the lengths of one shard, and a side of ``None`` has no limit."""
    row_run, column_run = run_length(layout, queries), run_length(layout, keys)
    within: Callable[[np.ndarray], np.ndarray]
    if is_snake(layout):
        within = functools.partial(_pairs_of_combs, shards, (queries, row_run), (keys, column_run))
    elif layout == "striped":
        within = functools.partial(_pairs_of_runs, queries, keys, shards)
    else:
        within = functools.partial(_pairs_of_runs, row_run, column_run, 1)

    # Each of these has one start, or one for the even rounds and one for the odd.
    shard, rounds = np.arange(shards), range(1 + reverses(layout))
    rows = [position_at(layout, shard[:, None], shards, queries, t * row_run) for t in rounds]
    columns = [position_at(layout, shard, shards, keys, t * column_run) for t in rounds]
    count = np.full((shards, shards), queries * keys if left is None else 0, np.int64)
    for gap in (row - column for row in rows for column in columns):
        count += 0 if left is None else within(left - gap)
        count -= 0 if right is None else within(-right - 1 - gap)
    return np.maximum(count, 0)  # A window whose sides have crossed is empty.


def _pairs_of_runs(rows: int, columns: int, stride: int, limit: np.ndarray) -> np.ndarray:
    """Counts the pairs whose query is at most ``limit`` positions past its key, among ``rows``
    queries and ``columns`` keys that start at 0 and lie ``stride`` apart. They form a triangle with
    its corners cut off."""

    def triangle(side: np.ndarray) -> np.ndarray:
        side = np.maximum(side, 0)
        return side * (side + 1) // 2

    side = np.minimum(limit // stride, rows) + columns
    corners = triangle(side - rows) + triangle(side - columns)
    return triangle(side) - corners + triangle(side - rows - columns)


def _pairs_of_combs(
    shards: int, rows: tuple[int, int], columns: tuple[int, int], limit: np.ndarray
) -> np.ndarray:
    """The count of `_pairs_of_runs`, for two combs. A *comb* is a snake shard's runs in every
    second round, which are evenly spaced. ``rows`` and ``columns`` are each side's (tokens in a
    shard, length of a run)."""
    (queries, row_run), (keys, run) = rows, columns
    if row_run < run:  # The table below is smaller the other way round.
        return queries * keys // 4 - _pairs_of_combs(shards, columns, rows, -limit - 1)
    period, teeth = 2 * shards * run, keys // (2 * run)

    def summed(position: np.ndarray) -> np.ndarray:
        """The keys before each position, summed over the positions before this one."""
        position = np.maximum(position, 0)
        passed = np.minimum(position // period, teeth)
        into = position - passed * period
        behind = run * (passed * position - period * passed * (passed - 1) // 2)
        here = np.minimum(into, run) * (passed < teeth)
        return behind - passed * run * (run + 1) // 2 + here * into - here * (here + 1) // 2

    # Tiles differ only in the gap between their combs, which takes few values.
    least, step = limit.min(), math.gcd(row_run, run)
    starts = np.arange(0, shards * queries, 2 * shards * row_run)
    starts = starts - np.arange(least, limit.max() + 1, step)[:, None]
    hidden = (summed(starts + row_run) - summed(starts)).sum(1)
    return queries * keys // 4 - hidden[(limit - least) // step]
