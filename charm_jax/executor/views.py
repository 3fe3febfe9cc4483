"""Puts a home shard's results together from those of its views.

A schedule that cuts a shard (Ulysses into slices of batch × heads, TASP into chunks of tokens)
gets results back for each view. They are kept apart until the pass ends, and then joined once.
Adding each into its place in the shard would make a chain of ``dynamic_update_slice``s, which XLA
fuses into one enormous kernel that takes minutes to compile.
"""

import math
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from charm_jax._base import overlap
from charm_jax.executor import buffers
from charm_jax.executor.buffers import Index, ShardSlice, Tree
from charm_jax.plans.plan import Piece, Span


def join_views(results: Mapping[Piece, Tree], empty: Tree, device: Index) -> Tree:
    """``results`` are those of views that cut one shard alike, and don't overlap. ``nothing`` is
    the whole shard's before any tile, and fills in for the views that pruning dropped."""
    if next(iter(results)).cut.slices == 1:
        return _join_chunks(results, empty)
    return _join_slices(results, empty, device)


def _join_chunks(results: Mapping[Piece, Tree], empty: Tree) -> Tree:
    by_chunk = {view.cut.chunk: found for view, found in results.items()}
    count = next(iter(by_chunk)).of
    chunks = [Span(i, i + 1, count) for i in range(count)]
    assert by_chunk.keys() <= set(chunks), "chunks are equal parts of a shard"
    return buffers.join([by_chunk.get(each) or buffers.part(empty, each) for each in chunks])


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
