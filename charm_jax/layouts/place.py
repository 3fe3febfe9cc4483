"""Where an array's tokens are, and how to run a function on each shard of them."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import jax
from jax import Array, P, lax

from charm_jax._base.compat.vmaps import ShardMap
from charm_jax._base.overlap import AxisName
from charm_jax._base.promotion import standard_promotion
from charm_jax.cluster import meshes
from charm_jax.cluster.meshes import AnyMesh, Names
from charm_jax.layouts.order import check_layout


def coordinates(names: Names) -> tuple[int, Array | int]:
    """Inside ``shard_map``: how many shards there are, and which this is."""
    return (lax.axis_size(names), lax.axis_index(names)) if names else (1, 0)


def check_layout_without_mesh(layout: str, axis_name: AxisName | None) -> None:
    """A layout's order depends on the number of shards, which only a mesh tells.

    One shard is in natural order under every layout. So a call needs no mesh if there is only one
    device, or if ``axis_name=()`` says that nothing shards the sequence.
    """
    check_layout(layout, 0, 1)
    if layout != "contiguous" and axis_name is None and jax.device_count() > 1:
        raise ValueError(
            f'layout="{layout}" depends on the number of shards, and no mesh is in sight; pass'
            " mesh=, or use jax.set_mesh in this thread, or pass axis_name=() for one shard"
        )


@dataclass(frozen=True)
class Place:
    """``names`` shard the tokens. Without a ``mesh``, the arrays are shards already."""

    mesh: AnyMesh | None
    names: Names

    @classmethod
    def of(
        cls, x: Array, axis: int, layout: str, mesh: AnyMesh | None, axis_name: AxisName | None
    ) -> "Place":
        """As attention finds the sequence's axes, so that a layout means the same to both."""
        given = meshes.DEFAULT_AXIS if axis_name is None else axis_name
        names, mesh = meshes.checked_names("axis_name", given), meshes.find(mesh, [x])
        if names and all(map(_is_bound, names)):
            shards = lax.axis_size(names)
            check_layout(layout, x.shape[axis] * shards, shards)
            return cls(None, names)
        if mesh is None:
            if axis_name:
                raise ValueError(
                    f"axis_name is {axis_name!r} and there is no mesh;"
                    " pass mesh=, or use jax.set_mesh"
                )
            check_layout_without_mesh(layout, axis_name)
            return cls(None, ())
        for name in names:
            meshes.check_free("axis_name", name, mesh, "map all of the sequence's axes, or none")
        if (visible := meshes.visible_axes(x, axis)) and visible != names:
            raise ValueError(f"{visible} shard the tokens, not {names}; pass axis_name={visible}")
        place = cls(mesh, names)
        check_layout(layout, x.shape[axis], place.shards)
        if layout == "contiguous" and (x.shape[axis] % place.shards or place.lacks(x, axis)):
            return cls(mesh, ())
        return place

    @property
    def shards(self) -> int:
        return (
            coordinates(self.names)[0] if self.mesh is None else meshes.size(self.mesh, self.names)
        )

    def lacks(self, x: Array, axis: int) -> bool:
        """Whether a global array is known not to be sharded along its tokens."""
        assert self.mesh is not None
        shows = set(self.names) <= set(self.mesh.explicit_axes)
        return shows and not meshes.visible_axes(x, axis)

    def spec(self, x: Array, axis: int) -> list[Names | None]:
        """Other Explicit axes keep their places. Other Auto ones are left to XLA."""
        kept = (meshes.visible_axes(jax.typeof(x), i) for i in range(x.ndim))
        return [(self.names if i == axis else each) or None for i, each in enumerate(kept)]

    @functools.partial(jax.jit, static_argnums=(0, 1, 2))
    @standard_promotion()
    def run(
        self, function: Callable[..., Array], specs: tuple[P, ...], arrays: Sequence[Array]
    ) -> Array:
        """The result is sharded as the first array is. ``function`` is hashable."""
        mesh = self.mesh
        if mesh is None or not (self.names or mesh.explicit_axes):
            return function(*arrays)
        left = frozenset(mesh.auto_axes) - set(self.names)
        mapped = ShardMap(lambda *shards: [function(*shards)], mesh, specs, specs[:1], left)
        return mapped(*map(meshes.reshard, arrays, [mesh] * len(specs), specs))[0]


def _is_bound(name: str) -> bool:
    try:
        lax.axis_size(name)
    except NameError:
        return False
    return True
