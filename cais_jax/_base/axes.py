"""Checks of mesh axes, and helpers for ``shard_map``'s ``check_vma`` types."""

from typing import TypeVar

import jax
from jax import Array, lax

from charm_jax._base import compat
from charm_jax._base.overlap import AxisName, is_mesh_axis

Tree = TypeVar("Tree")


def mesh_axis(axis_name: AxisName) -> AxisName:
    """Checks that a ``shard_map`` binds ``axis_name``, and returns it in a hashable form.

    An axis of ``vmap`` is refused, since a custom backward pass can't see it.
    """
    if not is_mesh_axis(axis_name):
        bound = jax.sharding.get_abstract_mesh().manual_axes
        where = f"use one of {bound}" if bound else "call this inside jax.shard_map"
        raise ValueError(f"axis_name={axis_name!r} is not an axis of a shard_map; {where}")
    return axis_name if isinstance(axis_name, str) else tuple(axis_name)


def check_divides(x: Array, axis: int, axis_name: AxisName) -> None:
    length, devices = x.shape[axis], lax.axis_size(axis_name)
    if length % devices:
        raise ValueError(
            f"axis {axis} of x has length {length}, which does not divide among the {devices} "
            f"devices of {axis_name!r}; pad it to {length + -length % devices} or scatter another"
        )


def unfold(x: Array, axis: int, shards: int) -> Array:
    """Splits ``axis`` into ``[shards, rows]``."""
    return x.reshape(*x.shape[:axis], shards, x.shape[axis] // shards, *x.shape[axis + 1 :])


def checked_axes(axis_name: AxisName) -> frozenset[str]:
    """The axes of ``axis_name`` if ``check_vma`` is on, and none if it is off."""
    return compat.varying_axes(lax.axis_index(axis_name))


def vary_together(tree: Tree, axis_name: AxisName) -> Tree:
    """Casts every array of ``tree`` to vary over ``axis_name``, and over all axes that any does.

    The cast's transpose is a ``psum``, so JAX sums the gradient of an operand that was replicated.
    """
    for leaf in jax.tree.leaves(tree):
        if unmapped := jax.tree.leaves(tuple(jax.typeof(leaf).sharding.spec)):
            raise ValueError(
                f"an operand is sharded over the Explicit axis {unmapped[0]!r}, which shard_map "
                "does not map; add it to axis_names and to the specs, or make it an Auto axis"
            )
    return compat.vary(tree, compat.varying_axes(tree) | checked_axes(axis_name))
