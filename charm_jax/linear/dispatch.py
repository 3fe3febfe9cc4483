"""Finds where a call runs. Global arrays are padded, and handed to each device by ``shard_map``."""

import functools

import jax
import jax.numpy as jnp
from jax import Array, P

from charm_jax._base.overlap import AxisName, shard_coordinates
from charm_jax._base.promotion import wide
from charm_jax.layouts import check_layout
from charm_jax.linear.arguments import Operands, StaticArguments
from charm_jax.linear.kernels import table
from charm_jax.linear.per_shard import Placement, on_shard
from charm_jax.sharding import mapping, meshes, tokens
from charm_jax.sharding.meshes import AnyMesh, Axes


def run(
    operands: Operands,
    static: StaticArguments,
    given_mesh: AnyMesh | None,
    axis_name: AxisName | None,
    batch_axis_name: AxisName | None,
    head_axis_name: AxisName | None,
) -> list[Array]:
    """The output, and the final state if it is asked for."""
    names, length = meshes.sequence_axes(axis_name), operands.value.shape[1]
    mesh = meshes.find(given_mesh, operands[:3])
    chip = meshes.chip_of(mesh, operands[:3])
    if not isinstance(operands.query, jax.core.Tracer):
        table.check_device(static.implementation, chip)
    all_manual = jax.sharding.get_abstract_mesh().are_all_axes_manual
    if all(map(meshes.is_bound, names)) and (names or all_manual):
        meshes.bound_axes(names, batch_axis_name, head_axis_name)
        shards = shard_coordinates(names)[0]
        length *= shards
        mesh, axes = None, Axes((), names, ())
    else:
        advice = "map all of the sequence's axes, or none"
        # One token has only one order.
        layout = "contiguous" if length == 1 else static.layout
        found = tokens.find(operands[:3], layout, given_mesh, axis_name, advice)
        mesh, shards = found.mesh, found.shards
        axes = _axes(operands, mesh, found.names, batch_axis_name, head_axis_name)
    if length > 1:
        check_layout(static.layout, length, shards)
    if operands.value.size == 0:
        return _without_tokens(operands)[: 1 + static.return_state]
    if mesh is None:
        return on_shard(operands, static, Placement(axes.seq, chip, length))
    if length < shards:  # As in decoding: every device takes all the tokens.
        axes = axes._replace(seq=())
    return _on_global_arrays(operands, static, Placement(axes.seq, chip, length), axes, mesh)


def _axes(
    operands: Operands,
    mesh: AnyMesh | None,
    seq: meshes.Names,
    batch: AxisName | None,
    heads: AxisName | None,
) -> Axes:
    if mesh is None:
        meshes.check_unnamed_without_mesh("batch_axis_name", batch)
        meshes.check_unnamed_without_mesh("head_axis_name", heads)
        return Axes((), (), ())
    if (visible := meshes.visible_axes(operands.value, 1)) and seq and visible != seq:
        raise ValueError(f"{visible} shard the tokens, not {seq}; pass axis_name={visible}")
    axes = meshes.resolve_axes(mesh, (operands.value, *operands[:2]), seq, batch, heads)
    for what, count, names, argument in (
        ("batch", operands.value.shape[0], axes.batch, "batch_axis_name"),
        ("value head count", operands.value.shape[2], axes.heads, "head_axis_name"),
    ):
        if count % meshes.size(mesh, names):
            raise ValueError(
                f"the {what} {count} does not divide over the {meshes.size(mesh, names)} devices"
                f" of {names}; use a multiple, or pass {argument}=()"
            )
    return axes


def _without_tokens(operands: Operands) -> list[Array]:
    batch, _, heads, value_size = operands.value.shape
    zeros = jnp.zeros((batch, heads, operands.key.shape[3], value_size), wide(operands.key.dtype))
    return [operands.value, zeros if operands.state is None else operands.state]


@functools.partial(jax.jit, static_argnums=(1, 2, 3, 4))
def _on_global_arrays(
    operands: Operands, static: StaticArguments, placement: Placement, axes: Axes, mesh: AnyMesh
) -> list[Array]:
    came = meshes.visible_axes(jax.typeof(operands.value), 1)
    operands = _with_a_key_for_each_shard(operands, meshes.size(mesh, axes.heads))
    # A token of zeros neither decays the state nor writes to it.
    more = {1: -placement.length % meshes.size(mesh, axes.seq)}
    per_token, structure = jax.tree.flatten(operands._replace(state=None))
    arrays = [mapping.pad(x, more) for x in per_token]
    batch, seq, heads = (names or None for names in axes)
    specs = [P(*(batch, seq, heads)[: x.ndim]) for x in arrays]
    if operands.state is not None:
        arrays, specs = [*arrays, operands.state], [*specs, P(batch, heads)]

    def function(*shards: Array) -> list[Array]:
        own = jax.tree.unflatten(structure, shards[: len(per_token)])
        state = None if operands.state is None else shards[-1]
        return on_shard(own._replace(state=state), static, placement)

    out_specs = [P(batch, seq, heads), P(batch, heads)][: 1 + static.return_state]
    out, *state = mapping.on_shards(function, mesh, arrays, specs, out_specs)
    out = mapping.unpad(out, 1, placement.length)
    return [out if came else meshes.unshard(out, [1]), *state]


def _with_a_key_for_each_shard(operands: Operands, head_shards: int) -> Operands:
    """Repeats query and key heads where their groups of value heads straddle shards."""
    batch, length, heads, size = operands.key.shape
    copies = next(n for n in range(1, head_shards + 1) if heads * n % head_shards == 0)
    if copies == 1:
        return operands

    def repeat(x: Array) -> Array:
        stacked = jnp.stack([meshes.unshard(x, [2])] * copies, 3)
        return stacked.reshape(batch, length, heads * copies, size)

    return operands._replace(query=repeat(operands.query), key=repeat(operands.key))
