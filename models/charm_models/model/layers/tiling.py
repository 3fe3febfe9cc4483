"""Runs a sub-layer in pieces, so that a long sequence's activations never exist all at once.

Each decorator is a loop round a layer's ``__call__``, and acts only where the context's remat
policy asks for it. The backward pass recomputes one piece at a time.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax

from charm_models.model.config import ModelConfig
from charm_models.model.layers.base import Layer, Method
from charm_models.model.layers.context import Context
from charm_models.model.layers.norm import Norm
from charm_models.model.layers.projections import ColumnParallel, Projection, RowParallel
from charm_models.parallel.parallelism import Parallelism
from charm_models.parallel.params import is_variable
from charm_models.parallel.remat import ATTENTION
from charm_models.parallel.tensor import local_size

HIDDEN_AT_ONCE = 1 << 28  # Tokens times hidden units, in one tile of an MLP.
FEWEST_TILES, MOST_HEAD_GROUPS = 4, 8


def tile_count(tokens: int, hidden: int) -> int:
    """Into how many tiles an MLP cuts a device's tokens. A divisor, if one is near, spares a copy
    for padding."""
    least = min(max(-(-tokens * hidden // HIDDEN_AT_ONCE), FEWEST_TILES), tokens)
    return next((n for n in range(least, 2 * least) if tokens % n == 0), least)


def head_groups(config: ModelConfig, parallel: Parallelism, key_heads: str = "kv_heads") -> int:
    """Into how many groups attention cuts a device's heads. Each has whole key heads."""
    kv_heads = local_size(config, parallel, key_heads)
    return max(n for n in range(1, MOST_HEAD_GROUPS + 1) if kv_heads % n == 0)


def one_head_group(config: ModelConfig, parallel: Parallelism, groups: int) -> ModelConfig:
    """The config of a model whose attention is one of these groups, for the planner."""
    if groups == 1:
        return config
    heads, kv_heads = (
        local_size(config, parallel, axis) // groups * parallel.size("tensor")
        for axis in ("heads", "kv_heads")
    )
    return dataclasses.replace(config, heads=heads, kv_heads=kv_heads)


def in_token_tiles(method: Method) -> Method:
    """For a layer that treats each token alone."""

    @functools.wraps(method)
    def call(layer: Layer, x: Array, context: Context) -> Array:
        if not (context.remat.tile_mlp and _is_built_in(layer)):
            return method(layer, x, context)
        tokens, width = x.shape[0] * x.shape[1], x.shape[2]
        count, restore = tile_count(tokens, layer.config.hidden), _summing_in_float32(layer)
        tiles = jnp.pad(x.reshape(tokens, width), ((0, -tokens % count), (0, 0)))
        run = jax.checkpoint(lambda tile: method(restore(), tile, context), prevent_cse=False)
        y = lax.map(run, tiles.reshape(count, 1, -1, width))
        return y.reshape(-1, width)[:tokens].reshape(x.shape)

    return call


def in_head_groups(method: Method) -> Method:
    """For attention. As in tensor parallelism, each group projects into its own heads and out of
    them, and the results are summed. A group keeps its attention's output, so the backward pass
    repeats only its projections."""

    @functools.wraps(method)
    def call(layer: Layer, x: Array, context: Context) -> Array:
        count = head_groups(layer.config, layer.parallel, layer.KEY_HEADS)
        if count == 1 or not context.remat.group_heads or not _is_built_in(layer):
            return method(layer, x, context)
        restore = _summing_in_float32(layer)
        policy = jax.checkpoint_policies.save_only_these_names(*ATTENTION)

        @functools.partial(jax.checkpoint, policy=policy, prevent_cse=False)
        def group(number: Array) -> Array:
            own = restore()
            for _, child in nnx.iter_children(own):
                if isinstance(child, Projection):
                    _keep_heads(child, number, count)
            for name, axis in layer.HEAD_AXES.items():
                if axis is not None:
                    _keep_group(getattr(own, name), axis, number, count)
            return method(own, x, context)

        zeros = layer.parallel.vary(jnp.zeros(x.shape, layer.parallel.dtype))
        return lax.scan(lambda total, n: (total + group(n), None), zeros, jnp.arange(count))[0]

    return call


def _is_built_in(layer: Layer) -> bool:
    """Whether it is known how the layer's parts split. One of a user's own may mix the tokens or
    the heads, so a layer that has one runs whole."""
    known = ColumnParallel, RowParallel, Norm
    own_weights = {name for name, value in vars(layer).items() if is_variable(value)}
    return own_weights == set(layer.HEAD_AXES) and all(
        type(x) in known for _, x in nnx.iter_children(layer)
    )


def _keep_heads(projection: Projection, number: Array, count: int) -> None:
    """Cuts a projection down to the heads of one group out of ``count``, in place."""
    cut = functools.partial(_keep_group, number=number, count=count)
    into_heads = isinstance(projection, ColumnParallel)
    cut(projection.kernel, int(into_heads))
    if (lora := projection.lora) is not None:
        cut(lora.lora_b if into_heads else lora.lora_a, int(into_heads))
    if (bias := projection.bias) is not None:
        if into_heads:
            cut(bias, 0)
        else:  # It belongs to the sum, so only the first group adds it.
            bias.set_value(jnp.where(number == 0, bias[...], 0))


def _keep_group(weight: nnx.Variable, axis: int, number: Array, count: int) -> None:
    size = weight.shape[axis] // count
    weight.set_value(lax.dynamic_slice_in_dim(weight[...], number * size, size, axis))


def _summing_in_float32(layer: Layer) -> Callable[[], Any]:
    """A function that gives a copy of the layer inside a loop. JAX would sum a weight's gradient
    over the loop's turns in the weight's own dtype; that of the copy is summed in float32."""
    values = lax.stop_gradient(layer)
    wide = jax.tree.map(lambda weight: weight.astype(jnp.float32), layer)
    return lambda: jax.tree.map(_with_gradient_to, values, wide)


@jax.custom_jvp
def _with_gradient_to(value: Array, wide: Array) -> Array:
    """``wide.astype(value.dtype)``, which is ``value``, without the work of casting."""
    return value


_with_gradient_to.defjvps(None, lambda tangent, value, *_: tangent.astype(value.dtype))
