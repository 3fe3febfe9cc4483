"""Scan over layers: the blocks' weights are stacked, so that only one block is compiled."""

import dataclasses
from collections.abc import Callable
from typing import TypeVar, cast

import jax
from flax import nnx
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name

from charm_models.model import rotary
from charm_models.model.config import ModelConfig
from charm_models.model.layers.base import Function, call_pure, fuse_collectives
from charm_models.model.layers.cache import CacheArrays
from charm_models.model.layers.context import Context
from charm_models.parallel.fsdp import fsdp_all_gather_for
from charm_models.parallel.parallelism import Parallelism
from charm_models.parallel.params import (
    is_variable,
    map_variables,
    partition_spec,
)
from charm_models.parallel.remat import LAYER_INPUT, RematPolicy

Module = TypeVar("Module", bound=nnx.Module)
Carry = tuple[Array, CacheArrays | None]  # The residual stream, and the cache.


def stack(make: Callable[[nnx.Rngs], Module], layers: int, key: Array) -> Module:
    """One module whose arrays have a leading axis of ``layers`` independently made blocks."""
    blocks = jax.vmap(lambda key: make(nnx.Rngs(key)))(jax.random.split(key, layers))
    return map_variables(
        lambda v: v.replace(v.get_value(), out_sharding=(None, *partition_spec(v))), blocks
    )


def scan(
    blocks: nnx.Module,
    numbers: Array,
    x: Array,
    context: Context,
    config: ModelConfig,
    parallel: Parallelism,
) -> Array:
    """Inside ``shard_map``: runs the blocks in turn, all-gathering each one's weights first. Each
    gets its entry of ``numbers`` as ``context.layer``."""
    settings = {kind.rotary for kind in config.layer_kinds}
    if len(settings) == 1 and (shared := settings.pop()) and context.positions is not None:
        rotation = rotary.rotation(context.positions, shared.frequencies())
        context = dataclasses.replace(context, rotation=(shared, rotation))

    def call(block: nnx.Module, number: Array, carry: Carry) -> Carry:
        x, kept = carry
        cache = context.cache.holding(kept) if context.cache and kept else None
        own = dataclasses.replace(context, layer=number, cache=cache)
        y = call_pure(lambda block, *arguments: block(*arguments), block, x, own)
        y = parallel.vary(y.astype(x.dtype))
        return y, cache.arrays if cache else None

    def layer(carry: Carry, inputs: tuple[Array, nnx.Module]) -> tuple[Carry, None]:
        number, shards = inputs
        x = checkpoint_name(carry[0], LAYER_INPUT)
        block, x = fsdp_all_gather_for(map_variables(_unstacked, shards), x, parallel)
        return fuse_collectives(call, parallel, context)(block, number, (x, carry[1])), None

    layer = _checkpointed(layer, context.remat)
    start = x, context.cache.arrays if context.cache else None
    (x, kept), _ = lax.scan(layer, start, (numbers, blocks))
    if context.cache and kept:
        context.cache.arrays = kept
    return x


def _checkpointed(layer: Function, remat: RematPolicy) -> Function:
    if remat.saved is None:
        return layer
    policy = jax.checkpoint_policies.save_and_offload_only_these_names(
        names_which_can_be_saved=() if remat.offload else remat.saved,
        names_which_can_be_offloaded=remat.saved if remat.offload else (),
        offload_src="device",
        offload_dst="pinned_host",
    )
    return cast(Function, jax.checkpoint(layer, policy=policy, prevent_cse=False))


def _unstacked(variable: nnx.Variable) -> nnx.Variable:
    return variable.replace(variable.get_value(), out_sharding=partition_spec(variable)[1:])


def check_stacked(blocks: nnx.Module, layers: int) -> None:
    for path, leaf in jax.tree.leaves_with_path(blocks, is_leaf=is_variable):
        if leaf.shape[:1] != (layers,):
            raise ValueError(
                f"blocks{jax.tree_util.keystr(path)} has shape {leaf.shape}, and the blocks stack"
                f" their weights, {layers} to an array; make it in a block, given as GPT(block=...)"
            )
