"""Reads meshes and shardings: which mesh a call is on, and what each of its axes shards.

JAX has two kinds of mesh axis. An Explicit one shows in an array's type, also under ``jit``. An
Auto one is hidden there, so the caller has to name what it shards.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax import Array, lax
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from charm_jax._base import compat
from charm_jax._base.compat import vmaps
from charm_jax._base.overlap import AxisName, axis_tuple
from charm_jax.cluster import chips
from charm_jax.cluster.chips import Chip
from charm_jax.cluster.topology import Topology

AnyMesh = Mesh | AbstractMesh
Names = tuple[str, ...]
DEFAULT_AXIS = "seq"
NAME_THE_AXES = (
    "pass batch_axis_name and head_axis_name, with () for replicated; if jax.vmap maps the batch,"
    " name its axes in vmap's spmd_axis_name"
)


class Axes(NamedTuple):
    """The mesh axes that shard the batch, the tokens and the heads of ``[B, T, N, H]`` arrays."""

    batch: Names
    seq: Names
    heads: Names


def size(mesh: AnyMesh, names: Names) -> int:
    return math.prod(mesh.shape[name] for name in names)


def find(mesh: AnyMesh | None, arrays: Sequence[object]) -> AnyMesh | None:
    """The given mesh, else the ambient one, else the inputs': with its devices, if they show."""
    if mesh is not None and not isinstance(mesh, AnyMesh):
        raise ValueError(f"mesh is {mesh!r}; give a jax.sharding.Mesh")
    shardings = [sharding for x in arrays if (sharding := _sharding(x)) is not None]
    candidates = [mesh, jax.sharding.get_abstract_mesh(), compat.ambient_concrete_mesh()]
    meshes = [m for m in candidates + [s.mesh for s in shardings] if m is not None and not m.empty]
    if not meshes:
        return None
    same = (m for m in meshes if isinstance(m, Mesh) and m.shape_tuple == meshes[0].shape_tuple)
    return next(same, meshes[0])


def topology_of(mesh: AnyMesh | None, chip: Chip, names: Names, shards: int) -> Topology:
    """Which of the sequence's devices share fast links. Unseen devices are taken for one node."""
    if names and isinstance(mesh, Mesh) and set(names) <= set(mesh.axis_names):
        return Topology.from_mesh(mesh, names)
    if shards > 1 and jax.process_count() > 1:
        raise ValueError(
            "the mesh's devices can't be seen here, and they span several processes;"
            " pass topology=charm_jax.Topology.from_mesh(mesh, axis_name)"
        )
    return Topology.from_nodes([0] * shards, chip.kind, chip.memory)


def chip_of(mesh: AnyMesh | None, arrays: Sequence[Array]) -> Chip:
    """What a call runs on: the mesh's devices, else those its inputs are put on, else JAX's."""
    if isinstance(mesh, Mesh):
        return chips.describe(mesh.devices.flat[0])
    if mesh is not None and mesh.abstract_device is not None:
        return chips.describe(mesh.abstract_device)
    # An eager `grad` has arrays under its tracers, and `jit` has none.
    for x in (a.to_concrete_value() if isinstance(a, jax.core.Tracer) else a for a in arrays):
        if isinstance(x, Array) and x.committed:
            return chips.describe(next(iter(x.devices())))
    return chips.describe(chips.default_device())


def resolve_axes(
    mesh: AnyMesh,
    arrays: Sequence[Array],
    seq: Names,
    batch: AxisName | None,
    heads: AxisName | None,
) -> Axes:
    """Adds the batch's and the heads' axes to the sequence's: those that the caller names, or else
    the Explicit ones that shard the arrays."""
    mapped, named = vmaps.sharded_axes(mesh), {"axis_name": seq}
    for argument, value in (("batch_axis_name", batch), ("head_axis_name", heads)):
        named[argument] = names = () if value is None else checked_names(argument, value)
        for name in names:
            check_free(argument, name, mesh, "call shard_attention")
    taken = [name for names in named.values() for name in names]
    if len(set(taken)) < len(taken):
        raise ValueError(f"an axis is named twice in {named}; give each axis one job")
    hidden = unnamed_auto_axes(mesh, taken)
    if hidden and batch is None and heads is None:
        raise ValueError(
            f"the mesh has the Auto axes {hidden}, and jit hides what they shard; {NAME_THE_AXES}"
        )

    def inferred(given: AxisName | None, dimension: int) -> Names:
        if given is not None:
            return tuple(name for name in axis_tuple(given) if name not in mapped)
        found = next(filter(None, (visible_axes(jax.typeof(x), dimension) for x in arrays)), ())
        free = tuple(name for name in found if name not in taken)
        taken.extend(free)
        return free

    return Axes(inferred(batch, 0), seq, inferred(heads, 2))


def unnamed_auto_axes(mesh: AnyMesh, named: Sequence[str]) -> Names:
    """The Auto axes of several devices that nothing accounts for, and so may shard anything."""
    taken = {*named, *jax.sharding.get_abstract_mesh().manual_axes, *vmaps.sharded_axes(mesh)}
    return tuple(n for n in mesh.auto_axes if mesh.shape[n] > 1 and n not in taken)


