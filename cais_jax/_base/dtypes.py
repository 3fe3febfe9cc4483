"""The dtypes in which sums are kept."""

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike


def accumulator(dtype: DTypeLike) -> jnp.dtype:
    """The dtype in which values of ``dtype`` are summed: at least 32 bits."""
    dtype = jnp.dtype(dtype)
    if dtype.itemsize >= 4:
        return dtype
    return jnp.dtype(jnp.float32 if jnp.issubdtype(dtype, jnp.floating) else jnp.int32)


def widen(x: Array) -> Array:
    return x.astype(accumulator(x.dtype))
