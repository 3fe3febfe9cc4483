"""Makes any tile one that the kernels can take: whole blocks, and no NaN that could spread."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from charm_jax.kernels.interface import Cotangent, Tile, Tokens
from charm_jax.kernels.pallas.tuning import padded_head_size


def pad_matrix(x: Array, block: int) -> Array:
    """``[B, tokens, heads, size]``, with zeros."""
    size = x.shape[3]
    return _pad(x, {1: -x.shape[1] % block, 3: padded_head_size(size) - size}, 0)


def pad_vector(x: Array, block: int, value: Any = 0) -> Array:
    """``[..., tokens]``."""
    return _pad(x, {x.ndim - 1: -x.shape[-1] % block}, value)


def _pad(x: Array, extra: dict[int, int], value: Any) -> Array:
    if not any(extra.values()):
        return x
    return jnp.pad(x, [(0, extra.get(axis, 0)) for axis in range(x.ndim)], constant_values=value)


def pad_tile(tile: Tile, query_block: int, key_block: int) -> Tile:
    return tile._replace(
        query=pad_matrix(tile.query, query_block),
        key=pad_matrix(tile.key, key_block),
        value=pad_matrix(tile.value, key_block),
        queries=_pad_tokens(tile.queries, query_block),
        keys=_pad_tokens(tile.keys, key_block),
    )


def _pad_tokens(tokens: Tokens, block: int) -> Tokens:
    length = tokens.positions.shape[1]
    if length % block and tokens.valid is None:
        tokens = tokens._replace(valid=jnp.ones((1, length), bool))
    return Tokens._make(None if x is None else pad_vector(x, block) for x in tokens)


def pad_cotangent(cotangent: Cotangent, block: int) -> Cotangent:
    out, lse, delta = cotangent
    return Cotangent(pad_matrix(out, block), pad_vector(lse, block), pad_vector(delta, block))


def unpad(x: Array, shape: tuple[int, ...]) -> Array:
    return x if x.shape == shape else lax.slice(x, (0,) * x.ndim, shape)


# A block that holds two segments multiplies one's zero weights by the other's matrices, and
# 0 * NaN is NaN. So those matrices are made finite, and each token's fault moves to an operand
# that reaches only the pairs which the mask lets through.


def confine_forward(tile: Tile) -> Tile:
    if tile.keys.segments is None:
        return tile
    value, faulty = _made_finite(tile.value)
    return tile._replace(key=jnp.where(faulty[..., None], jnp.nan, tile.key), value=value)


def confine_backward(tile: Tile, cotangent: Cotangent) -> tuple[Tile, Cotangent]:
    if tile.keys.segments is None:
        return tile, cotangent
    query, faulty_query = _made_finite(tile.query)
    key, faulty_key = _made_finite(tile.key)
    out, faulty_out = _made_finite(cotangent.out)
    value = jnp.where(faulty_key[..., None], jnp.nan, tile.value)
    lse = jnp.where(jnp.swapaxes(faulty_query | faulty_out, 1, 2), jnp.nan, cotangent.lse)
    return tile._replace(query=query, key=key, value=value), cotangent._replace(out=out, lse=lse)


def _made_finite(x: Array) -> tuple[Array, Array]:
    finite = jnp.isfinite(x)
    return jnp.where(finite, x, 0), ~finite.all(-1)
