"""One layer of the decoder."""

from typing import Unpack

from flax import nnx
from jax import Array

from charm_models.model.config import ModelConfig
from charm_models.model.families.family import LayerType
from charm_models.model.layers.attention import Attention
from charm_models.model.layers.base import Layer, sharded
from charm_models.model.layers.context import Context
from charm_models.model.layers.linear_attention import LinearAttention
from charm_models.model.layers.mlp import MLP
from charm_models.model.layers.norm import Norm
from charm_models.parallel.parallelism import LayerKeywords

# What mixes the tokens in each type of layer.
MIXERS: dict[LayerType, type[Attention | LinearAttention]] = {
    "attention": Attention,
    "linear_attention": LinearAttention,
}


class Block(Layer):
    """``[B, T, D] -> [B, T, D]``: pre-norm attention and MLP, each added to the residual stream.

    Its attention is of the one type that the config's ``layer_types`` has.
    """

    def __init__(
        self, config: ModelConfig, *, rngs: nnx.Rngs, **options: Unpack[LayerKeywords]
    ) -> None:
        super().__init__(config, **options)
        if len(types := config.distinct_layer_types) > 1:
            raise ValueError(
                f"a Block has one type of attention, and this config has {' and '.join(types)};"
                f' give it config.with_only("{types[0]}"), or make a GPT'
            )
        self.attention_norm = Norm(config, rngs=rngs, **options)
        self.attention = MIXERS[types[0]](config, rngs=rngs, **options)
        self.mlp_norm = Norm(config, rngs=rngs, **options)
        self.mlp = MLP(config, rngs=rngs, **options)
        if config.features.post_norms:
            self.post_attention_norm = Norm(config, rngs=rngs, **options)
            self.post_mlp_norm = Norm(config, rngs=rngs, **options)

    @sharded
    def __call__(self, x: Array, context: Context) -> Array:
        post_norms = self.config.features.post_norms
        y = self.attention(self.attention_norm(x), context)
        x += self.post_attention_norm(y) if post_norms else y
        y = self.mlp(self.mlp_norm(x), context)
        return x + (self.post_mlp_norm(y) if post_norms else y)
