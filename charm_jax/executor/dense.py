"""Routes a dense bias or mask, ``[B, N, T, S]``. Each device holds the rows of its own queries, so
when queries travel, the block that their next tile needs is sent after them."""

from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from charm_jax._base import overlap
from charm_jax.executor.buffers import Index, ShardSlice, pick, read_box, write_box
from charm_jax.plans.plan import Piece, Tile
from charm_jax.plans.sizes import Sizes


class Strip(NamedTuple):
    """What one query piece of a tile needs of the dense array: a box (starts and sizes) for each of
    the tile's key pieces, within the rows that the queries' owner holds."""

    piece: Piece | None  # None where the rows are here already.
    boxes: list[tuple[list[Index], list[int]]]

    @property
    def rows(self) -> int:
        return self.boxes[0][1][2]

    def read(self, array: Array) -> Array:
        return jnp.concatenate([read_box(array, *box) for box in self.boxes], axis=3)

    def add_to(self, total: Array, gradient: Array) -> Array:
        edges = list(accumulate(sizes[3] for _, sizes in self.boxes))
        for box, block in zip(self.boxes, jnp.split(gradient, edges[:-1], axis=3), strict=True):
            # Unfenced, XLA fuses a chain of these into one kernel that takes minutes to compile.
            total = overlap.fence(write_box(total, read_box(total, *box) + block, box[0]))
        return total


@dataclass(frozen=True)
class DenseOperand:
    array: Array
    sizes: Sizes
    device: Index

    def strips(self, tile: Tile) -> list[Strip]:
        if self.array.shape[2] != self.sizes.query_tokens:  # Every device has the one row.
            return [Strip(None, self._boxes(tile, np.arange(self.sizes.devices), None))]
        return [
            Strip(None if piece.at_home else piece, self._boxes(tile, piece.holder, piece))
            for piece in tile.queries
        ]

    def _boxes(
        self, tile: Tile, user: np.ndarray, rows: Piece | None
    ) -> list[tuple[list[Index], list[int]]]:
        """``user[d]`` is the device whose tile reads device d's boxes."""
        piece = rows or tile.queries[0]
        shard_slice = ShardSlice.of(piece.cut, piece.slice[user], self.device, self.sizes.batch)
        starts, sizes = shard_slice.box(self.array, 0, 1, None if rows is None else 2)
        if sizes[3] == 1:
            return [(starts, sizes)]
        tokens = self.sizes.key_tokens
        return [
            (
                [*starts[:3], pick(key.owner[user] * tokens, self.device) + start],
                [*sizes[:3], stop - start],
            )
            for key in tile.keys
            for start, stop in [key.cut.chunk.bounds(tokens)]
        ]
