"""The arguments that the matmuls share, and their checks."""

from collections.abc import Sequence
from typing import TypedDict

import jax.numpy as jnp
from jax import Array, P, lax
from jax.typing import ArrayLike, DTypeLike

from cais_jax._base import axes
from cais_jax.matmuls.modes.table import Mode, implementation
from cais_jax.matmuls.options import Arrays, DTypes, MatmulOptions
from cais_jax.switch.settings import Switch, switch_or_default
from charm_jax._base.checks import whole_number
from charm_jax._base.overlap import AxisName

Weights = ArrayLike | Sequence[ArrayLike]


class Keywords(TypedDict, total=False):
    """Every matmul's optional keywords, for the overloads that say what each returns."""

    mode: Mode
    switch: Switch | None
    precision: lax.PrecisionLike
    preferred_element_type: DTypeLike | None
    partial_dtype: DTypeLike | None
    leading_spec: P | None


def options_for(
    axis_name: AxisName,
    axis: int,
    mode: Mode,
    switch: Switch | None,
    precision: lax.PrecisionLike,
    partial_dtype: DTypeLike | None,
) -> MatmulOptions:
    """Checks the arguments of a call inside ``shard_map``, and makes them hashable."""
    switch = switch_for(mode, switch)
    axis_name = axes.mesh_axis(axis_name)
    dtype = float_dtype(partial_dtype)
    return MatmulOptions(axis_name, axis, mode, switch, _hashable(precision), dtype)


def _hashable(precision: lax.PrecisionLike) -> lax.PrecisionLike:
    return tuple(precision) if isinstance(precision, list) else precision


def float_dtype(partial_dtype: DTypeLike | None) -> jnp.dtype | None:
    dtype = None if partial_dtype is None else jnp.dtype(partial_dtype)
    if dtype is not None and not jnp.issubdtype(dtype, jnp.floating):
        raise ValueError(f"partial_dtype={dtype} is not a float; use jnp.bfloat16 or None")
    return dtype


def keywords(
    mode: Mode,
    switch: Switch | None,
    precision: lax.PrecisionLike,
    preferred_element_type: DTypeLike | None,
    partial_dtype: DTypeLike | None,
) -> Keywords:
    """A call's keywords, checked and hashable, to repeat the call inside ``shard_map``."""
    return {
        "mode": mode,
        "switch": switch_for(mode, switch),
        "precision": _hashable(precision),
        "preferred_element_type": preferred_element_type,
        "partial_dtype": partial_dtype,
    }


def switch_for(mode: Mode, switch: Switch | None) -> Switch | None:
    """Checks ``mode``, and returns the switch that it runs on, or None if it uses none."""
    uses_switch = implementation(mode).uses_switch
    settings = switch_or_default(switch)
    if uses_switch:
        return settings
    if switch is not None:
        raise ValueError(f"mode={mode!r} uses no switch; pass mode='switch' or switch=None")
    return None


def tile_count(tiles: int | None, mode: Mode, rows: int) -> int:
    """The number of bands for a device's ``rows``: ``tiles``, checked, or the mode's default."""
    if tiles is None:
        return max(1, min(implementation(mode).default_tiles, rows))
    # With no rows any count is as good as another, so that an empty batch needs no other call.
    tiles = whole_number("tiles", tiles, 1, rows or None)
    if tiles != 1 and not implementation(mode).takes_tiles:
        raise ValueError(f"mode={mode!r} runs whole matmuls, not tiles={tiles}; pass tiles=None")
    return tiles if rows else 1


def leading_axis(name: str, axis: int, x: Array) -> int:
    """Checks that ``axis`` is not the contracted last axis of ``x``, and makes it non-negative."""
    if x.ndim < 2:
        raise ValueError(f"x has shape {x.shape}, so no axis for {name}; make it [rows, K]")
    axis = whole_number(name, axis, -x.ndim)
    if axis == -1 or axis >= x.ndim - 1:
        raise ValueError(
            f"{name}={axis} is not a leading axis of x, of shape {x.shape}; "
            f"use 0 to {x.ndim - 2}, since the last axis is contracted"
        )
    return axis % x.ndim


def weight_tuple(name: str, w: Weights, width: int) -> Arrays:
    """One weight or several as a tuple, each checked to be ``[width, F]``."""
    weights = tuple(map(jnp.asarray, w if isinstance(w, tuple | list) else (w,)))
    if not weights:
        raise ValueError(f"{name} is empty; pass at least one weight")
    for weight in weights:
        if weight.ndim != 2 or weight.shape[0] != width:
            raise ValueError(
                f"{name} has shape {weight.shape} but its input has {width} features; "
                f"make it [{width}, F], or check the in_specs of any shard_map"
            )
    return weights


def is_many(w: object) -> bool:
    return isinstance(w, tuple | list)


def result_dtype(x: Array, w: Array, preferred: DTypeLike | None) -> jnp.dtype:
    return jnp.result_type(x, w) if preferred is None else jnp.result_type(preferred)


def differentiable(operands: Arrays, dtypes: DTypes) -> Arrays:
    """Casts integer operands of a floating-point matmul, since they can't take a cotangent."""
    floats = [d for d in (*dtypes, *(a.dtype for a in operands)) if jnp.issubdtype(d, jnp.inexact)]
    return tuple(
        a.astype(floats[0]) if floats and not jnp.issubdtype(a.dtype, jnp.inexact) else a
        for a in operands
    )
