"""Dropout as a hash of global coordinates, so that no schedule, layout or kernel can change it."""

import jax.numpy as jnp
import numpy as np
from jax import Array


def scramble(x: Array) -> Array:
    """A bijection of uint32 with full avalanche; the constants are MurmurHash3's finaliser's."""
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)


def noise(seed: Array, *coordinates: Array) -> Array:
    """A uint32 for each combination of the broadcast coordinates."""
    for coordinate in coordinates:
        seed = scramble(seed + scramble(coordinate.astype(jnp.uint32) + np.uint32(0x9E3779B9)))
    return seed


def threshold(rate: float) -> np.uint32:
    return np.uint32(min(round(rate * 2**32), 2**32 - 1))


def keep(query_noise: Array, key_noise: Array, rate: float) -> Array:
    """Whether each weight survives. Survivors are scaled by ``1 / (1 - rate)``."""
    return scramble(query_noise ^ key_noise) >= threshold(rate)
