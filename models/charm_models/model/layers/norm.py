"""RMSNorm and LayerNorm."""

from typing import Literal, Unpack

import jax.numpy as jnp
from flax import nnx
from jax import Array, lax

from charm_models.model.config import ModelConfig
from charm_models.model.layers.base import Layer
from charm_models.parallel.parallelism import LayerKeywords
from charm_models.parallel.params import ParamSpec, make_param


class Norm(Layer):
    """The config's norm, in float32, over a last axis of its ``width`` or its ``head_dim``."""

    def __init__(
        self,
        config: ModelConfig,
        *,
        rngs: nnx.Rngs,
        over: Literal["width", "head_dim"] = "width",
        **options: Unpack[LayerKeywords],
    ) -> None:
        super().__init__(config, **options)
        if over not in ("width", "head_dim"):
            raise ValueError(f'over is {over!r}; give "width" or "head_dim"')
        spec, features = ParamSpec("vector", (over,), config), config.features
        self.scale = make_param(spec, self.parallel, rngs, fill=0 if features.norm_from_one else 1)
        self.bias = make_param(spec, self.parallel, rngs) if features.norm == "layer" else None

    def __call__(self, x: Array) -> Array:
        features, scale = self.config.features, self.scale[...]
        if x.shape[-1:] != scale.shape:
            raise ValueError(f"x has shape {x.shape}; end it in the scale's {scale.shape}")
        scale = 1 + scale if features.norm_from_one else scale
        h = x if x.dtype == jnp.float64 else x.astype(jnp.float32)
        if features.norm == "layer":
            h = h - h.mean(-1, keepdims=True)
        h = h * lax.rsqrt(jnp.square(h).mean(-1, keepdims=True) + self.config.norm_epsilon)
        h = h * per_channel(scale, h)
        return (h if self.bias is None else h + per_channel(self.bias[...], h)).astype(x.dtype)


def per_channel(vector: Array, x: Array) -> Array:
    """``vector [D]`` in the dtype and rank of ``x [..., D]``, as JAX's strict promotion asks."""
    return lax.expand_dims(vector.astype(x.dtype), range(x.ndim - 1))
