"""Runs a layer that is written for shards: inside ``shard_map``, or on global arrays."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, TypeVar, Unpack

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.sharding import PartitionSpec as P

import cais_jax
from charm_models.model.config import ModelConfig
from charm_models.model.inputs import check_context
from charm_models.model.layers.context import Context
from charm_models.parallel.fsdp import fsdp_all_gather
from charm_models.parallel.parallelism import LayerKeywords, Parallelism, parallelism
from charm_models.parallel.params import (
    is_variable,
    param_spec,
)

Function = TypeVar("Function", bound=Callable[..., Any])
Method = Callable[[Any, Array, Context], Array]


class Layer(nnx.Module):
    """The base of the built-in layers: it holds the config, the mesh and the options."""

    # For `tiling`, in a layer with heads: the config's field that counts its key heads, and the
    # axis of heads, or None, of each weight that lies outside its projections.
    KEY_HEADS: ClassVar[str] = "kv_heads"
    HEAD_AXES: ClassVar[Mapping[str, int | None]] = {}

    def __init__(self, config: ModelConfig, **options: Unpack[LayerKeywords]) -> None:
        for name, fix in {
            "layout": "call it with Context(layout=...)",
            "remat": "wrap it in nnx.remat",
        }.items():
            if name in options:
                raise ValueError(f"{name} is an option of the GPT, and not of one layer; {fix}")
        self.config = config
        self.parallel = parallelism(**options)


def sharded(method: Method) -> Callable[..., Array]:
    """Decorates a `Layer`'s ``__call__`` that is written for one device's shard.

    Inside ``shard_map`` it gathers the layer's weights and calls it. Outside, it takes a global
    ``[B, T, D]`` of any size, pads it, and enters ``shard_map`` itself.
    """

    @functools.wraps(method)
    def call(layer: Layer, x: Array, context: Context | None = None) -> Array:
        if not isinstance(context := Context() if context is None else context, Context):
            raise ValueError(f"context is a {type(context).__name__}; give a Context")
        if set(layer.parallel.mesh.axis_names) <= set(jax.sharding.get_abstract_mesh().manual_axes):
            return call_pure(method, fsdp_all_gather(layer, layer.parallel), x, context)
        x = jnp.asarray(x)
        _check(layer, x, context)
        return _on_global_arrays(method, layer, x, context)

    return call


def call_pure(method: Method, module: nnx.Module, x: Array, context: Context) -> Array:
    """Calls the method, and refuses it if it changes the module's variables: the module is a
    gathered copy, so the change would be lost.
    """
    module = jax.tree.map(lambda leaf: leaf, module)
    before = jax.tree.leaves(module)
    result = method(module, x, context)
    after = jax.tree.leaves(module)
    if len(before) != len(after) or not all(map(operator.is_, before, after)):
        raise ValueError(
            f"{type(module).__name__} changed one of its variables, as dropout and batch norms do,"
            " and a sharded layer can't keep that; make it a pure function of its parameters"
        )
    return result


def fuse_collectives(function: Function, parallel: Parallelism, context: Context) -> Function:
    """Wraps the function in `cais_jax.fuse` if it has collectives over ``tensor`` to hide."""
    if parallel.size("tensor") == 1 or context.decoding:
        return function
    return cais_jax.fuse(  # type: ignore[return-value]
        function,
        mode=parallel.tensor_mode,
        switch=parallel.switch,
        partial_dtype=parallel.partial_dtype,
    )


def _check(layer: Layer, x: Array, context: Context) -> None:
    width, parallel = layer.config.width, layer.parallel
    if x.ndim != 3 or x.shape[2] != width or not x.size:
        raise ValueError(f"x has shape {x.shape}; give [batch, length, {width}]")
    for weight in jax.tree.leaves(layer, is_leaf=is_variable):
        if (spec := param_spec(weight)) and weight.ndim > len(spec.axes):
            raise ValueError("these are all of a GPT's blocks, stacked; call the GPT, or one Block")
    per_token = {"positions": context.positions, "segment_ids": context.segment_ids}
    check_context(layer.config, x.shape[:2], context.layer, **per_token)
    if (
        context.layout != "contiguous"
        and (padded := parallel.padded_length(x.shape[1])) > x.shape[1]
    ):
        raise ValueError(
            f"{x.shape[1]} tokens in {context.layout} order don't divide over the mesh;"
            f" pad them to {padded} before reordering"
        )


@functools.partial(jax.jit, static_argnums=0)
def _on_global_arrays(method: Method, layer: Layer, x: Array, context: Context) -> Array:
    parallel = layer.parallel

    def local(layer: Layer, x: Array, ids: list[Array | None], number: int | Array) -> Array:
        own = dataclasses.replace(context, positions=ids[0], segment_ids=ids[1], layer=number)
        x = parallel.vary(x)
        return fuse_collectives(call_pure, parallel, own)(
            method, fsdp_all_gather(layer, parallel), x, own
        )

    tokens, sequence = parallel.token_spec, parallel.sequence_spec
    ids = jax.tree.map(
        lambda y: parallel.pad(y, sequence), [context.positions, context.segment_ids]
    )
    result = jax.shard_map(
        local,
        mesh=parallel.mesh,
        in_specs=(nnx.get_partition_spec(layer), tokens, sequence, P()),
        out_specs=tokens,
    )(layer, parallel.pad(x, tokens), ids, context.layer)
    return parallel.unpad(result, x.shape[:2])
