"""Finds where a call runs (its mesh, axes, chip and topology), and sends it there."""

from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from charm_jax import layouts
from charm_jax._base import compat, performance
from charm_jax._base.checks import flag
from charm_jax._base.promotion import wide
from charm_jax.attention import arguments, gathers, global_arrays, replication
from charm_jax.attention.arguments import Arguments, Call
from charm_jax.attention.per_shard import Outputs, Placement, attend_shards
from charm_jax.cluster.chips import Chip
from charm_jax.cluster.topology import Grouping, Topology, checked_topology
from charm_jax.kernels import table
from charm_jax.planner.replicated import Replicated
from charm_jax.plans.plan import Side
from charm_jax.sharding import meshes, tokens
from charm_jax.sharding.meshes import AnyMesh, Axes

IF_MAPPED = "call shard_attention"


def on_shards(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    given: Arguments,
    replicated_queries: bool | None,
    replicated_keys: bool | None,
) -> Outputs:
    """`shard_attention`: the arrays are shards, inside the caller's ``shard_map``."""
    axes = meshes.bound_axes(*given.axis_names)
    shards = lax.axis_size(axes.seq) if axes.seq else 1
    whole = _whole_side(query, key, value, axes, replicated_queries, replicated_keys)
    call = arguments.check(query, key, value, given, shards, key_shards=1 if whole else shards)
    operands, context, static, _ = call

    unnamed = compat.varying_axes(operands.query) - {name for names in axes for name in names}
    wide = sorted(name for name in unnamed if lax.axis_size(name) > 1)
    told = given.batch_axis_name is not None or given.head_axis_name is not None
    if wide and not told and (context.seeds is not None or operands.bias_function is not None):
        what = "a bias function's heads" if context.seeds is None else "its mask"
        raise ValueError(
            f"{'attention' if context.seeds is None else 'dropout'} would repeat {what} along"
            f" {tuple(wide)}; pass batch_axis_name and head_axis_name"
        )
    queries = operands.query.shape[1] * (1 if whole is Side.QUERY else shards)
    keys = operands.key.shape[1] * (1 if whole is Side.KEY else shards)
    mesh = meshes.find(given.mesh, [])
    chip = meshes.chip_of(mesh, operands[:3])
    placement = _placement(
        mesh, chip, axes, shards, given.topology, whole, static.layout, queries, keys
    )
    _check_device(call, chip)
    if _has_no_pairs(call):
        return _result(_unattended(call), call)
    return _result(attend_shards(operands, context, static, placement), call)


def on_global_arrays(
    query: ArrayLike, key: ArrayLike, value: ArrayLike, given: Arguments
) -> Outputs:
    """`dot_product_attention`: the arrays are global, and a ``shard_map`` is entered here."""
    call = arguments.check(query, key, value, given)
    operands, context, static, _ = call
    sharding = tokens.find(
        [query, key, value], static.layout, given.mesh, given.axis_name, IF_MAPPED
    )
    mesh, shards, others = sharding.mesh, sharding.shards, given.axis_names[1:]
    if mesh is None:
        meshes.check_unnamed_without_mesh("batch_axis_name", given.batch_axis_name)
        meshes.check_unnamed_without_mesh("head_axis_name", given.head_axis_name)
        axes = Axes((), (), ())
    else:
        axes = meshes.resolve_axes(mesh, operands[:3], sharding.names, *others)
        global_arrays.check_divisible(operands, mesh, axes)

    queries, keys = operands.query.shape[1], operands.key.shape[1]
    # Fewer queries than shards can't be sharded, so no schedule applies to them.
    whole = Side.QUERY if queries < shards and shards > 1 else None
    chip = meshes.chip_of(mesh, operands[:3])
    placement = _placement(
        mesh, chip, axes, shards, given.topology, whole, static.layout, queries, keys
    )
    _check_device(call, chip)
    if _has_no_pairs(call):
        return _result(_unattended(call), call)
    if mesh is None:
        return _result(attend_shards(operands, context, static, placement), call)
    if whole is None:
        placement = replace(placement, replicated=replication.choose(call, placement, mesh))
    if mesh.size > 1:
        all_named = given.batch_axis_name is not None and given.head_axis_name is not None
        placement = _with_gathers(call, placement, mesh, all_named)
    return _result(global_arrays.attend_global(operands, context, static, placement, mesh), call)


