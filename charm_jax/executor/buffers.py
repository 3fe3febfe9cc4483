"""Cuts and joins a piece's arrays.

An array's rank gives its axes: ``[B, T, N, H]``, ``[B, N, T]`` or ``[B, T]``.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from charm_jax._base import overlap
from charm_jax.plans.plan import Cut, Span

Tree = TypeVar("Tree")
Index = Array | int

HEAD_AXIS = {4: 2, 3: 1}  # By an array's rank.


def token_axis(x: Array) -> int:
    return 2 if x.ndim == 3 else 1


def length(tree: object) -> int:
    first = jax.tree.leaves(tree)[0]
    return first.shape[token_axis(first)]


def part(tree: Tree, span: Span) -> Tree:
    start, stop = span.bounds(length(tree))
    if stop - start == length(tree):
        return tree
    return jax.tree.map(lambda x: lax.slice_in_dim(x, start, stop, axis=token_axis(x)), tree)


def join(trees: Sequence[Tree]) -> Tree:
    if len(trees) == 1:
        return trees[0]
    return jax.tree.map(lambda *xs: jnp.concatenate(xs, token_axis(xs[0])), *trees)


def split(tree: Tree, sizes: Sequence[int]) -> list[Tree]:
    """Consecutive parts with these numbers of tokens."""
    if len(sizes) == 1:
        return [tree]
    # XLA gives each static slice a launch of its own, but fuses slices whose starts it can't see.
    zero = overlap.fence(jnp.uint32(0))

    def cut(start: int, size: int) -> Tree:
        at = zero + np.uint32(start)
        return jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, at, size, token_axis(x)), tree)

    return list(map(cut, accumulate(sizes, initial=0), sizes))


def pick(table: np.ndarray, device: Index) -> Index:
    """``table[device]``, as a Python number if all devices have the same entry."""
    if (table == table[0]).all():
        return table[0].item()
    if np.array_equal(table, np.arange(len(table))):
        return device
    return lax.dynamic_index_in_dim(jnp.asarray(table), device, keepdims=False)


@dataclass(frozen=True)
class ShardSlice:
    """The part of a shard that a piece's `Cut` means on this device: a chunk of the tokens, a block
    of the batch, and a block of the heads."""

    chunk: Span
    batch_block: Index = 0
    batch_blocks: int = 1
    head_block: Index = 0
    head_blocks: int = 1

    @classmethod
    def of(cls, cut: Cut, slice_by_device: np.ndarray, device: Index, batch: int) -> "ShardSlice":
        batch_blocks = math.gcd(cut.slices, batch)
        head_blocks = cut.slices // batch_blocks
        batch_block, head_block = (
            pick(table, device) for table in np.divmod(slice_by_device, head_blocks)
        )
        return cls(cut.chunk, batch_block, batch_blocks, head_block, head_blocks)

    def box(
        self, x: Array, batch: int | None, heads: int | None, tokens: int | None
    ) -> tuple[list[Index], list[int]]:
        """The slice's starts and sizes in ``x``, whose batch, heads and tokens lie along the given
        axes. An axis of size 1 is broadcast, and stays whole."""
        starts: list[Index] = [0] * x.ndim
        sizes = list(x.shape)
        for axis, index, count in (
            (batch, self.batch_block, self.batch_blocks),
            (heads, self.head_block, self.head_blocks),
        ):
            if axis is not None and x.shape[axis] > 1:
                sizes[axis] //= count
                starts[axis] = index * sizes[axis]
        if tokens is not None:
            starts[tokens] = self.chunk.bounds(x.shape[tokens])[0]
            sizes[tokens] = self.chunk.size(x.shape[tokens])
        return starts, sizes

    def take(self, x: Array, batch: int | None = None, heads: int | None = None) -> Array:
        """The slice of an array that has no token axis."""
        return read_box(x, *self.box(x, batch, heads, None))

    def read(self, tree: Tree) -> Tree:
        return jax.tree.map(lambda x: read_box(x, *self._box(x)), tree)

    def _box(self, x: Array) -> tuple[list[Index], list[int]]:
        return self.box(x, 0, HEAD_AXIS.get(x.ndim), token_axis(x))


def read_box(x: Array, starts: Sequence[Index], sizes: Sequence[int]) -> Array:
    return x if tuple(sizes) == x.shape else lax.dynamic_slice(x, _indices(starts), sizes)


def write_box(x: Array, new: Array, starts: Sequence[Index]) -> Array:
    return new if new.shape == x.shape else lax.dynamic_update_slice(x, new, _indices(starts))


def _indices(starts: Sequence[Index]) -> list[Array | np.uint32]:
    """Unsigned, which spares the check for negative ones."""
    return [np.uint32(i) if isinstance(i, int) else i.astype(np.uint32) for i in starts]
