"""Makes XLA overlap communication with compute.

Left alone, XLA:GPU hoists an unrolled loop's permutes to the front and runs most of them
synchronously. Two things make a step's permutes run during its compute. They start as one launch
(`permute_together`). And their results pass through one optimisation barrier (`fence`) with those
of the compute and every other live buffer, so that nothing moves into another step.
"""

import functools
import math
from collections.abc import Sequence
from typing import TypeVar

import jax
import numpy as np
from jax import lax

from charm_jax._base import compat
from charm_jax._base.compat import spmd_vmap

AxisName = str | tuple[str, ...]
Pairs = Sequence[tuple[int, int]]
Tree = TypeVar("Tree")


def axis_tuple(axis_name: AxisName) -> tuple[str, ...]:
    return (axis_name,) if isinstance(axis_name, str) else tuple(axis_name)


def shard_coordinates(names: tuple[str, ...]) -> tuple[int, jax.Array | int]:
    """Inside ``shard_map``: how many shards the axes make, and which of them this device has."""
    return (lax.axis_size(names), lax.axis_index(names)) if names else (1, 0)


def is_mesh_axis(axis_name: AxisName) -> bool:
    """Whether ``shard_map`` binds the axis, rather than ``jax.vmap(axis_name=...)``."""
    return set(axis_tuple(axis_name)) <= set(jax.sharding.get_abstract_mesh().manual_axes)


def permute_together(
    trees: Sequence[Tree], pairs: Sequence[Pairs], axis_name: AxisName
) -> list[Tree]:
    """``ppermute``s each pytree by its own (source, target) pairs, all in flight at once."""
    # A launch can't be batched over its own axis, and a vmapped axis has nothing to overlap.
    if not trees or not is_mesh_axis(axis_name):
        return [lax.ppermute(x, axis_name, p) for x, p in zip(trees, pairs, strict=True)]
    names, number = _in_mesh_order(axis_tuple(axis_name))
    routes = [tuple((number[source], number[target]) for source, target in each) for each in pairs]

    def send(*values: Tree) -> list[Tree]:
        return [
            jax.tree.map(functools.partial(_permute, names, route), tree)
            for tree, route in zip(values, routes, strict=True)
        ]

    return compat.one_launch(send)(*trees)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _permute(names: tuple[str, ...], route: Pairs, x: jax.Array) -> jax.Array:
    """A jitted ``ppermute``, so that a program spells out each route once and not at every use."""
    return lax.ppermute(x, names, route)


def _in_mesh_order(names: tuple[str, ...]) -> tuple[tuple[str, ...], list[int]]:
    """The axes in the mesh's order, and a table from a device's ``axis_index`` to its number in
    ``ppermute``.

    They differ because ``ppermute`` numbers devices in the mesh's order of axes, and ``axis_index``
    in the order given.
    """
    mesh = jax.sharding.get_abstract_mesh()
    ordered = tuple(name for name in mesh.axis_names if name in names)
    shape = [mesh.shape[name] for name in ordered]
    numbers = np.arange(math.prod(shape)).reshape(shape)
    return ordered, numbers.transpose([ordered.index(name) for name in names]).ravel().tolist()


def fence(tree: Tree) -> Tree:
    """An optimisation barrier: nothing that reads a leaf starts before all the leaves exist."""
    return spmd_vmap.optimization_barrier(tree)
