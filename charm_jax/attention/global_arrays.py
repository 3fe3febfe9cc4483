"""Attention on global arrays: pads them, and maps `attend_shards` over the mesh."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, P

from charm_jax.attention.arguments import Options
from charm_jax.attention.per_shard import Setting, attend_shards
from charm_jax.cluster import meshes
from charm_jax.cluster.meshes import AnyMesh, Axes
from charm_jax.executor.job import Context, Operands


def is_decoding(queries: int, keys: int, shards: int) -> bool:
    """Whether there are so few queries that every device should have them all."""
    return shards > 1 and (queries < shards or queries * shards <= keys)


def check_divisible(operands: Operands, mesh: AnyMesh, axes: Axes) -> None:
    for what, count, names, argument in (
        ("batch", operands.query.shape[0], axes.batch, "batch_axis_name"),
        ("query head count", operands.query.shape[2], axes.heads, "head_axis_name"),
        ("key head count", _key_heads(operands, meshes.size(mesh, axes.heads)), axes.heads, ""),
    ):
        if count % meshes.size(mesh, names):
            raise ValueError(
                f"the {what} {count} does not divide over the {meshes.size(mesh, names)} devices"
                f" of {names}; use a multiple, or pass {argument or 'head_axis_name'}=()"
            )


def length_multiples(options: Options, setting: Setting, mesh: AnyMesh) -> tuple[int, int]:
    """What the queries' and the keys' lengths are padded to."""
    shards = meshes.size(mesh, setting.axes.seq)
    rebalancing = options.schedule is not None and options.schedule.rebalance
    multiple = 2 * shards if rebalancing and options.layout == "contiguous" else shards
    return 1 if setting.decoding else multiple, multiple


def _key_heads(operands: Operands, head_shards: int) -> int:
    """With fewer key heads than shards of heads, each shard gets a copy of the one it reads."""
    heads = operands.key.shape[2]
    return head_shards if head_shards % heads == 0 else heads


@functools.partial(jax.jit, static_argnums=(2, 3, 4))
def attend_global(
    operands: Operands, context: Context, options: Options, setting: Setting, mesh: AnyMesh
) -> tuple[Array, Array | None]:
    axes, queries = setting.axes, operands.query.shape[1]
    operands, context = _pad(operands, context, *length_multiples(options, setting, mesh))
    copies = _key_heads(operands, meshes.size(mesh, axes.heads)) // operands.key.shape[2]
    if copies > 1:
        key, value = (_repeat_heads(x, copies) for x in operands[1:3])
        operands = operands._replace(key=key, value=value)

    in_specs = specs(operands, context, setting)
    inputs = jax.tree.map(
        lambda x, spec: meshes.reshard(x, mesh, spec), (operands, context), in_specs
    )
    spec = P(axes.batch or None, None if setting.decoding else axes.seq or None, axes.heads or None)
    manual = jax.sharding.get_abstract_mesh().manual_axes
    outputs = jax.shard_map(
        functools.partial(attend_shards, options=options, setting=setting),
        mesh=None if manual else mesh,
        in_specs=in_specs,
        out_specs=spec,
        # Kernels are opaque to the partitioner, so no axis may be left to it.
        axis_names=set(mesh.axis_names) - set(manual),
    )(*inputs)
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

    def pad(x: Any, more: dict[int, int]) -> Any:
        if x is None or not any(more.values()):
            return x
        x = meshes.unshard(x, [axis for axis, count in more.items() if count])
        return jnp.pad(x, [(0, more.get(axis, 0)) for axis in range(x.ndim)])

    def pad_dense(x: Array | None) -> Any:
        if x is None:
            return None
        return pad(x, {2: more_queries * (x.shape[2] > 1), 3: more_keys * (x.shape[3] > 1)})

    def lengths(given: Array | None, count: int, more: int) -> Array | None:
        if not more:
            return given
        return jnp.full(batch, count, jnp.int32) if given is None else jnp.minimum(given, count)

    return (
        operands._replace(
            query=pad(operands.query, {1: more_queries}),
            key=pad(operands.key, {1: more_keys}),
            value=pad(operands.value, {1: more_keys}),
            bias=pad_dense(operands.bias),
        ),
        context._replace(
            mask=pad_dense(context.mask),
            query_segments=pad(context.query_segments, {1: more_queries}),
            key_segments=pad(context.key_segments, {1: more_keys}),
            query_lengths=lengths(context.query_lengths, queries, more_queries),
            key_lengths=lengths(context.key_lengths, keys, more_keys),
        ),
    )


def specs(operands: Operands, context: Context, setting: Setting) -> tuple[Operands, Context]:
    batch, seq, heads = (names or None for names in setting.axes)
    rows, columns = (None, seq) if setting.decoding else (seq, None)
    names: dict[str, tuple[Any, ...]] = {
        "query": (batch, rows, heads),
        "query_segments": (batch, rows),
        "key_segments": (batch, seq),
        "seeds": (),
        **dict.fromkeys(("key", "value"), (batch, seq, heads)),
        **dict.fromkeys(("bias", "mask"), (batch, heads, rows, columns)),
        **dict.fromkeys(("slopes", "sinks"), (heads,)),
        **dict.fromkeys(("query_lengths", "key_lengths", "offset"), (batch,)),
    }

    def spec(name: str, x: Array | None) -> Any:
        if x is None:
            return None
        if name not in ("bias", "mask"):
            return P(*names[name])
        return P(
            *(axis if size > 1 else None for axis, size in zip(names[name], x.shape, strict=True))
        )

    return (
        Operands(*map(spec, Operands._fields, operands)),
        Context(*map(spec, Context._fields, context)),
    )
