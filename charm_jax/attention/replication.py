"""Decides whether a call on global arrays gives every device one side whole, in place of running a
schedule."""

import math
from dataclasses import replace

import jax
from jax import Array

from charm_jax.attention import global_arrays
from charm_jax.attention.arguments import Call
from charm_jax.attention.per_shard import Placement, problem_of
from charm_jax.planner.replicated import Replicated, is_fastest
from charm_jax.plans.plan import Side
from charm_jax.sharding import meshes
from charm_jax.sharding.meshes import AnyMesh, Names


def choose(call: Call, placement: Placement, mesh: AnyMesh) -> Replicated | None:
    """Keys that are replicated stay so. Otherwise the planner weighs replicating the shorter side
    against its best schedule. A schedule that the caller names is always run."""
    (query, key, value), names = call.operands[:3], placement.axes.seq
    queries, keys, shards = query.shape[1], key.shape[1], meshes.size(mesh, names)
    if shards == 1 or call.static.schedule is not None:
        return None
    sharded_queries = _is_sharded(query, mesh, names)
    sharded_keys = _is_sharded(key, mesh, names) or _is_sharded(value, mesh, names)
    if sharded_keys is None and keys * shards <= queries:
        sharded_keys = False  # If they are, their gather is no longer than one shard.
    if sharded_keys is False and (sharded_queries or keys < queries):
        return Replicated(Side.KEY)
    if queries == keys:
        return None

    if queries < keys:
        candidate = Replicated(Side.QUERY, gathered=sharded_queries is not False)
        keys = math.ceil(keys / shards)
    else:
        candidate = Replicated(Side.KEY, gathered=True)
        queries = math.ceil(queries / shards)
    rows, head_shards = (meshes.size(mesh, n) for n in (placement.axes.batch, placement.axes.heads))
    tile = replace(
        problem_of(call.operands, call.context, call.static, devices=1),
        batch=query.shape[0] // rows,
        query_tokens=queries,
        key_tokens=keys,
        heads=query.shape[2] // head_shards,
        kv_heads=global_arrays.key_heads(call.operands, head_shards) // head_shards,
    )
    return candidate if is_fastest(candidate, tile, shards, placement.topology) else None


def _is_sharded(x: Array, mesh: AnyMesh, names: Names) -> bool | None:
    """Whether the axes shard an array's tokens, or ``None`` where ``jit`` hides it."""
    if x.shape[1] % meshes.size(mesh, names):
        return False
    if set(meshes.visible_axes(x, 1)) & set(names):
        return True
    return None if isinstance(x, jax.core.Tracer) and set(names) & set(mesh.auto_axes) else False
