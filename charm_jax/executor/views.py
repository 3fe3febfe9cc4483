"""Puts a home shard's results together from those of its views.

A schedule that cuts a shard (Ulysses into slices of batch × heads, TASP and a window's halos
into chunks of tokens) gets results back for each view. They are kept apart until the pass ends, and
then joined once.

Adding each into its place in the shard would make a chain of ``dynamic_update_slice``s, which XLA
fuses into one enormous kernel that takes minutes to compile.
"""

import functools
import math
from collections.abc import Callable, Mapping
from itertools import pairwise

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from charm_jax._base import overlap
from charm_jax.executor import buffers
from charm_jax.executor.buffers import Index, ShardSlice, Tree
from charm_jax.plans.plan import Piece, Span


def join_views(
    results: Mapping[Piece, Tree],
    empty: Tree,
    device: Index,
    combine: Callable[[Tree | None, Tree], Tree],
) -> Tree:
    """``results`` are those of one shard's views: all slices, or all chunks. ``empty`` is the whole
    shard's before any tile, and fills in where there is no view. ``combine`` adds results up."""
    if next(iter(results)).cut.slices == 1:
        return _join_chunks(results, empty, combine)
    return _join_slices(results, empty, device)


def _join_chunks(
    results: Mapping[Piece, Tree], empty: Tree, combine: Callable[[Tree | None, Tree], Tree]
) -> Tree:
    """Chunks may overlap, as the halos for two devices do. So the shard is cut at every chunk's
    ends, and each part is the sum of the chunks that cover it."""
    tokens = buffers.length(empty)
    chunks = [(*view.cut.chunk.bounds(tokens), found) for view, found in results.items()]
    edges = sorted({0, tokens, *(edge for low, high, _ in chunks for edge in (low, high))})
    parts = []
    for start, stop in pairwise(edges):
        first, *others = [
            buffers.part(found, Span(start - low, stop - low, high - low))
            for low, high, found in chunks
            if low <= start < high
        ] or [buffers.part(empty, Span(start, stop, tokens))]
        parts.append(functools.reduce(combine, others, combine(None, first)) if others else first)
    return buffers.join(parts)


def _join_slices(results: Mapping[Piece, Tree], empty: Tree, device: Index) -> Tree:
    """Which slice a view holds differs between devices, so a gather puts them in order."""
    first, parts = next(iter(results)), list(results.values())
    devices, slices = len(first.owner), first.cut.slices
    batch_blocks = math.gcd(slices, jax.tree.leaves(empty)[0].shape[0])
    part_of_slice = np.full((devices, slices), len(parts), np.uint32)
    for number, view in enumerate(results):
        part_of_slice[np.arange(devices), view.slice] = number
    if len(parts) < slices:
        empty = ShardSlice(
            first.cut.chunk, batch_blocks=batch_blocks, head_blocks=slices // batch_blocks
        ).read(empty)
        parts.append(jax.tree.map(lambda x, like: x.astype(like.dtype), empty, parts[0]))
    order = lax.dynamic_index_in_dim(jnp.asarray(part_of_slice), device, keepdims=False)

    def in_order(stack: Array) -> Array:
        """``[parts, B / batch_blocks, ...] -> [B, ...]``, with the blocks of heads side by side."""
        grid = stack.at[order.reshape(batch_blocks, -1)].get(mode="promise_in_bounds")
        heads = buffers.HEAD_AXIS[stack.ndim - 1] + 1
        grid = lax.collapse(jnp.moveaxis(grid, 1, heads), heads, heads + 2)
        return lax.collapse(grid, 0, 2)

    # XLA makes one pass of the stacking and the gather. The fence keeps that out of the caller's
    # next operation, which might repeat it for each of its own reads.
    return overlap.fence(jax.tree.map(lambda *each: in_order(jnp.stack(each)), *parts))
