"""The arithmetic of one block of the XLA kernel.

Scores are ``[B, K, G, T, S]``, G being the query heads of one key head. ``masked=False`` promises
that every pair is visible. A masked block keeps NaN and inf out of the rows that don't see them,
which weights of zero alone would not.
"""

import jax.numpy as jnp
from jax import Array, lax

from charm_jax._base.promotion import wide
from charm_jax.kernels import blocks, dropout
from charm_jax.kernels.interface import (
    Cotangent,
    Gradients,
    KernelConfig,
    Partial,
    TileArrays,
    finite_base,
    is_biased,
    normalised,
    splits_lse,
)
from charm_jax.masks import bias as bias_functions
from charm_jax.masks.terms import Inputs


def forward(tile: TileArrays, config: KernelConfig, masked: bool) -> Partial:
    logits, _ = _logits(tile, config)
    value, seen = tile.value, _seen(tile, config) if masked else None
    if seen is not None:
        logits = jnp.where(seen, logits + _taint(value)[:, :, None, None, :], -jnp.inf)
        value = _finite(value)
    # No result depends on it, and its tangent is NaN where XLA rounds the logits in two ways.
    peak = lax.stop_gradient(logits).max(-1, keepdims=True)
    weights = jnp.exp(logits - finite_base(peak))
    out = _sum_over_keys(_drop(weights, tile, config), value)
    split = splits_lse(tile.query, is_biased(tile, config))
    return normalised(out, _ungroup(peak[..., 0]), _ungroup(weights.sum(-1)), split)


def backward(
    tile: TileArrays, config: KernelConfig, cotangent: Cotangent, sums: Gradients, masked: bool
) -> Gradients:
    logits, cap_slope = _logits(tile, config)
    query, key, d_out = tile.query, tile.key, cotangent.out
    lse = finite_base(cotangent.lse)
    seen = _seen(tile, config) if masked else None
    if seen is not None:
        lse += _taint(cotangent.out)
        query, key, d_out = _finite(query), _finite(key), _finite(d_out)

    def hide(x: Array) -> Array:
        return x if seen is None else jnp.where(seen, x, 0.0)

    logits -= _group(lse[..., None], tile)
    if cotangent.low is not None:
        logits -= _group(cotangent.low[..., None], tile)
    weights = hide(jnp.exp(hide(logits)))
    d_weights = _drop(_pairs(d_out, tile.value), tile, config)
    d_logits = hide(weights * (d_weights - _group(cotangent.delta[..., None], tile)))
    d_scores = d_logits if cap_slope is None else hide(d_logits * cap_slope)

    assert sums.query is not None and sums.key is not None and sums.value is not None
    bias, slopes, tables = sums.bias, sums.slopes, sums.bias_tables
    if bias is not None:
        broadcast = tuple(axis for axis, size in enumerate(bias.shape) if size == 1)
        bias += _ungroup(d_logits).sum(broadcast, keepdims=True)
    if slopes is not None:
        slopes -= _ungroup(d_logits * _distance(tile)).sum((0, 2, 3))
    if tables is not None and config.bias is not None:
        more = bias_functions.gradients(
            config.bias, *_bias_inputs(tile, config), _ungroup(d_logits)
        )
        tables = tuple(map(jnp.add, tables, more))
    scale = config.scale if tile.scales is None else config.scale * tile.scales[1]
    d_query = _sum_over_keys(d_scores, key)
    if cap_slope is not None and tile.key_center is not None:
        # The center cancels only as far as the cap's slope is the same along a row.
        center = tile._replace(query=query, key=jnp.zeros_like(key[:, :1]))
        _, slope_at_center = _capped_logits(center, config)
        assert slope_at_center is not None
        uneven = (d_scores - d_logits * slope_at_center).sum(-1, keepdims=True)
        d_query += _sum_over_keys(uneven, tile.key_center[:, None].astype(uneven.dtype))
    return Gradients(
        sums.query + scale * d_query,
        sums.key + scale * _sum_over_queries(d_scores, query),
        sums.value + _sum_over_queries(_drop(weights, tile, config), d_out),
        bias,
        slopes,
        tables,
    )


def _capped_logits(tile: TileArrays, config: KernelConfig) -> tuple[Array, Array | None]:
    """The logits before any bias, and the soft cap's derivative."""
    scale = config.scale if tile.scales is None else config.scale * tile.scales[0]
    key = tile.key if tile.key_center is None else tile.key + tile.key_center[:, None]
    logits = scale * _pairs(tile.query, key)
    if config.soft_cap is None:
        return logits, None
    squashed = jnp.tanh(logits / config.soft_cap)
    return config.soft_cap * squashed, 1 - squashed**2


