"""The int32 operations of a mask that would mean something else in Mosaic GPU than in JAX.

JAX defines every result: a quotient by zero is -1, its remainder is the dividend, a shift by 32 or
more, or by a negative amount, shifts every bit out, and a cast from float saturates. Mosaic GPU
hands these to LLVM, where they are undefined. An operand is a block of registers, or a NumPy scalar
where
the mask has a constant.
"""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from charm_jax.masks.operations import HIGHEST, LOWEST

ZERO, ONE, LAST_BIT = np.int32(0), np.int32(1), np.int32(31)


def select(test: Any, if_false: Any, if_true: Any) -> Array:
    """Where its true branch is a constant, Mosaic GPU's own select types the result as unsigned,
    like the test, so that -1 would compare as large. Arithmetic keeps the sign."""
    if np.ndim(if_true) == 0:
        return if_false + test.astype(np.int32) * lax.sub(if_true, if_false)
    return jnp.where(test, if_true, if_false)


def quotient(a: Any, b: Any) -> Array:
    found = lax.div(a, _safe_divisor(b))
    return select(b == ZERO, select(b == -ONE, found, lax.neg(found)), -ONE)


def remainder(a: Any, b: Any) -> Array:
    return select(b == ZERO, lax.rem(a, _safe_divisor(b)), a)


def _safe_divisor(b: Any) -> Any:
    """One in place of zero, and of -1, by which the lowest integer overflows."""
    return select((b == ZERO) | (b == -ONE), b, ONE)


def shift_left(a: Any, bits: Any) -> Array:
    shifted = lax.shift_left(a, bits & LAST_BIT)
    return shifted & select(_within_word(bits), ZERO, -ONE)


def shift_right(a: Any, bits: Any) -> Array:
    return lax.shift_right_arithmetic(a, select(_within_word(bits), LAST_BIT, bits))


def _within_word(bits: Any) -> Any:
    return (bits & LAST_BIT) == bits


def absolute(x: Array) -> Array:
    """That of the lowest integer wraps to itself, where LLVM would take it to be positive."""
    return lax.max(x, lax.neg(x))


def from_float(x: Array) -> Array:
    """NaN gives zero."""
    limit = np.float32(2**31)
    within = jnp.where(abs(x) < limit, x, np.float32(0)).astype(np.int32)
    return select(x >= limit, select(x <= -limit, within, LOWEST), HIGHEST)


INT32_OPERATIONS: dict[str, Callable[..., Array]] = {
    "select_n": select,
    "abs": absolute,
    "div": quotient,
    "rem": remainder,
    "shift_left": shift_left,
    "shift_right_arithmetic": shift_right,
}
