"""The elementwise operations that formulas are made of, under the names of JAX's primitives.

These can be done in NumPy at trace time, and inside a GPU kernel. Any other operation of a user's
function is left to XLA.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

LOWEST, HIGHEST = np.int32(-(2**31)), np.int32(2**31 - 1)


class Operation(NamedTuple):
    """One operation, for each of the two array libraries."""

    known: Callable[..., Any]  # On NumPy integers and bools, with XLA's results.
    traced: Callable[..., Any]


def _moved(xp: Any) -> Callable[[Any, Any], Any]:
    def moved(position: Any, by: Any) -> Any:
        """``position + by``, which stops at the ends of int32 rather than wrap."""
        zero = np.int32(0)
        room = LOWEST - xp.minimum(by, zero), HIGHEST - xp.maximum(by, zero)
        return xp.minimum(xp.maximum(position, room[0]), room[1]) + by

    return moved


def _remainder(a: Any, b: Any) -> Any:
    return np.where(b == 0, a, np.fmod(a, b))


def _quotient(a: Any, b: Any) -> Any:
    return np.where(b == 0, ~np.zeros_like(a), (a - np.fmod(a, b)) // b)


def _select(xp: Any) -> Callable[[Any, Any, Any], Any]:
    return lambda test, if_false, if_true: xp.where(test, if_true, if_false)


OPERATIONS = {
    "lt": Operation(np.less, lax.lt),
    "le": Operation(np.less_equal, lax.le),
    "gt": Operation(np.greater, lax.gt),
    "ge": Operation(np.greater_equal, lax.ge),
    "eq": Operation(np.equal, lax.eq),
    "ne": Operation(np.not_equal, lax.ne),
    "and": Operation(np.bitwise_and, lax.bitwise_and),
    "or": Operation(np.bitwise_or, lax.bitwise_or),
    "xor": Operation(np.bitwise_xor, lax.bitwise_xor),
    "not": Operation(np.invert, lax.bitwise_not),
    "add": Operation(np.add, lax.add),
    "sub": Operation(np.subtract, lax.sub),
    "mul": Operation(np.multiply, lax.mul),
    "div": Operation(_quotient, lax.div),
    "rem": Operation(_remainder, lax.rem),
    "neg": Operation(np.negative, lax.neg),
    "abs": Operation(np.abs, lax.abs),
    "sign": Operation(np.sign, lax.sign),
    "square": Operation(np.square, lambda x: lax.mul(x, x)),
    "min": Operation(np.minimum, lax.min),
    "max": Operation(np.maximum, lax.max),
    "shift_left": Operation(np.left_shift, lax.shift_left),
    "shift_right_arithmetic": Operation(np.right_shift, lax.shift_right_arithmetic),
    "select_n": Operation(_select(np), _select(jnp)),
    # Every result is cast to its term's dtype.
    "convert_element_type": Operation(lambda x: x, lambda x: x),
    "moved": Operation(_moved(np), _moved(jnp)),
}
COMPARISONS = frozenset({"lt", "le", "gt", "ge", "eq", "ne"})
