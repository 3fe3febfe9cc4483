"""The orders in which a sequence's tokens can be dealt to its shards."""

import math
from typing import Any, Literal, NamedTuple, get_args

import numpy as np

from charm_jax._base.checks import whole_number

Layout = Literal["contiguous", "zigzag", "striped"]
LAYOUTS: tuple[Layout, ...] = get_args(Layout)


class Runs(NamedTuple):
    """A shard is one or more runs of ``length`` positions, ``stride`` apart."""

    starts: tuple[Any, ...]
    length: int
    stride: int


def runs(layout: str, shard: Any, shards: int, tokens: int) -> Runs:
    """The runs of a shard of ``tokens`` tokens. ``shard`` may be an array, or traced."""
    if layout == "striped":
        return Runs((shard,), tokens, shards)
    if layout == "zigzag":
        half = tokens // 2
        return Runs((shard * half, (2 * shards - 1 - shard) * half), half, 1)
    return Runs((shard * tokens,), tokens, 1)


def check_layout(layout: str, length: int, shards: int, what: str = "length") -> None:
    if layout not in LAYOUTS:
        raise ValueError(f"unknown layout {layout!r}; use one of {', '.join(LAYOUTS)}")
    whole_number("shards", shards)
    chunks = {"contiguous": 1, "zigzag": 2 * shards, "striped": shards}[layout]
    if length % chunks:
        raise ValueError(
            f"{what} {length} does not divide into {chunks} {layout} chunks;"
            f' pad to {math.ceil(length / chunks) * chunks} or use layout="contiguous"'
        )


def positions(length: int, layout: str, shards: int) -> np.ndarray:
    """The natural position of the token in each slot, as int32 ``[length]``."""
    check_layout(layout, whole_number("length", length, least=0), shards)
    if layout == "contiguous":
        return np.arange(length, dtype=np.int32)
    starts, count, stride = runs(layout, np.arange(shards), shards, length // shards)
    return (np.stack(starts, 1)[:, :, None] + stride * np.arange(count)).astype(np.int32).ravel()


def visible_pairs(
    layout: str, shards: int, queries: int, keys: int, left: int | None, right: int | None
) -> np.ndarray:
    """``[shards, shards]``: how many (query, key) pairs of each tile lie in the window."""
    rows = runs(layout, np.arange(shards)[:, None], shards, queries)
    columns = runs(layout, np.arange(shards)[None, :], shards, keys)

    def triangle(side: np.ndarray) -> np.ndarray:
        side = np.maximum(side, 0)
        return side * (side + 1) // 2

    def within(limit: int, gap: np.ndarray) -> np.ndarray:
        """Pairs of two runs whose query is at most ``limit`` past its key: a clipped triangle."""
        side = np.minimum((limit - gap) // rows.stride, rows.length) + columns.length
        corners = triangle(side - rows.length) + triangle(side - columns.length)
        return triangle(side) - corners + triangle(side - rows.length - columns.length)

    count = np.zeros((shards, shards), np.int64)
    for gap in (row - column for row in rows.starts for column in columns.starts):
        count += rows.length * columns.length if left is None else within(left, gap)
        count -= 0 if right is None else within(-right - 1, gap)
    return np.maximum(count, 0)  # A window whose sides have crossed is empty.


def halves_or_grows(tokens: int, shards: int) -> bool:
    """Whether contiguous shards of that length can become zigzag ones. Odd ones first grow by a
    token, which each must be able to take from the next alone."""
    return tokens % 2 == 0 or tokens >= shards


def zigzag_routes(shards: int) -> tuple[np.ndarray, np.ndarray]:
    """For each zigzag shard, the contiguous one that holds its even chunk, and its odd chunk."""
    front = np.arange(shards)
    back = 2 * shards - 1 - front
    return np.where(front % 2, back, front) // 2, np.where(front % 2, front, back) // 2