def _logits(tile: TileArrays, config: KernelConfig) -> tuple[Array, Array | None]:
    """The logits, and the soft cap's derivative."""
    logits, cap_slope = _capped_logits(tile, config)
    if tile.bias is not None:
        logits += _group(tile.bias.astype(logits.dtype), tile)
    if config.bias is not None:
        added = bias_functions.values(config.bias, *_bias_inputs(tile, config))
        logits += _group(added.astype(logits.dtype), tile)
    if tile.slopes is not None:
        logits -= _group(tile.slopes[None, :, None, None], tile) * _distance(tile)
    return logits, cap_slope


def _bias_inputs(tile: TileArrays, config: KernelConfig) -> tuple[Inputs, bias_functions.Validity]:
    positions = tile.queries.positions, tile.keys.positions
    valid = tuple(blocks.token_values(tile, config).valid.values())
    return Inputs(*positions, tables=tile.bias_tables, head=tile.heads), valid


def _distance(tile: TileArrays) -> Array:
    behind = tile.queries.positions[:, :, None] - tile.keys.positions[:, None, :]
    return jnp.abs(behind).astype(wide(tile.query.dtype))[:, None, None]


def _seen(tile: TileArrays, config: KernelConfig) -> Array | None:
    seen = None if tile.mask is None else _group(tile.mask, tile)
    if blocks.is_masked(tile, config):
        allowed = _group(blocks.visible(tile, config), tile)
        seen = allowed if seen is None else seen & allowed
    return seen


def _drop(x: Array, tile: TileArrays, config: KernelConfig) -> Array:
    if not config.dropout_rate:
        return x
    assert tile.queries.noise is not None and tile.keys.noise is not None
    rows = _group(tile.queries.noise[..., None], tile)
    kept = dropout.keep(rows, tile.keys.noise[None, None, None, None], config.dropout_rate)
    return jnp.where(kept, x / (1 - config.dropout_rate), 0.0)


def _pairs(of_queries: Array, of_keys: Array) -> Array:
    """``[B, T, N, H], [B, S, K, H] -> [B, K, G, T, S]``."""
    (batch, queries, _, _), (_, keys, key_heads, _) = of_queries.shape, of_keys.shape
    product = _matmul(_heads_first(of_queries, key_heads), _heads_first(of_keys, key_heads).mT)
    return product.reshape(batch, key_heads, -1, queries, keys)


def _sum_over_keys(weights: Array, of_keys: Array) -> Array:
    """``[B, K, G, T, S], [B, S, K, H] -> [B, T, N, H]``."""
    batch, key_heads, group, queries, keys = weights.shape
    weights = weights.reshape(batch, key_heads, -1, keys).astype(of_keys.dtype)
    product = _matmul(weights, _heads_first(of_keys, key_heads))
    return product.reshape(batch, key_heads * group, queries, -1).swapaxes(1, 2)


def _sum_over_queries(weights: Array, of_queries: Array) -> Array:
    """``[B, K, G, T, S], [B, T, N, H] -> [B, S, K, H]``."""
    batch, key_heads, *_, keys = weights.shape
    weights = weights.reshape(batch, key_heads, -1, keys).astype(of_queries.dtype)
    # Without the barriers, XLA transposes the weights, which are far larger.
    rows = lax.optimization_barrier(_heads_first(of_queries, key_heads).mT)
    return lax.optimization_barrier(_matmul(rows, weights)).transpose(0, 3, 1, 2)


def _heads_first(x: Array, key_heads: int) -> Array:
    """``[B, T, N, H] -> [B, K, G * T, H]``."""
    return x.swapaxes(1, 2).reshape(x.shape[0], key_heads, -1, x.shape[3])


def _matmul(a: Array, b: Array) -> Array:
    """Summed in float32. Float32 means float32, not a GPU's default TF32."""
    precision = lax.Precision.HIGHEST if b.dtype.itemsize > 2 else lax.Precision.DEFAULT
    return jnp.matmul(a, b, precision=precision, preferred_element_type=wide(b.dtype))


def _finite(x: Array) -> Array:
    return jnp.where(jnp.isfinite(x), x, 0)


def _taint(x: Array) -> Array:
    """``[B, T, N, H] -> [B, N, T]``: NaN for a token that `_finite` changes, else zero."""
    return jnp.where(jnp.isfinite(x).all(-1), 0.0, jnp.nan).astype(wide(x.dtype)).swapaxes(1, 2)


def _group(x: Array, tile: TileArrays) -> Array:
    """``[B, N or 1, ...] -> [B, K or 1, G or 1, ...]``."""
    return x.reshape(x.shape[0], min(x.shape[1], tile.key.shape[2]), -1, *x.shape[2:])


def _ungroup(x: Array) -> Array:
    return x.reshape(x.shape[0], -1, *x.shape[3:])
