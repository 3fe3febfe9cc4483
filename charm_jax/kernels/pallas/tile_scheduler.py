"""The tile scheduler: which work tile each thread block of the grid takes."""

from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

# How much of L2 (50 MB on an H100, 40 on an A100) the columns of the heads in flight may fill.
CACHED_BYTES = 24 * 2**20
# Thread blocks. A causal mask's work lists average half the longest, so it takes two for each
# multiprocessor to keep the GPU busy while that one runs.
FEWEST_IN_SECTION = 256

Index = Array | int


class TileIndex(NamedTuple):
    """Names a work tile."""

    example: Array
    head: Array
    rank: Array  # of the row block's work list, from the longest


@dataclass(frozen=True)
class TileScheduler:
    """Orders the work tiles for L2 reuse and for balance. A GPU starts thread blocks in order.

    The heads of all examples are cut into sections, which run one after another. A section is as
    many heads as have columns that fit in L2, or more if those would not keep the GPU busy. Within
    a section the longest work lists start first, so the short ones fill the last wave.
    """

    heads: int
    row_blocks: int
    bytes_per_head: int  # of the columns; heads that share their columns each count a part
    sharing: int = 1  # how many heads read the same columns, as under grouped-query attention

    def thread_blocks(self, batch: int) -> int:
        return batch * self.heads * self.row_blocks

    def tile_index(self, thread_block: Index, batch: int) -> TileIndex:
        together = self._heads_in_section(batch * self.heads)
        section, within = quotient_and_remainder(thread_block, together * self.row_blocks)
        rank, member = quotient_and_remainder(within, together)
        return TileIndex(*quotient_and_remainder(section * together + member, self.heads), rank)

    def _heads_in_section(self, heads: int) -> int:
        sizes = [n for n in range(1, heads + 1) if heads % n == 0]
        cached = max(n for n in sizes if n <= self.sharing or self._fits_cache(n))
        return next(
            (n for n in sizes if n >= cached and n * self.row_blocks >= FEWEST_IN_SECTION), heads
        )

    def _fits_cache(self, heads: int) -> bool:
        return heads * self.bytes_per_head <= CACHED_BYTES


def quotient_and_remainder(x: Index, divisor: int) -> tuple[Array, Array]:
    """Of a natural number, without the sign corrections of ``//`` and ``%``."""
    x, y = jnp.asarray(x, jnp.int32), jnp.int32(divisor)
    return lax.div(x, y), lax.rem(x, y)
