"""Validation that the matmuls share."""

import operator
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from cais_jax.modes import MODES
from cais_jax.switch.settings import Switch, or_default


def switch_for(mode: str, switch: Switch | None) -> Switch | None:
    if mode not in MODES:
        raise ValueError(f"unknown mode {mode!r}; use 'barrier', 'overlap' or 'switch'")
    settings = or_default(switch)
    if mode == "switch":
        return settings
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


def result_dtype(x: DTypeLike | Array, w: Array, preferred: DTypeLike | None) -> jnp.dtype:
    return jnp.result_type(x, w) if preferred is None else jnp.result_type(preferred)


def differentiable(operands: tuple[Array, ...], dtypes: tuple[jnp.dtype, ...]) -> tuple[Array, ...]:
    """Casts integer operands of a floating-point matmul, since they can't take a cotangent."""
    floats = [d for d in (*dtypes, *(a.dtype for a in operands)) if jnp.issubdtype(d, jnp.inexact)]
    return tuple(
        a.astype(floats[0]) if floats and not jnp.issubdtype(a.dtype, jnp.inexact) else a
        for a in operands
    )
