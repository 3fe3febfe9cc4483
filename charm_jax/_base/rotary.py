"""Rotary position embeddings (RoPE) that pair each channel with the one half a head away."""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array


def frequencies(head_size: int, base: float) -> np.ndarray:
    """Radians a position for each pair of channels, in float64."""
    if head_size % 2:
        raise ValueError(f"rotary positions pair channels; head size {head_size} must be even")
    return base ** -(np.arange(0, head_size, 2) / head_size)


def rotation(positions: Array, frequencies: np.ndarray) -> Callable[[Array], Array]:
    """A function that applies RoPE to any ``[B, T, N, H]`` at ``positions``, ``[B or 1, T]``. The
    sines and cosines are computed once, for queries and keys to share."""
    rates = frequencies.astype(np.float32).reshape(1, 1, 1, -1)
    angles = jnp.asarray(positions).astype(jnp.float32)[:, :, None, None] * rates
    turn = jnp.cos(angles), jnp.sin(angles)

    def rotate(x: Array) -> Array:
        wide = jnp.float64 if x.dtype == jnp.float64 else jnp.float32
        cos, sin = (part.astype(wide) for part in turn)
        a, b = jnp.split(x.astype(wide), 2, -1)
        return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1).astype(x.dtype)

    return rotate
