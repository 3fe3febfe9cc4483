"""Finds which mesh, and which of its axes, shard a sequence's tokens.

Every operator finds them here, so that a layout means the same to all of them.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import jax
from jax import Array, P

from charm_jax._base.overlap import AxisName, shard_coordinates
from charm_jax._base.promotion import standard_promotion
from charm_jax.layouts import check_layout
from charm_jax.sharding import mapping, meshes
from charm_jax.sharding.meshes import AnyMesh, Names


@dataclass(frozen=True)
class TokenSharding:
    """``names`` are the mesh axes that shard the tokens. Without a ``mesh``, the arrays are shards
    already, inside the caller's ``shard_map``, or there are no ``names`` and so one shard."""

    mesh: AnyMesh | None
    names: Names

    @property
    def shards(self) -> int:
        if self.mesh is None:
            return shard_coordinates(self.names)[0]
        return meshes.size(self.mesh, self.names)

    def is_replicated(self, x: Array, axis: int) -> bool:
        """Whether a global array is known not to be sharded along its tokens."""
        assert self.mesh is not None
        shows = set(self.names) <= set(self.mesh.explicit_axes)
        return shows and not meshes.visible_axes(x, axis)

    def spec(self, x: Array, axis: int) -> list[Names | None]:
        """How to shard an array whose ``axis`` counts tokens. Other Explicit axes keep their
        places, and other Auto ones are left to XLA."""
        kept = (meshes.visible_axes(jax.typeof(x), i) for i in range(x.ndim))
        return [(self.names if i == axis else each) or None for i, each in enumerate(kept)]

    @functools.partial(jax.jit, static_argnums=(0, 1, 2))
    @standard_promotion()
    def run(
        self, function: Callable[..., Array], specs: tuple[P, ...], arrays: Sequence[Array]
    ) -> Array:
        """Runs a hashable function on each shard. The result is sharded as the first array is."""
        mesh = self.mesh
        if mesh is None or not (self.names or mesh.explicit_axes):
            return function(*arrays)
        others = frozenset(mesh.auto_axes) - set(self.names)
        return mapping.on_shards(lambda *x: [function(*x)], mesh, arrays, specs, specs[:1], others)[
            0
        ]


def find(
    arrays: Sequence[object],
    layout: str,
    mesh: AnyMesh | None,
    axis_name: AxisName | None,
    if_mapped: str,
) -> TokenSharding:
    """For global arrays, from a call's own ``mesh`` and ``axis_name`` arguments. ``if_mapped`` is
    the advice to give if a ``shard_map`` has already mapped one of the axes."""
    names, mesh = meshes.sequence_axes(axis_name), meshes.find(mesh, arrays)
    if mesh is not None:
        for name in names:
            meshes.check_free("axis_name", name, mesh, if_mapped)
        return TokenSharding(mesh, names)
    meshes.check_unnamed_without_mesh("axis_name", axis_name)
    # A layout's order depends on the number of shards, which only a mesh tells. One shard is in
    # natural order under every layout, so one device, or `axis_name=()`, needs no mesh.
    check_layout(layout, 0, 1)
    if layout != "contiguous" and axis_name is None and jax.device_count() > 1:
        raise ValueError(
            f'layout="{layout}" depends on the number of shards, and no mesh is in sight; pass'
            " mesh=, or use jax.set_mesh in this thread, or pass axis_name=() for one shard"
        )
    return TokenSharding(None, ())


def of_array(
    x: Array, axis: int, layout: str, mesh: AnyMesh | None, axis_name: AxisName | None
) -> TokenSharding:
    """For an operator that takes either a global array or, inside ``shard_map``, a shard. It checks
    the length against the layout."""
    names = meshes.sequence_axes(axis_name)
    if names and all(map(meshes.is_bound, names)):
        meshes.find(mesh, [])  # for its check of the argument
        found = TokenSharding(None, names)
        check_layout(layout, x.shape[axis] * found.shards, found.shards)
        return found
    found = find([x], layout, mesh, axis_name, "map all of the sequence's axes, or none")
    if found.mesh is None:
        return found
    if (visible := meshes.visible_axes(x, axis)) and visible != names:
        raise ValueError(f"{visible} shard the tokens, not {names}; pass axis_name={visible}")
    check_layout(layout, x.shape[axis], found.shards)
    if layout == "contiguous" and (x.shape[axis] % found.shards or found.is_replicated(x, axis)):
        return TokenSharding(found.mesh, ())
    return found