def _whole_side(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    axes: Axes,
    replicated_queries: bool | None,
    replicated_keys: bool | None,
) -> Side | None:
    """Inside ``shard_map``, the side that every device has all of: as told, or as the types say."""
    queries_vary = meshes.varies(query, axes.seq)
    keys_vary = meshes.varies(key, axes.seq) or meshes.varies(value, axes.seq)
    if replicated_queries is None:
        replicated_queries = keys_vary and not queries_vary and not replicated_keys
    whole_queries = flag("replicated_queries", replicated_queries)
    if replicated_keys is None:
        replicated_keys = queries_vary and not keys_vary and not whole_queries
    whole_keys = flag("replicated_keys", replicated_keys)
    if not axes.seq:
        return None
    if whole_queries and whole_keys:
        raise ValueError(
            "replicated_queries and replicated_keys are both true, so nothing is sharded;"
            " pass axis_name=() in their place"
        )
    return Side.QUERY if whole_queries else Side.KEY if whole_keys else None


def _with_gathers(call: Call, placement: Placement, mesh: AnyMesh, all_named: bool) -> Placement:
    """Warns of each all-gather that the call needs, and notes it for `explain`."""
    found: dict[str, str] = {}
    for cause, message, unasked in gathers.find(call, placement, mesh, all_named):
        found.setdefault(cause, message)
        if unasked or (placement.chip.is_gpu and call.static.implementation != "xla"):
            performance.warn(message, cause)
    return replace(placement, gathers=tuple(found.values()))


def _placement(
    mesh: AnyMesh | None,
    chip: Chip,
    axes: Axes,
    shards: int,
    topology: Topology | None,
    whole: Side | None,
    layout: layouts.Layout,
    queries: int,
    keys: int,
) -> Placement:
    if not (whole is Side.QUERY and queries == 1):  # One query has only one order.
        layouts.check_layout(layout, queries, shards, "query length")
    layouts.check_layout(layout, keys, shards, "key length")
    if topology is None:
        topology = meshes.topology_of(mesh, chip, axes.seq, shards)
    Grouping(checked_topology(topology), shards)
    return Placement(axes, topology, chip, None if whole is None else Replicated(whole))


def _check_device(call: Call, chip: Chip) -> None:
    """A traced call may yet be lowered for another platform, so only an eager one is refused."""
    name = call.static.implementation
    eager = not isinstance(call.operands.query, jax.core.Tracer)
    if eager and isinstance(name, str) and (reason := table.refusal(name, chip)):
        raise ValueError(f'implementation="{name}" can\'t serve: {reason}; use "xla" or None')


def _has_no_pairs(call: Call) -> bool:
    return call.operands.query.size == 0 or call.operands.key.size == 0


def _unattended(call: Call) -> Outputs:
    """The results where no query sees a key, sharded as the queries are."""
    query, sinks = call.operands.query, call.operands.sinks
    rows = jnp.zeros_like(meshes.unshard(query, [3])[..., 0])
    out = jnp.broadcast_to(rows[..., None], (*rows.shape, call.operands.value.shape[3]))
    if not call.static.return_residual:
        return out, None
    return out, rows.astype(wide(query.dtype)) + (-jnp.inf if sinks is None else sinks[None, None])


def _result(outputs: Outputs, call: Call) -> Outputs:
    return jax.tree.map(lambda x: x[0], outputs) if call.unbatched else outputs
