"""Which pairs of tokens a tile's rules allow, and which whole blocks they empty or fill."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from charm_jax.kernels.interface import Rules, Tokens


def is_masked(queries: Tokens, keys: Tokens, rules: Rules) -> bool:
    limits = (rules.left, rules.right, queries.segments, queries.valid, keys.valid)
    return any(limit is not None for limit in limits)


def visible(queries: Tokens, keys: Tokens, rules: Rules) -> Array:
    """bool ``[B or 1, T, S]``: whether each query sees each key."""
    behind = queries.positions[:, :, None] - keys.positions[:, None, :]
    seen = jnp.ones(behind.shape, bool)
    if rules.left is not None:
        seen &= behind <= rules.left
    if rules.right is not None:
        seen &= behind >= -rules.right
    if queries.segments is not None and keys.segments is not None:
        seen &= queries.segments[:, :, None] == keys.segments[:, None, :]
    if queries.valid is not None:
        seen &= queries.valid[:, :, None]
    if keys.valid is not None:
        seen &= keys.valid[:, None, :]
    return seen


def classify(
    queries: Tokens, keys: Tokens, rules: Rules, query_block: int, key_block: int
) -> tuple[Array, Array]:
    """``(some, every)``, bool ``[B or 1, T / query_block, S / key_block]``.

    Both are judged from each block's extremes, and err on the safe side: a block without
    ``some`` has no visible pair, and a block with ``every`` has no hidden one. NumPy tokens give
    NumPy answers.
    """
    known = all(isinstance(x, np.ndarray) for x in jax.tree.leaves((queries[:3], keys[:3])))
    xp: Any = np if known else jnp

    def blocks(x: Array, size: int) -> Array:
        return x.reshape(x.shape[0], -1, size)

    def extremes(x: Array, valid: Array | None, size: int) -> tuple[Array, Array]:
        limits = xp.iinfo(xp.int32)
        counts = True if valid is None else valid
        return (
            blocks(xp.where(counts, x, limits.max), size).min(-1),
            blocks(xp.where(counts, x, limits.min), size).max(-1),
        )

    def spans(of_queries: Array, of_keys: Array) -> tuple[Array, ...]:
        rows = extremes(of_queries, queries.valid, query_block)
        columns = extremes(of_keys, keys.valid, key_block)
        return (*(x[:, :, None] for x in rows), *(x[:, None, :] for x in columns))

    # A block with no valid token has meaningless extremes; its `valid` settles it below.
    q_low, q_high, k_low, k_high = spans(queries.positions, keys.positions)
    some = every = xp.ones(xp.broadcast_shapes(q_low.shape, k_low.shape), bool)
    # Not `&=`, which in NumPy would change both.
    if rules.left is not None:
        some = some & (q_low - k_high <= rules.left)
        every = every & (q_high - k_low <= rules.left)
    if rules.right is not None:
        some = some & (k_low - q_high <= rules.right)
        every = every & (k_high - q_low <= rules.right)
    if queries.segments is not None and keys.segments is not None:
        q_low, q_high, k_low, k_high = spans(queries.segments, keys.segments)
        some = some & (q_low <= k_high) & (k_low <= q_high)
        every = every & (q_low == k_high) & (k_low == q_high)
    for valid, size, other in ((queries.valid, query_block, 2), (keys.valid, key_block, 1)):
        if valid is not None:
            some = some & xp.expand_dims(blocks(valid, size).any(-1), other)
            every = every & xp.expand_dims(blocks(valid, size).all(-1), other)
    return some, every
