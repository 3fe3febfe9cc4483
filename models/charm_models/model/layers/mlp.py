"""The feed-forward sub-layer."""

from typing import Unpack

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from charm_models.model.config import ModelConfig
from charm_models.model.layers.base import Layer, sharded
from charm_models.model.layers.context import Context
from charm_models.model.layers.projections import ColumnParallel, RowParallel, gather_tokens
from charm_models.model.layers.tiling import in_token_tiles
from charm_models.parallel.parallelism import LayerKeywords


class MLP(Layer):
    """``[B, T, D] -> [B, T, D]``, gated or plain, with its hidden units split over ``tensor``."""

    def __init__(
        self, config: ModelConfig, *, rngs: nnx.Rngs, **options: Unpack[LayerKeywords]
    ) -> None:
        super().__init__(config, **options)
        arguments = config, ("hidden",), config.features.biases, self.parallel, rngs
        self.up = ColumnParallel(*arguments)
        self.gate = ColumnParallel(*arguments) if config.features.gated else None
        self.down = RowParallel(*arguments)

    @sharded
    @in_token_tiles
    def __call__(self, x: Array, context: Context) -> Array:
        activation = jax.nn.gelu if self.config.features.activation == "gelu" else jax.nn.silu
        x = gather_tokens(x, self.parallel, context)
        up = self.up(x).astype(jnp.float32)
        if self.gate is None:
            hidden = activation(up)
        else:
            hidden = activation(self.gate(x).astype(jnp.float32)) * up
        return self.down(hidden.astype(x.dtype), context)
