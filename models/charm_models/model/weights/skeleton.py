"""Builds the GPT's tree of modules, and its skeleton: the tree with shapes in place of weights."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from flax import nnx
from jax import Array, ShapeDtypeStruct

from charm_models.model import lora
from charm_models.model.config import ModelConfig
from charm_models.model.families.family import LayerType
from charm_models.model.layers import hybrid, stack
from charm_models.model.layers.block import Block
from charm_models.model.layers.embedding import Embedding
from charm_models.model.layers.norm import Norm
from charm_models.parallel.parallelism import Parallelism
from charm_models.parallel.params import is_variable, partition_spec

# (config, *, rngs, **options) -> a module that is called as (x, context)
MakeBlock = Callable[..., nnx.Module]


def build_modules(
    config: ModelConfig, parallel: Parallelism, block: MakeBlock, key: Array
) -> nnx.Module:
    """The GPT's embedding, stacked blocks and final norm, with the config's LoRA adapters."""
    rngs, options = nnx.Rngs(key), parallel.layer_options
    adapted, config = config, config.without_lora()

    def stacked(layer_type: LayerType) -> nnx.Module:
        own, layers = config.with_only(layer_type), len(config.layers_of(layer_type))
        return stack.stack(lambda rngs: block(own, rngs=rngs, **options), layers, rngs())

    parts = nnx.Dict(
        embedding=Embedding(config, parallel, rngs),
        **{hybrid.STACK_NAMES[each]: stacked(each) for each in config.distinct_layer_types},
        final_norm=Norm(config, rngs=rngs, **options),
    )
    if rank := adapted.lora_rank:
        lora.attach(
            parts, rank, adapted.lora_scale, adapted.lora_targets, adapted.lora_tokens, rngs()
        )
        lora.cast_frozen(parts, adapted.frozen_dtype)
    return parts


@functools.lru_cache(maxsize=32)
def skeleton(config: ModelConfig, parallel: Parallelism, block: MakeBlock = Block) -> nnx.Module:
    """`build_modules`, with a sharded ``ShapeDtypeStruct`` as each weight. Nothing is allocated."""
    modules = jax.eval_shape(lambda: build_modules(config, parallel, block, jax.random.key(0)))

    def with_sharding(leaf: Any) -> Any:
        sharding = parallel.sharding(partition_spec(leaf))
        return jax.tree.map(lambda x: ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), leaf)

    return jax.tree.map(with_sharding, modules, is_leaf=is_variable)
