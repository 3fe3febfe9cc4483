"""Attention on global arrays: pads them, and maps `attend_shards` over the mesh."""

import functools

import jax
import jax.numpy as jnp
from jax import Array, P

from charm_jax._base.compat.vmaps import ShardMap
from charm_jax.attention import dimensions
from charm_jax.attention.arguments import Static
from charm_jax.attention.dimensions import BATCH, COLUMNS, HEADS, KEYS, QUERIES
from charm_jax.attention.per_shard import Outputs, Setting, attend_shards
from charm_jax.cluster import meshes
from charm_jax.cluster.meshes import AnyMesh, Axes
from charm_jax.executor.job import Context, Operands


def is_decoding(queries: int, keys: int, shards: int) -> bool:
    """Whether there are so few queries that every device should have them all."""
    return shards > 1 and (queries < shards or queries * shards <= keys)


def check_divisible(operands: Operands, mesh: AnyMesh, axes: Axes) -> None:
    heads = "use a multiple, or pass head_axis_name=()"
    batch = (
        "use a multiple, or pass batch_axis_name=(); for a batch that jax.vmap maps, give vmap"
        f" spmd_axis_name={axes.batch}"
    )
    for what, count, names, fix in (
        ("batch", operands.query.shape[0], axes.batch, batch),
        ("query head count", operands.query.shape[2], axes.heads, heads),
        ("key head count", _key_heads(operands, meshes.size(mesh, axes.heads)), axes.heads, heads),
    ):
        if count % meshes.size(mesh, names):
            raise ValueError(
                f"the {what} {count} does not divide over the {meshes.size(mesh, names)} devices"
                f" of {names}; {fix}"
            )


def length_multiples(static: Static, setting: Setting, mesh: AnyMesh) -> tuple[int, int]:
    """What the queries' and the keys' lengths are padded to."""
    shards = meshes.size(mesh, setting.axes.seq)
    rebalancing = static.schedule is not None and static.schedule.rebalance
    multiple = 2 * shards if rebalancing and static.layout == "contiguous" else shards
    return 1 if setting.decoding else multiple, multiple


def _key_heads(operands: Operands, head_shards: int) -> int:
    """With fewer key heads than shards of heads, each shard gets a copy of the one it reads."""
    heads = operands.key.shape[2]
    return head_shards if head_shards % heads == 0 else heads


@functools.partial(jax.jit, static_argnums=(2, 3, 4))
def attend_global(
    operands: Operands, context: Context, static: Static, setting: Setting, mesh: AnyMesh
) -> Outputs:
    axes, queries = setting.axes, operands.query.shape[1]
    operands, context = _pad(operands, context, *length_multiples(static, setting, mesh))
    copies = _key_heads(operands, meshes.size(mesh, axes.heads)) // operands.key.shape[2]
    if copies > 1:
        key, value = (_repeat_heads(x, copies) for x in operands[1:3])
        operands = operands._replace(key=key, value=value)

    arrays = dimensions.by_name(operands, context)
    specs = {name: spec_of(setting, name, x) for name, x in arrays.items()}

    def on_shards(*shards: Array) -> list[Array]:
        inputs = jax.tree.unflatten(structure, shards)
        return jax.tree.leaves(attend_shards(*inputs, static, setting))

    structure = jax.tree.structure((operands, context))
    out_specs = (specs["query"],) * (1 + static.return_residual)
    # Kernels are opaque to the partitioner, so no axis may be left to it.
    out, *residual = ShardMap(on_shards, mesh, tuple(specs.values()), out_specs)(
        *(meshes.reshard(x, mesh, specs[name]) for name, x in arrays.items())
    )
    outputs = out, residual[0] if residual else None
    if outputs[0].shape[1] == queries:
        return outputs
    return jax.tree.map(lambda x: meshes.unshard(x, [1])[:, :queries], outputs)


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
        ends = {axis: more[d] for d, axis in dimensions.of(name, x).items() if more.get(d)}
        if not ends:
            return x
        return jnp.pad(meshes.unshard(x, list(ends)), [(0, ends.get(i, 0)) for i in range(x.ndim)])

    def lengths(given: Array | None, count: int, more: int) -> Array | None:
        if not more:
            return given
        return jnp.full(batch, count, jnp.int32) if given is None else jnp.minimum(given, count)

    operands, context = dimensions.map_arrays(pad, operands, context)
    return operands, context._replace(
        query_lengths=lengths(context.query_lengths, queries, more_queries),
        key_lengths=lengths(context.key_lengths, keys, more_keys),
    )


def spec_of(setting: Setting, name: str, x: Array) -> P:
    """How the call shards one of its arrays."""
    batch, seq, heads = (names or None for names in setting.axes)
    rows, columns = (None, seq) if setting.decoding else (seq, None)
    over = {BATCH: batch, HEADS: heads, QUERIES: rows, KEYS: seq, COLUMNS: columns}
    present = dimensions.of(name, x)
    return P(*(over[d] if d in present else None for d in dimensions.TABLE[name]))
