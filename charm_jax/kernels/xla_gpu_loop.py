"""Plans the XLA kernel's loop on a GPU: how large its blocks are, and which of them it visits.

A GPU waits for the host on every turn of a loop whose length depends on data. So all is settled at
trace time, from the part of the mask that is known then. Every device takes as many turns as the
busiest one needs.
"""

import math
from typing import NamedTuple

import numpy as np

from charm_jax.masks.static_mask import StaticMask

MOST_JUDGED = 2**20  # Blocks that the mask is judged on, over all devices.
WIDE_SLOWDOWN = 12  # Products in true float32 don't run on the tensor cores.


class Rates(NamedTuple):
    """Of a GPU. These are an H100's, which suit any GPU well enough to size blocks by."""

    flops: float = 595e12
    memory_rate: float = 2.7e12
    launch_seconds: float = 10e-6


class Demand(NamedTuple):
    """What one turn of the loop asks of a GPU. Unlike a flash kernel, XLA writes each block's
    scores to memory, and passes over them several times."""

    launches: int
    bytes_a_score: int
    bytes_a_query_channel: int
    bytes_a_key_channel: int


# Counted from the loops as compiled for an H100, in bfloat16.
FORWARD, BACKWARD = Demand(12, 20, 28, 8), Demand(18, 32, 24, 24)


class TileShape(NamedTuple):
    """The sizes of a tile, or of one block of it."""

    batch: int
    queries: int
    keys: int
    heads: int
    key_heads: int
    head_size: int
    value_size: int
    itemsize: int

    def turn_seconds(self, rates: Rates, backward: bool = False) -> float:
        """The modelled time of a turn on a block of this shape."""
        demand, size = BACKWARD if backward else FORWARD, self.head_size + self.value_size
        scores = self.batch * self.heads * self.queries * self.keys
        moved = scores * demand.bytes_a_score + self.batch * size / 2 * (
            self.queries * self.heads * demand.bytes_a_query_channel
            + self.keys * self.key_heads * demand.bytes_a_key_channel
        )
        flops = scores * (4 * size + 2 * self.head_size if backward else 2 * size)
        flops *= WIDE_SLOWDOWN if self.itemsize > 2 else 1
        launches = demand.launches * rates.launch_seconds
        return launches + moved / rates.memory_rate + flops / rates.flops


class Loop(NamedTuple):
    """A loop over a tile's blocks, which are numbered row by row."""

    block: TileShape
    turns: int
    visited: np.ndarray | None = None  # uint32 [devices or 1, turns]; None for every block

    def seconds(self, rates: Rates, backward: bool = False) -> float:
        return self.turns * self.block.turn_seconds(rates, backward)


def over_every_block(tile: TileShape, most_elements: int) -> Loop:
    """Its blocks are as large as ``most_elements`` allows: in scores, in queries and in keys."""
    rows_of, size = tile.batch * tile.heads, max(tile.head_size, tile.value_size)

    def fit(tokens: int, *elements_a_token: int) -> int:
        room = max(most_elements // max(elements_a_token), 1)
        if tokens <= room:
            return tokens
        # A power of two divides the usual lengths, and tensor cores want multiples of 16.
        most = 1 << room.bit_length() - 1
        return min(most, -(-even_share(tokens, most) // 16) * 16)

    square = math.isqrt(most_elements // rows_of)
    rows = fit(tile.queries, rows_of * min(tile.keys, square), rows_of * size)
    columns = fit(tile.keys, rows_of * rows, tile.batch * tile.key_heads * size)
    turns = math.ceil(tile.queries / rows) * math.ceil(tile.keys / columns)
    return Loop(tile._replace(queries=rows, keys=columns), turns)


def even_share(tokens: int, most: int) -> int:
    return math.ceil(tokens / math.ceil(tokens / most))


def may_gain(whole: Loop) -> bool:
    """Whether skipping could pay. Most of a small tile's time is that of its launches."""
    return (
        whole.turns > 1 or whole.seconds(Rates()) > 1.5 * FORWARD.launches * Rates().launch_seconds
    )


def skipping(
    whole: Loop, mask: StaticMask, queries: np.ndarray, keys: np.ndarray, smallest_block: int
) -> Loop:
    """The fastest loop over the blocks that the mask leaves, with blocks no larger than those of
    ``whole``. Smaller ones follow the mask more closely, but take more turns. ``queries`` and
    ``keys`` are the tile's positions on each device, ``[devices, tokens]``."""
    largest, tokens = (whole.block.queries, whole.block.keys), (queries.shape[1], keys.shape[1])
    finest = smallest_block
    while len(queries) * math.prod(math.ceil(n / finest) for n in tokens) > MOST_JUDGED:
        if finest >= max(largest):
            break
        finest *= 2
    heights, widths = (_block_sizes(finest, *side) for side in zip(largest, tokens, strict=True))
    rows, columns = (
        np.pad(x.astype(np.int32), [(0, 0), (0, -x.shape[1] % sizes[0])], "edge")
        for x, sizes in ((queries, heights), (keys, widths))
    )
    needed = mask.block_fractions(rows, columns, (heights[0], widths[0])) > 0

    def joined(needed: np.ndarray, axis: int, size: int, part: int) -> np.ndarray:
        starts = range(0, needed.shape[axis], math.ceil(size / part))
        return np.logical_or.reduceat(needed, starts, axis)

    best, best_needed, rates = whole, None, Rates()
    for height in heights:
        by_rows = joined(needed, 1, height, heights[0])
        for width in widths:
            found = joined(by_rows, 2, width, widths[0]).reshape(len(needed), -1)
            block = whole.block._replace(queries=height, keys=width)
            loop = Loop(block, max(int(found.sum(1).max()), 1))
            if loop.seconds(rates) < best.seconds(rates):
                best, best_needed = loop, found
    if best_needed is None:
        return whole
    # A device that needs fewer blocks goes on to empty ones, which add nothing.
    visited = np.argsort(~best_needed, kind="stable")[:, : best.turns].astype(np.uint32)
    return best._replace(visited=visited[:1] if (visited == visited[0]).all() else visited)


def _block_sizes(finest: int, largest: int, tokens: int) -> list[int]:
    """The sizes to try for one side. Each is a multiple of the first, or is all the tokens."""
    sizes = [finest << n for n in range(largest.bit_length()) if finest << n < largest]
    return sizes + [largest] * (not sizes or largest == tokens or largest % finest == 0)
