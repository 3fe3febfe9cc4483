"""LayerNorm and RMSNorm, for the fused matmuls."""

from typing import Literal, get_args

import jax.numpy as jnp
from jax import Array, lax

from cais_jax._base.dtypes import widen

Norm = Literal["layer", "rms"]
NORMS: tuple[Norm, ...] = get_args(Norm)


def normalise(
    x: Array, scale: Array | None, offset: Array | None = None, *, norm: Norm, epsilon: float
) -> Array:
    """``[..., D]`` normalised over ``D``, times ``scale [D]``, plus ``offset [D]``.

    It is computed in at least float32 and returned so, for the caller to round once.
    """
    h = widen(x)
    if norm == "layer":
        h -= h.mean(-1, keepdims=True)
    h *= lax.rsqrt(jnp.square(h).mean(-1, keepdims=True) + epsilon)
    if scale is not None:
        h *= for_rows(scale, h)
    return h if offset is None else h + for_rows(offset, h)


def for_rows(vector: Array, rows: Array) -> Array:
    """``vector [D]`` in the dtype and rank of ``rows [..., D]``.

    The two then combine under JAX's strict dtype and rank promotion.
    """
    return lax.expand_dims(vector.astype(rows.dtype), range(rows.ndim - 1))
