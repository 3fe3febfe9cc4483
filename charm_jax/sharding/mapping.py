"""From global arrays to shards and back: padding, and entering ``shard_map``."""

from collections.abc import Callable, Mapping, Sequence

import jax.numpy as jnp
from jax import Array, P

from charm_jax._base.compat.vmaps import ShardMap
from charm_jax.sharding import meshes
from charm_jax.sharding.meshes import AnyMesh


def pad(x: Array, more: Mapping[int, int]) -> Array:
    """Appends ``more[axis]`` zeros along each axis. A padded axis is gathered if it was sharded."""
    if not (more := {axis: count for axis, count in more.items() if count}):
        return x
    return jnp.pad(meshes.unshard(x, list(more)), [(0, more.get(i, 0)) for i in range(x.ndim)])


def unpad(x: Array, axis: int, length: int) -> Array:
    if x.shape[axis] == length:
        return x
    return meshes.unshard(x, [axis])[(slice(None),) * axis + (slice(length),)]


def on_shards(
    function: Callable[..., list[Array]],
    mesh: AnyMesh,
    arrays: Sequence[Array],
    in_specs: Sequence[P],
    out_specs: Sequence[P],
    left_to_xla: frozenset[str] = frozenset(),
) -> Sequence[Array]:
    """``jax.shard_map``, on Auto and Explicit axes alike, and under ``vmap`` too.

    ``left_to_xla`` are Auto axes that stay out of the map, so that XLA keeps whatever they shard.
    Leave none where ``function`` calls a kernel, which XLA's partitioner can't see into.
    """
    mapped = ShardMap(function, mesh, tuple(in_specs), tuple(out_specs), left_to_xla)
    return mapped(*(meshes.reshard(x, mesh, s) for x, s in zip(arrays, in_specs, strict=True)))