def bound_axes(seq: AxisName | None, batch: AxisName | None, heads: AxisName | None) -> Axes:
    """The named axes, each of which a surrounding ``shard_map`` or ``vmap`` must bind."""

    def bound(argument: str, value: AxisName) -> Names:
        names = checked_names(argument, value)
        for name in names:
            if not is_bound(name):
                manual = jax.sharding.get_abstract_mesh().manual_axes
                fix = (
                    f"use one of {manual}" if manual else "outside one, call dot_product_attention"
                )
                raise ValueError(f"{argument} {name!r} is not mapped by a shard_map; {fix}")
        return names

    return Axes(
        bound("batch_axis_name", batch or ()),
        bound("axis_name", sequence_axes(seq)),
        bound("head_axis_name", heads or ()),
    )


def is_bound(name: str) -> bool:
    """Whether a surrounding ``shard_map`` or ``vmap`` maps the axis."""
    try:
        lax.axis_size(name)
    except NameError:
        return False
    return True


def sequence_axes(axis_name: AxisName | None) -> Names:
    return checked_names("axis_name", DEFAULT_AXIS if axis_name is None else axis_name)


def check_unnamed_without_mesh(argument: str, value: AxisName | None) -> None:
    if value:
        raise ValueError(
            f"{argument} is {value!r} and there is no mesh; pass mesh=, or use jax.set_mesh"
        )


def varies(x: object, names: Names) -> bool:
    """Inside ``shard_map``: whether the type says that devices along the axes hold unlike
    values."""
    return isinstance(x, Array) and not compat.varying_axes(x).isdisjoint(names)


def checked_names(argument: str, value: object) -> Names:
    names = (value,) if isinstance(value, str) else value
    if not isinstance(names, tuple | list) or not all(isinstance(name, str) for name in names):
        raise ValueError(f"{argument} is {value!r}; give an axis's name, or a tuple of names")
    return tuple(names)


def reshard(x: Array, mesh: AnyMesh, spec: PartitionSpec) -> Array:
    """Gives ``x`` the Explicit part of ``spec``; XLA sees to the Auto part."""
    if not mesh.explicit_axes:
        return x
    explicit = [
        tuple(name for name in axis_tuple(names or ()) if name in mesh.explicit_axes) or None
        for names in spec
    ]
    if not any(explicit) and not any(jax.typeof(x).sharding.spec):
        return x  # It may be on no mesh, and then `vmap` fails on the gradient of its resharding.
    ambient = jax.sharding.get_abstract_mesh()
    return jax.sharding.reshard(
        x, NamedSharding(mesh if ambient.empty else ambient, PartitionSpec(*explicit))
    )


def unshard(x: Array, dimensions: Sequence[int]) -> Array:
    """Takes Explicit axes off some dimensions, as changing their sizes requires."""
    sharding = jax.typeof(x).sharding
    if not any(visible_axes(jax.typeof(x), dimension) for dimension in dimensions):
        return x
    spec = (None if i in dimensions else names for i, names in enumerate(sharding.spec))
    return jax.sharding.reshard(x, NamedSharding(sharding.mesh, PartitionSpec(*spec)))


def token_axes(
    mesh: AnyMesh | None, x: Array | np.ndarray, dimension: int, shards: int, given: AxisName | None
) -> Names:
    """The axes that shard a dimension: those given, else those that show, else a guess at the Auto
    one that ``jit`` hides. A wrong guess costs transfers, and changes no value."""
    traced = isinstance(x, jax.core.Tracer)
    visible = visible_axes(x, dimension)
    if given is not None:
        names = checked_names("axis_name", given)
        if mesh is None:
            if names and traced:
                raise ValueError(f"axis_name is {given!r} and there is no mesh; use jax.set_mesh")
            return ()
        for name in names:
            check_free("axis_name", name, mesh, "reorder outside it")
        if names and size(mesh, names) != shards:
            raise ValueError(
                f"shards is {shards}, and axis_name {given!r} has {size(mesh, names)} devices;"
                " make them equal"
            )
        if visible and visible != names:
            raise ValueError(
                f"axis_name is {given!r}, and {visible} shard the tokens; name those, or none"
            )
        return names
    if visible or mesh is None or not traced:
        return visible
    fitting = tuple(name for name in unnamed_auto_axes(mesh, []) if mesh.shape[name] == shards)
    if DEFAULT_AXIS in mesh.axis_names:
        return (DEFAULT_AXIS,) if DEFAULT_AXIS in fitting else ()
    return fitting if len(fitting) == 1 else ()


def check_free(argument: str, name: str, mesh: AnyMesh, if_manual: str) -> None:
    """Raises unless ``name`` is an axis of the mesh that no ``shard_map`` or ``vmap`` has taken."""
    if name not in mesh.axis_names:
        raise ValueError(
            f"{argument} {name!r} is not an axis of the mesh; use one of {mesh.axis_names},"
            " or () for none"
        )
    if name in jax.sharding.get_abstract_mesh().manual_axes:
        raise ValueError(f"{argument} {name!r} is already mapped by a shard_map; {if_manual}")
    if name in vmaps.sharded_axes(mesh) and argument != "batch_axis_name":
        raise ValueError(
            f"{argument} {name!r} already shards the axis that a vmap maps; give each axis one job"
        )


def _sharding(x: object) -> NamedSharding | None:
    sharding = getattr(jax.typeof(x) if isinstance(x, jax.core.Tracer) else x, "sharding", None)
    return sharding if isinstance(sharding, NamedSharding) else None


def visible_axes(x: object, dimension: int) -> Names:
    """The mesh axes that shard a dimension of an array or a type. Under ``jit``, Auto ones don't
    show."""
    sharding = _sharding(x)
    spec = () if sharding is None else tuple(sharding.spec)
    return axis_tuple(spec[dimension] or ()) if dimension < len(spec) else ()
