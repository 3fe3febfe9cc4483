"""Keeps a NaN or an infinity in one packed document from reaching the others.

A block that holds two documents multiplies one's zero weights by the other's matrices, and
``0 * NaN`` is NaN. So those matrices are made finite, and each token's fault moves to an operand
that reaches only the pairs which the mask lets through. This concerns each token alone, so it can
be done to a tile, or once to a whole shard before any of it travels.
"""

import jax.numpy as jnp
from jax import Array

from charm_jax.kernels.interface import Cotangent


def for_forward(key: Array, value: Array) -> tuple[Array, Array]:
    """A value's fault moves to its key."""
    value, faulty = _made_finite(value)
    return jnp.where(faulty[..., None], jnp.nan, key), value


def for_backward(
    query: Array, key: Array, value: Array, cotangent: Cotangent
) -> tuple[Array, Array, Array, Cotangent]:
    """A key's fault moves to its value, and that of a query or its dO to its log-sum-exp."""
    query, faulty_query = _made_finite(query)
    key, faulty_key = _made_finite(key)
    out, faulty_out = _made_finite(cotangent.out)
    value = jnp.where(faulty_key[..., None], jnp.nan, value)
    lse = jnp.where(jnp.swapaxes(faulty_query | faulty_out, 1, 2), jnp.nan, cotangent.lse)
    return query, key, value, cotangent._replace(out=out, lse=lse)


def _made_finite(x: Array) -> tuple[Array, Array]:
    finite = jnp.isfinite(x)
    return jnp.where(finite, x, 0), ~finite.all(-1)
