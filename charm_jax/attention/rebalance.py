"""The ``+rebalance`` schedules: contiguous shards are reordered to a balanced layout for one call,
and the results back, inside ``shard_map``.

Zigzag and snake halve each shard, so shards of odd length first grow by a token. That padding has
to come at the end of the whole sequence, so shard i hands its first i tokens to the shard before
it.
"""

import jax.numpy as jnp
from jax import Array, lax

from charm_jax import layouts
from charm_jax._base import overlap
from charm_jax.attention import dimensions
from charm_jax.attention.dimensions import COLUMNS, KEYS, QUERIES
from charm_jax.executor.job import Context, Job, Operands
from charm_jax.sharding.reorder import reorder_shards


def hiding_padding(operands: Operands, context: Context, shards: int) -> Context:
    shapes = (x.shape[:2] for x in operands[:2])
    return context.within(
        *(jnp.full(batch, n * shards, jnp.int32) if n % 2 else None for batch, n in shapes)
    )


def to_balanced(operands: Operands, context: Context, job: Job) -> tuple[Operands, Context]:
    keys = job.sizes.key_tokens * job.shards
    order = layouts.positions(keys, job.layout, job.shards)
    arrays, token_axes = dimensions.by_name(operands, context), {}
    for name, x in arrays.items():
        for dimension, axis in dimensions.of(name, x).items():
            if dimension is COLUMNS:
                arrays[name] = _padded(x, axis, keys - x.shape[axis]).take(order, axis)
            elif dimension in (QUERIES, KEYS):
                token_axes[name] = axis
    odd = {name: axis for name, axis in token_axes.items() if arrays[name].shape[axis] % 2}
    arrays.update(zip(odd, _grown([arrays[n] for n in odd], [*odd.values()], job), strict=True))
    moving = [arrays[name] for name in token_axes]
    moved = reorder_shards(moving, [*token_axes.values()], job.layout, job.axis_name)
    arrays.update(zip(token_axes, moved, strict=True))
    return dimensions.map_arrays(lambda name, _: arrays[name], operands, context)


def from_balanced(outputs: list[Array], queries: int, job: Job) -> list[Array]:
    """``queries`` is a shard's length as it came."""
    outputs = reorder_shards(outputs, [1] * len(outputs), job.layout, job.axis_name, back=True)
    if queries % 2 == 0:
        return outputs
    edge, forwards = job.shards - 1, _ring(job.shards, 1)
    (tails,) = overlap.permute_together(
        [[x[:, -edge:] for x in outputs]], [forwards], job.axis_name
    )
    start = edge - lax.axis_index(job.axis_name)
    return [
        lax.dynamic_slice_in_dim(jnp.concatenate(pair, 1), start, queries, 1)
        for pair in zip(tails, outputs, strict=True)
    ]


def _grown(arrays: list[Array], axes: list[int], job: Job) -> list[Array]:
    """The last shard's padding is a copy of the first tokens, which the lengths hide."""
    if not arrays:
        return []
    heads = [
        lax.slice_in_dim(x, 0, job.shards - 1, axis=a) for x, a in zip(arrays, axes, strict=True)
    ]
    (heads,) = overlap.permute_together([heads], [_ring(job.shards, -1)], job.axis_name)
    start = lax.axis_index(job.axis_name)
    return [
        lax.dynamic_slice_in_dim(
            _padded(jnp.concatenate([x, head], axis), axis, 1), start, x.shape[axis] + 1, axis
        )
        for x, head, axis in zip(arrays, heads, axes, strict=True)
    ]


def _ring(shards: int, step: int) -> overlap.Pairs:
    return [(i, (i + step) % shards) for i in range(shards)]


def _padded(x: Array, axis: int, more: int) -> Array:
    return jnp.pad(x, [(0, more * (i == axis)) for i in range(x.ndim)]) if more else x
