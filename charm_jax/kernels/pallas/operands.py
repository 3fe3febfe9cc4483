"""Makes any tile one that the kernels can take: whole blocks, and no NaN that could spread."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from charm_jax.kernels import confinement
from charm_jax.kernels.blocks import token_values, visible
from charm_jax.kernels.interface import Cotangent, KernelConfig, Partial, TileArrays, Tokens
from charm_jax.kernels.pallas.tuning import padded_head_size
from charm_jax.masks.terms import QUERY

MOST_KNOWN_POSITIONS = 2**15  # The constants grow with its square.


def pad_matrix(x: Array, block: int) -> Array:
    """``[B, tokens, heads, size]``, with zeros."""
    size = x.shape[3]
    return _pad(x, {1: -x.shape[1] % block, 3: padded_head_size(size) - size})


def pad_vector(x: Array, block: int) -> Array:
    """``[..., tokens]``."""
    return pad_axis(x, x.ndim - 1, block)


def pad_axis(x: Array, axis: int, block: int) -> Array:
    return _pad(x, {axis: -x.shape[axis] % block})


def _pad(x: Array, extra: dict[int, int]) -> Array:
    if not any(extra.values()):
        return x
    return jnp.pad(x, [(0, extra.get(axis, 0)) for axis in range(x.ndim)])


def pad_tile(tile: TileArrays, query_block: int, key_block: int) -> TileArrays:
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
    return jax.tree.map(lambda x: pad_vector(x, block), tokens)


def with_known_positions(tile: TileArrays, config: KernelConfig) -> TileArrays:
    """Work lists are then constants, and save a dozen small launches that a short call feels."""
    lengths = tile.query.shape[1], tile.key.shape[1]
    if not config.in_order or max(lengths) > MOST_KNOWN_POSITIONS:
        return tile
    rows, columns = (np.arange(length, dtype=np.int32)[None] for length in lengths)
    return tile._replace(
        queries=tile.queries._replace(positions=rows),  # type: ignore[arg-type]
        keys=tile.keys._replace(positions=columns),  # type: ignore[arg-type]
    )


def pad_partial(partial: Partial, block: int) -> Partial:
    return Partial(pad_matrix(partial.out, block), pad_vector(partial.lse, block))


def pad_cotangent(cotangent: Cotangent, block: int) -> Cotangent:
    out, lse, delta, _ = cotangent
    return Cotangent(pad_matrix(out, block), pad_vector(lse, block), pad_vector(delta, block))


def unpad(x: Array, shape: tuple[int, ...]) -> Array:
    return x if x.shape == shape else lax.slice(x, (0,) * x.ndim, shape)


def fresh_zeros(tile: TileArrays) -> Array:
    """A float32 dQ for a kernel to add to in place.

    The zero is made to depend on the tile. XLA would otherwise share one array of zeros among all
    the tiles of that shape, and copy it for each, which moves twice the bytes of filling it.
    """
    never = tile.query[0, 0, 0, 0] > jnp.inf
    return jnp.broadcast_to(never.astype(jnp.float32), tile.query.shape)


def without_mask(tile: TileArrays) -> TileArrays:
    """What the mask hides may hold anything, so it is cleared."""
    return tile if tile.mask is None else without_invalid(_mask_as_validity(tile))


def with_unseen_keys_invalid(tile: TileArrays, config: KernelConfig) -> TileArrays:
    """It visits every pair, so it is for few queries."""
    tile = _mask_as_validity(tile)
    seen = visible(tile, config).any((1, 2))
    seen = jnp.broadcast_to(seen, (len(seen), tile.key.shape[1]))
    valid = token_values(tile, config).valid[QUERY]
    return tile._replace(
        queries=tile.queries._replace(valid=valid), keys=tile.keys._replace(valid=seen)
    )


def without_invalid(tile: TileArrays) -> TileArrays:
    """With zeros for the keys and values that are not valid."""
    key, value = (cleared(x, tile.keys) for x in (tile.key, tile.value))
    return tile._replace(key=key, value=value)


def cleared(matrix: Array, tokens: Tokens) -> Array:
    return matrix if tokens.valid is None else jnp.where(tokens.valid[:, :, None, None], matrix, 0)


def _mask_as_validity(tile: TileArrays) -> TileArrays:
    """A mask ``[B or 1, 1, 1, S or 1]`` says no more than which keys are valid."""
    if tile.mask is None:
        return tile
    valid = jnp.broadcast_to(tile.mask[:, 0, 0], (tile.mask.shape[0], tile.key.shape[1]))
    if tile.keys.valid is not None:
        valid &= tile.keys.valid
    return tile._replace(keys=tile.keys._replace(valid=valid), mask=None)


def confine_forward(tile: TileArrays, config: KernelConfig) -> TileArrays:
    if config.faults_confined or not config.mask.separates_documents:
        return tile
    key, value = confinement.for_forward(tile.key, tile.value)
    return tile._replace(key=key, value=value)


def confine_backward(
    tile: TileArrays, config: KernelConfig, cotangent: Cotangent
) -> tuple[TileArrays, Cotangent]:
    if config.faults_confined or not config.mask.separates_documents:
        return tile, cotangent
    query, key, value, cotangent = confinement.for_backward(*tile[:3], cotangent)
    return tile._replace(query=query, key=key, value=value), cotangent
