"""Checks of the options that an attention call and its estimate share."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from charm_jax._base.checks import flag, whole_number

DTYPES = ("float32", "bfloat16", "float16")
FARTHEST = 2**30  # No window need reach further, and positions are int32.


def window(is_causal: Any, size: Any) -> tuple[int | None, int | None]:
    """How far a query sees to its left and right."""
    causal = flag("is_causal", is_causal)
    if size is None:
        return None, 0 if causal else None
    sides = tuple(size) if isinstance(size, tuple | list) else (size, size)
    if len(sides) != 2:
        raise ValueError(f"local_window_size is {size!r}; give one size, or (left, right)")
    left, right = (min(whole_number("local_window_size", n, least=0), FARTHEST) for n in sides)
    return left, 0 if causal else right


def check_head_groups(heads: int, kv_heads: int) -> None:
    if heads % kv_heads:
        raise ValueError(
            f"the query's {heads} heads don't group over the key's {kv_heads} heads;"
            f" use a number of key heads that divides {heads}"
        )


def checked_dtype(name: str, dtype: Any) -> np.dtype:
    try:
        found = jnp.dtype(dtype)
    except TypeError:
        found = None
    allowed = DTYPES + ("float64",) * (jax.dtypes.canonicalize_dtype(np.float64) == np.float64)
    if found is None or found.name not in allowed:
        raise ValueError(f"{name} is {found or dtype}; use one of {', '.join(allowed)}")
    return found
