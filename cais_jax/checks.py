"""Validation and typing that the entry points share."""

import operator
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from cais_jax.switch import Switch
from charm_jax._base import compat
from charm_jax._base.overlap import AxisName, is_mesh_axis

MODES = ("barrier", "overlap", "switch")

Tree = TypeVar("Tree")


def mesh_axis(axis_name: AxisName) -> AxisName:
    """``axis_name``, made hashable. An axis of ``vmap`` won't do: a backward pass can't see it."""
    if not is_mesh_axis(axis_name):
        bound = jax.sharding.get_abstract_mesh().manual_axes
        where = f"use one of {bound}" if bound else "call this inside jax.shard_map"
        raise ValueError(f"axis_name={axis_name!r} is not an axis of a shard_map; {where}")
    return axis_name if isinstance(axis_name, str) else tuple(axis_name)


def switch_for(mode: str, switch: Switch | None) -> Switch | None:
    if mode not in MODES:
        raise ValueError(f"unknown mode {mode!r}; use 'barrier', 'overlap' or 'switch'")
    if not isinstance(switch, Switch | None):
        raise TypeError(f"switch={switch!r} is not a Switch; pass cais_jax.Switch(...) or None")
    if mode == "switch":
        return switch or Switch()
    if switch is not None:
        raise ValueError(f"mode={mode!r} uses no switch; pass mode='switch' or switch=None")
    return None


def leading_axis(name: str, axis: int, x: Array) -> int:
    """``axis`` counted from the front. The last axis is the one that the matmul contracts."""
    axis = operator.index(axis)
    if x.ndim < 2:
        raise ValueError(f"x has shape {x.shape}, so no axis for {name}; make it [rows, K]")
    if not -x.ndim <= axis < x.ndim or axis % x.ndim == x.ndim - 1:
        raise ValueError(
            f"{name}={axis} is not a leading axis of x, of shape {x.shape}; "
            f"use 0 to {x.ndim - 2}, since the last axis is contracted"
        )
    return axis % x.ndim


def check_divides(x: Array, axis: int, axis_name: AxisName) -> None:
    length, devices = x.shape[axis], lax.axis_size(axis_name)
    if length % devices:
        raise ValueError(
            f"axis {axis} of x has length {length}, which does not divide among the {devices} "
            f"devices of {axis_name!r}; pad it to {length + -length % devices} or scatter another"
        )


def weight_tuple(name: str, w: Any, width: int) -> tuple[Array, ...]:
    """One weight or several as a tuple, each checked to be ``[width, F]``."""
    weights = tuple(map(jnp.asarray, w if is_many(w) else (w,)))
    if not weights:
        raise ValueError(f"{name} is empty; pass at least one weight")
    for weight in weights:
        if weight.ndim != 2 or weight.shape[0] != width:
            raise ValueError(
                f"{name} has shape {weight.shape} on each device but its input has {width} "
                f"features; make it [{width}, F], or check the in_specs of shard_map"
            )
    return weights


def is_many(w: Any) -> bool:
    return isinstance(w, tuple | list)


def accumulator(dtype: DTypeLike) -> jnp.dtype:
    """The dtype in which values of ``dtype`` are summed: at least 32 bits."""
    dtype = jnp.dtype(dtype)
    if dtype.itemsize >= 4:
        return dtype
    return jnp.dtype(jnp.float32 if jnp.issubdtype(dtype, jnp.floating) else jnp.int32)


def widen(x: Array) -> Array:
    return x.astype(accumulator(x.dtype))


def checked_axes(axis_name: AxisName) -> frozenset[str]:
    """The axes of ``axis_name`` if ``check_vma`` is on, and none if it is off."""
    return compat.varying_axes(lax.axis_index(axis_name))


def vary_together(tree: Tree, axis_name: AxisName) -> Tree:
    """Types all leaves alike, so that JAX sums the gradients of those that were replicated."""
    for leaf in jax.tree.leaves(tree):
        if unmapped := jax.tree.leaves(tuple(jax.typeof(leaf).sharding.spec)):
            raise ValueError(
                f"an operand is sharded over the Explicit axis {unmapped[0]!r}, which shard_map "
                "does not map; add it to axis_names and to the specs, or make it an Auto axis"
            )
    return compat.vary(tree, compat.varying_axes(tree) | checked_axes(axis_name))


def result_dtype(x: DTypeLike | Array, w: Array, preferred: DTypeLike | None) -> jnp.dtype:
    return jnp.result_type(x, w) if preferred is None else jnp.result_type(preferred)


def differentiable(operands: tuple[Array, ...], dtypes: tuple[jnp.dtype, ...]) -> tuple[Array, ...]:
    """Casts integer operands of a floating-point matmul, since they can't take a cotangent."""
    floats = [d for d in (*dtypes, *(a.dtype for a in operands)) if jnp.issubdtype(d, jnp.inexact)]
    return tuple(
        a.astype(floats[0]) if floats and not jnp.issubdtype(a.dtype, jnp.inexact) else a
        for a in operands
    )
