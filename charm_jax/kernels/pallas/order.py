"""The order in which thread blocks start."""

from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

# How much of L2 (50 MB on an H100, 40 on an A100) the columns of the heads in flight may fill.
CACHED_BYTES = 24 * 2**20
# Causal lists average half the longest, so it takes two for each multiprocessor to hide that one.
FEWEST_IN_SECTION = 256

Index = Array | int


class Place(NamedTuple):
    example: Array
    head: Array
    rank: Array  # of the row block's work list, from the longest


@dataclass(frozen=True)
class Order:
    """All examples' heads go in sections. Within one, the longest work lists start first.

    A section's columns fit in L2, unless it would then be too small to keep the GPU busy while
    its longest list runs.
    """

    heads: int
    row_blocks: int
    bytes_per_head: int  # of columns; heads that share theirs each count a part
    sharing: int = 1

    def thread_blocks(self, batch: int) -> int:
        return batch * self.heads * self.row_blocks

    def place(self, thread_block: Index, batch: int) -> Place:
        together = self._heads_in_section(batch * self.heads)
        section, within = quotient_and_remainder(thread_block, together * self.row_blocks)
        rank, member = quotient_and_remainder(within, together)
        return Place(*quotient_and_remainder(section * together + member, self.heads), rank)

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
