"""A short causal convolution of each channel, on one shard of a sequence in any layout."""

import jax.numpy as jnp
from jax import Array, lax

import charm_jax
from charm_models.model.layers.context import Context
from charm_models.model.layers.norm import per_channel


def window(x: Array, size: int, context: Context, axes: tuple[str, ...]) -> list[Array]:
    """For each token of ``[B, T/s, C]``, the ``size`` tokens that end with it, earliest first.

    Those before the start of its document are zeros. Only the tokens at the ends of a layout's
    runs travel between devices.
    """
    ids, taps, same_run = context.segment_ids, [x], jnp.ones(x.shape[:2], bool)
    for lag in range(1, size):
        earlier = charm_jax.shift(x, lag, layout=context.layout, axis_name=axes)
        if ids is not None:
            same_run &= ids == charm_jax.shift(ids, lag, layout=context.layout, axis_name=axes)
            earlier = jnp.where(same_run[..., None], earlier, 0)
        taps.append(earlier)
    return taps[::-1]


def weighted_sum(taps: list[Array], weights: Array) -> Array:
    """The convolution of a `window` with ``weights [size, C]``, in float32."""
    wide = (tap.astype(jnp.float32) for tap in taps)
    first, *others = (tap * per_channel(w, tap) for tap, w in zip(wide, weights, strict=True))
    return sum(others, first)


def last_tokens(x: Array, size: int, context: Context, axes: tuple[str, ...]) -> Array:
    """``[B, size, C]`` on every shard: the `window` of the last token that the cache is to keep."""
    assert context.positions is not None and context.cache and context.cache.lengths is not None
    wanted = context.cache.lengths[:, None] + jnp.arange(-size, 0)[None]
    hits = context.positions[:, None] == wanted[..., None]
    found = jnp.take_along_axis(x, hits.argmax(-1)[..., None], 1)
    return lax.psum(jnp.where(hits.any(-1, keepdims=True), found, 0), axes)
