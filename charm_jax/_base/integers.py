"""Brings lengths, offsets and ids of any width to int32, without changing which keys are seen."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from charm_jax._base.checks import known_values
from charm_jax._base.options import FARTHEST

Integers = Array | np.ndarray

HIGHEST = 2**31 - 1
FAR = HIGHEST - 1  # The largest length or distance: negating it, or adding 1, can't overflow.
MOST_PADDING = 2**16  # What shards and kernels' blocks may add to a length.


def checked(name: str, given: ArrayLike) -> Integers:
    """An argument as an integer array of at least 32 bits. Values on the host stay in NumPy, where
    they keep their 64 bits."""
    try:
        on_device = any(isinstance(leaf, Array) for leaf in jax.tree.leaves(given))
        x = jnp.asarray(given) if on_device else np.asarray(given)
    except (TypeError, ValueError, OverflowError):
        raise ValueError(f"{name} is a {type(given).__name__}; give an array") from None
    if x.size and not jnp.issubdtype(x.dtype, jnp.integer):
        raise ValueError(f"{name} is {x.dtype}; give integers of at most 64 bits")
    return x if x.size and x.dtype.itemsize >= 4 else x.astype(np.int32)


def clipped(x: Integers, least: int = -FAR) -> Array:
    """``x`` as int32, clipped to lie from ``least`` to `FAR`."""
    least = max(least, int(np.iinfo(x.dtype).min))
    return jnp.asarray(x.clip(x.dtype.type(least), x.dtype.type(FAR)).astype(np.int32))


def id_words(name: str, *sides: Integers) -> list[list[Array]]:
    """Splits each side's ids into int32 words, so that two ids are equal exactly if all their words
    are.

    The first word is an id's lower 32 bits. The upper 32 are a second word, unless the first is
    enough to tell ids apart: as it is for 32-bit dtypes, and for small values on the host. An id of
    0 is all zeros.
    """
    ends = [0]
    for x in sides:
        limits = np.iinfo(x.dtype)
        ends += map(int, _ends(x) if isinstance(x, np.ndarray) else (limits.min, limits.max))
    spread = max(ends) - min(ends)
    if spread >= 2**64:
        dtypes = " and ".join(x.dtype.name for x in sides)
        raise ValueError(f"{name} are {dtypes}, which no 64-bit integer holds; give them one dtype")
    # Two shifts, since one by 32 is undefined on 32 bits.
    halves = ([x] if spread < 2**32 else [x, x >> 31 >> 1] for x in sides)
    return [[jnp.asarray(half.astype(np.int32)) for half in side] for side in halves]


def on_device(name: str, given: ArrayLike) -> Array:
    """``given``, of any dtype, as a JAX array. Integers that JAX would silently cut to 32 bits are
    refused."""
    if isinstance(given, np.ndarray | np.generic) and given.dtype.kind in "iu":
        limits = np.iinfo(jax.dtypes.canonicalize_dtype(given.dtype))
        ends = [int(end) for end in _ends(np.asarray(given))]
        if any(not limits.min <= end <= limits.max for end in ends):
            raise ValueError(
                f"{name} holds {ends[0]} to {ends[1]}; give values that fit 32 bits, or turn on"
                " jax_enable_x64"
            )
    return jnp.asarray(given)


def _ends(x: np.ndarray) -> tuple[int, ...]:
    return (x.min(), x.max()) if x.size else ()


class Reach(NamedTuple):
    """What decides which keys a ``query_offset`` reaches: the sides of the call's window as they
    were given, and the count of its queries and keys together."""

    left: int | None
    right: int | None
    tokens: int

    @property
    def margin(self) -> int:
        """Offsets that are further than this from both of the window's edges see the same keys."""
        return self.tokens + MOST_PADDING + max(0, -(self.left or 0), -(self.right or 0))


def offset(x: Integers, reach: Reach) -> Integers:
    """Brings a ``query_offset`` of any size into int32.

    The call cuts each side of its window to `FARTHEST`. A huge offset is moved by as much, so that
    the queries see the same keys, and is then clipped so that no position overflows. An offset
    within ``FARTHEST - reach.margin`` of zero stays as it is.
    """
    xp = np if isinstance(x, np.ndarray) else jnp
    limits, number = np.iinfo(x.dtype), x.dtype.type
    near, far = FARTHEST - reach.margin, HIGHEST - reach.margin

    def cut(side: int | None) -> int:
        return min(max((side or 0) - FARTHEST, 0), limits.max - near)

    ahead = xp.maximum(x, number(near + cut(reach.left))) - number(cut(reach.left))
    moved = xp.where(x > number(near), xp.minimum(ahead, number(far)), x)
    if limits.min < 0:
        behind = xp.minimum(x, number(-near - cut(reach.right))) + number(cut(reach.right))
        moved = xp.where(x < number(-near), xp.maximum(behind, number(-far)), moved)
    return moved.astype(np.int32)


def check_offset(x: Integers, reach: Reach, reader: str) -> None:
    """Refuses an offset that `offset` would move. This is for features that use the positions
    themselves, which would then be wrong; ``reader`` names the feature in the error."""
    if (values := known_values(x)) is not None and (offset(values, reach) != values).any():
        raise ValueError(
            f"query_offset is {values}, too far for {reader}, which are int32;"
            " count positions from nearer the keys"
        )
