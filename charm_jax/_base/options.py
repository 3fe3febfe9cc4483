"""Checks of the options that an attention call and its estimate share."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from charm_jax._base.checks import flag, whole_number

DTYPES = ("float32", "bfloat16", "float16")
# Positions are int32. A window is cut to FARTHEST, and an offset that is as large moves with it.
FARTHEST = 2**30
MOST_SKIPPED = 2**28  # The most positions that a window's negative side may leave out.


def window(is_causal: object, size: object) -> tuple[int | None, int | None]:
    """``is_causal`` and ``local_window_size`` as (left, right): how far a query sees each way, cut
    to `FARTHEST`. ``None`` is no limit."""
    left, right = (None if n is None else min(n, FARTHEST) for n in uncut_window(is_causal, size))
    return left, right


def uncut_window(is_causal: object, size: object) -> tuple[int | None, int | None]:
    """`window` before it is cut. A negative side leaves the query's own position out, as in
    ``jax.nn``."""
    causal = flag("is_causal", is_causal)
    if size is None:
        return None, 0 if causal else None
    sides = tuple(size) if isinstance(size, tuple | list) else (size, size)
    if len(sides) != 2:
        raise ValueError(f"local_window_size is {size!r}; give one size, or (left, right)")
    left, right = (whole_number("local_window_size", n, least=-MOST_SKIPPED) for n in sides)
    return left, min(right, 0) if causal else right


def check_head_groups(heads: int, kv_heads: int) -> None:
    if heads % kv_heads:
        raise ValueError(
            f"the query's {heads} heads don't group over the key's {kv_heads} heads;"
            f" use a number of key heads that divides {heads}"
        )


def checked_dtype(name: str, dtype: DTypeLike) -> np.dtype:
    try:
        found = jnp.dtype(dtype)
    except TypeError:
        found = None
    allowed = DTYPES + ("float64",) * (jax.dtypes.canonicalize_dtype(np.float64) == np.float64)
    if found is None or found.name not in allowed:
        raise ValueError(f"{name} is {found or dtype}; use one of {', '.join(allowed)}")
    return found
