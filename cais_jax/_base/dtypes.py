"""The dtypes in which sums are kept."""

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from charm_jax._base.promotion import standard_promotion


def accumulator(dtype: DTypeLike) -> jnp.dtype:
    """The dtype in which values of ``dtype`` are summed: at least 32 bits."""
    dtype = jnp.dtype(dtype)
    if dtype.itemsize >= 4:
        return dtype
    return jnp.dtype(jnp.float32 if jnp.issubdtype(dtype, jnp.floating) else jnp.int32)


def widen(x: Array) -> Array:
    return x.astype(accumulator(x.dtype))


def common(*values: Array | DTypeLike) -> jnp.dtype:
    """``jnp.result_type``, ignoring strict promotion: for dtypes that the library itself mixes."""
    with standard_promotion():
        return jnp.result_type(*values)


def plus(x: Array, y: Array) -> Array:
    dtype = common(x, y)
    return x.astype(dtype) + y.astype(dtype)
