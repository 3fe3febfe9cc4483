"""Runs a model whose layers may be of several types, such as linear and softmax attention.

Each type has its own stack of blocks. An outer scan goes over the periods of the config's pattern,
and each run of one type in a period is an inner scan. Qwen3.5 so compiles two blocks at any depth.
"""

import dataclasses
import itertools
import operator
from collections.abc import Mapping

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax

from charm_models.model.config import ModelConfig
from charm_models.model.families.family import LayerType, each_layer
from charm_models.model.layers import stack
from charm_models.model.layers.context import Context
from charm_models.parallel.parallelism import Parallelism

# The attribute of a GPT that holds each type's stack.
STACK_NAMES: dict[LayerType, str] = {"attention": "blocks", "linear_attention": "linear_blocks"}
NumberedStacks = Mapping[LayerType, tuple[nnx.Module, Array]]  # With each block's number.


def stacks_of(model: object, config: ModelConfig) -> dict[LayerType, nnx.Module]:
    """A GPT's stacked blocks, for each type of layer that it has."""
    return {each: getattr(model, STACK_NAMES[each]) for each in config.distinct_layer_types}


def scan(
    model: object, x: Array, context: Context, config: ModelConfig, parallel: Parallelism
) -> Array:
    """Inside ``shard_map``: runs all of a GPT's blocks in the config's order."""
    stacks = {}
    for layer_type, blocks in stacks_of(model, config).items():
        stack.check_stacked(blocks, count := len(config.layers_of(layer_type)))
        stacks[layer_type] = blocks, jnp.arange(count)
    pattern = _period(each_layer(config.features.layer_types, config.layers))

    def period(carry: stack.Carry, stacks: NumberedStacks) -> tuple[stack.Carry, None]:
        (x, kept), done = carry, dict.fromkeys(stacks, 0)
        cache = context.cache.holding(kept) if context.cache and kept else None
        own = dataclasses.replace(context, cache=cache)
        for layer_type, run in itertools.groupby(pattern):
            span = slice(done[layer_type], done[layer_type] + len(list(run)))
            blocks, numbers = jax.tree.map(operator.itemgetter(span), stacks[layer_type])
            x = stack.scan(blocks, numbers, x, own, config, parallel)
            done[layer_type] = span.stop
        return (x, cache.arrays if cache else None), None

    start = x, context.cache.arrays if context.cache else None
    if (periods := config.layers // len(pattern)) == 1:
        (x, kept), _ = period(start, stacks)
    else:
        by_period = jax.tree.map(lambda y: y.reshape(periods, -1, *y.shape[1:]), stacks)
        (x, kept), _ = lax.scan(period, start, by_period)
    if context.cache and kept:
        context.cache.arrays = kept
    return x


def _period(types: list[LayerType]) -> list[LayerType]:
    """The fewest first layers of which all are whole repeats. Layers of one type are one run."""
    if len(set(types)) == 1:
        return types
    starts = (types[:n] for n in range(1, len(types) + 1))
    return next(start for start in starts if start * (len(types) // len(start)) == types)
