"""Attention on global arrays: pads them, and maps `attend_shards` over the mesh."""

import functools
import math

import jax
import jax.numpy as jnp
from jax import Array, P, lax

from charm_jax import layouts
from charm_jax.attention import dimensions
from charm_jax.attention.arguments import StaticArguments
from charm_jax.attention.dimensions import BATCH, COLUMNS, HEADS, KEYS, QUERIES
from charm_jax.attention.per_shard import Outputs, Placement, attend_shards
from charm_jax.executor.job import Context, Operands
from charm_jax.plans.plan import Side
from charm_jax.sharding import mapping, meshes
from charm_jax.sharding.meshes import AnyMesh, Axes


def check_divisible(operands: Operands, mesh: AnyMesh, axes: Axes) -> None:
    heads = "use a multiple, or pass head_axis_name=()"
    batch = (
        "use a multiple, or pass batch_axis_name=(); for a batch that jax.vmap maps, give vmap"
        f" spmd_axis_name={axes.batch}"
    )
    for what, count, names, fix in (
        ("batch", operands.query.shape[0], axes.batch, batch),
        ("query head count", operands.query.shape[2], axes.heads, heads),
        ("key head count", key_heads(operands, meshes.size(mesh, axes.heads)), axes.heads, heads),
    ):
        if count % meshes.size(mesh, names):
            raise ValueError(
                f"the {what} {count} does not divide over the {meshes.size(mesh, names)} devices"
                f" of {names}; {fix}"
            )


def length_multiples(
    operands: Operands, static: StaticArguments, placement: Placement, mesh: AnyMesh
) -> tuple[int, int]:
    """What the queries' and the keys' lengths are padded to."""
    shards = meshes.size(mesh, placement.axes.seq)
    rebalancing = static.schedule is not None and static.schedule.rebalance

    def multiple(side: Side, x: Array) -> int:
        if side is placement.whole_side:
            return 1
        too_short = not layouts.can_rebalance(math.ceil(x.shape[1] / shards), shards)
        return 2 * shards if rebalancing and static.layout == "contiguous" and too_short else shards

    return multiple(Side.QUERY, operands.query), multiple(Side.KEY, operands.key)


def key_heads(operands: Operands, head_shards: int) -> int:
    """With fewer key heads than shards of heads, each shard gets a copy of the one it reads."""
    heads = operands.key.shape[2]
    return head_shards if head_shards % heads == 0 else heads


@functools.partial(jax.jit, static_argnums=(2, 3, 4))
def attend_global(
    operands: Operands,
    context: Context,
    static: StaticArguments,
    placement: Placement,
    mesh: AnyMesh,
) -> Outputs:
    axes, query = placement.axes, operands.query
    operands, context = _pad(
        operands, context, *length_multiples(operands, static, placement, mesh)
    )
    copies = key_heads(operands, meshes.size(mesh, axes.heads)) // operands.key.shape[2]
    if copies > 1:
        key, value = (_repeat_heads(x, copies) for x in operands[1:3])
        operands = operands._replace(key=key, value=value)

    arrays = dimensions.by_name(operands, context)
    specs = {name: spec_of(placement, name, x) for name, x in arrays.items()}

    def on_shards(*shards: Array) -> list[Array]:
        inputs = jax.tree.unflatten(structure, shards)
        return jax.tree.leaves(attend_shards(*inputs, static, placement))

    structure = jax.tree.structure((operands, context))
    out_specs = (specs["query"],) * (1 + static.return_residual)
    out, *residual = mapping.on_shards(
        on_shards, mesh, [*arrays.values()], [*specs.values()], out_specs
    )
    outputs = out, residual[0] if residual else None
    return jax.tree.map(lambda x: _like_the_queries(x, query, placement, mesh), outputs)


def _like_the_queries(x: Array, query: Array, placement: Placement, mesh: AnyMesh) -> Array:
    """Cuts the padding off a result, and shards its tokens as the queries' were. They may have
    been replicated on the way."""
    queries, seq = query.shape[1], placement.axes.seq
    x = mapping.unpad(x, 1, queries)
    if queries % meshes.size(mesh, seq):
        return x
    came = jax.typeof(query)
    if not came.sharding.mesh.empty and set(mesh.explicit_axes) & set(seq):
        rows = tuple(name for name in meshes.visible_axes(came, 1) if name in seq)
        x = meshes.reshard(
            x, mesh, P(placement.axes.batch or None, rows, placement.axes.heads or None)
        )
    if placement.whole_side is Side.QUERY and set(mesh.auto_axes) & set(seq):
        # Nothing shows how Auto axes shard the queries, but XLA shards a select's operands alike.
        column = lax.stop_gradient(meshes.unshard(query, [0, 2, 3])[:, :, :1, 0])
        tie = column.reshape(*column.shape, *[1] * (x.ndim - 3)).astype(x.dtype)
        x = jnp.where(True, x, tie)
    return x


def _repeat_heads(x: Array, copies: int) -> Array:
    x = meshes.unshard(x, [2])
    return jnp.concatenate(
        [x[:, :, i : i + 1] for i in range(x.shape[2]) for _ in range(copies)], 2
    )


def _pad(
    operands: Operands, context: Context, query_multiple: int, key_multiple: int
) -> tuple[Operands, Context]:
    """Pads each side to a multiple, and hides the padding with lengths."""
    batch, queries = operands.query.shape[:2]
    keys = operands.key.shape[1]
    more_queries, more_keys = -queries % query_multiple, -keys % key_multiple
    more = {QUERIES: more_queries, KEYS: more_keys, COLUMNS: more_keys}

    def pad(name: str, x: Array) -> Array:
        return mapping.pad(x, {axis: more.get(d, 0) for d, axis in dimensions.of(name, x).items()})

    def lengths(count: int, more: int) -> Array | None:
        return jnp.full(batch, count, jnp.int32) if more else None

    operands, context = dimensions.map_arrays(pad, operands, context)
    return operands, context.within(lengths(queries, more_queries), lengths(keys, more_keys))


def spec_of(placement: Placement, name: str, x: Array) -> P:
    """How the call shards one of its arrays."""
    batch, seq, heads = (names or None for names in placement.axes)
    rows, keys = (None if side is placement.whole_side else seq for side in Side)
    columns = seq if placement.whole_side is Side.QUERY else None
    over = {BATCH: batch, HEADS: heads, QUERIES: rows, KEYS: keys, COLUMNS: columns}
    present = dimensions.of(name, x)
    return P(*(over[d] if d in present else None for d in dimensions.leading(name)))
