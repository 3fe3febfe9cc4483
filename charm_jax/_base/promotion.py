"""Dtypes of sums, and JAX's rules for mixing dtypes and ranks."""

import contextlib
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike


def wide(dtype: DTypeLike) -> np.dtype:
    """What values of a floating dtype are summed in: float32, or float64 for float64."""
    return np.dtype(jnp.float64 if dtype == jnp.float64 else jnp.float32)


@contextlib.contextmanager
def standard_promotion() -> Iterator[None]:
    """Turns off JAX's strict promotion of dtypes and ranks. Users turn that on to check their own
    code, and ours mixes dtypes on purpose."""
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield
