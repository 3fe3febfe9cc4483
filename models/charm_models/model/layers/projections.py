"""Megatron's column-parallel and row-parallel linear layers, and their collectives."""

import math

import jax.numpy as jnp
from flax import nnx
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name
from jax.typing import DTypeLike

from charm_models.model.config import ModelConfig
from charm_models.model.layers.context import Context
from charm_models.model.layers.norm import per_channel
from charm_models.parallel.parallelism import Parallelism
from charm_models.parallel.params import ParamSpec, make_param
from charm_models.parallel.remat import MATMUL

INITIAL_STDDEV = 0.02


def gather_tokens(x: Array, parallel: Parallelism, context: Context) -> Array:
    """``[B/d, T/(s·t), D] -> [B/d, T/s, D]``, in the compute dtype."""
    x = x.astype(parallel.dtype)
    if parallel.size("tensor") == 1 or context.decoding:
        return x
    return lax.all_gather(x, "tensor", axis=1, tiled=True)


class Projection(nnx.Module):
    """A linear layer with an optional bias and LoRA adapter. The kernel's first ``input_axes`` axes
    are contracted with the input.
    """

    def __init__(
        self, kernel: ParamSpec, input_axes: int, bias: bool, parallel: Parallelism, rngs: nnx.Rngs
    ) -> None:
        self.parallel, self.input_axes = parallel, input_axes
        self.kernel = make_param(kernel, parallel, rngs)
        vector = ParamSpec("vector", kernel.axes[input_axes:], kernel.config)
        self.bias = make_param(vector, parallel, rngs) if bias else None
        self.lora: nnx.LoRA | None = nnx.data(None)
        self.lora_scale = 1.0

    def _product(self, x: Array, dtype: DTypeLike) -> Array:
        y = jnp.matmul(x, self.kernel[...].reshape(x.shape[-1], -1), preferred_element_type=dtype)
        if self.lora is None:
            return y
        change = self.lora(x).astype(dtype)
        return y + (change if self.lora_scale == 1 else self.lora_scale * change)

    def _with_bias(self, y: Array) -> Array:
        if self.bias is not None:  # In float32, in which its gradient is then summed.
            y = y.astype(jnp.float32)
            y += per_channel(self.bias[...].ravel(), y)
        return checkpoint_name(y.astype(self.parallel.dtype), MATMUL)


class ColumnParallel(Projection):
    """``[B/d, T/s, D] -> [B/d, T/s, F/t]``: into this device's heads or hidden units."""

    def __init__(
        self,
        config: ModelConfig,
        axes: tuple[str, ...],
        bias: bool,
        parallel: Parallelism,
        rngs: nnx.Rngs,
    ) -> None:
        kernel = ParamSpec("matrix", ("width", *axes), config, INITIAL_STDDEV)
        super().__init__(kernel, 1, bias, parallel, rngs)

    def __call__(self, x: Array) -> Array:
        return self._with_bias(self._product(x, self.parallel.dtype))


class RowParallel(Projection):
    """``[B/d, T/s, F/t] -> [B/d, T/(s·t), D]``: a partial product, then a reduce-scatter."""

    def __init__(
        self,
        config: ModelConfig,
        axes: tuple[str, ...],
        bias: bool,
        parallel: Parallelism,
        rngs: nnx.Rngs,
    ) -> None:
        # What writes to the residual stream shrinks with depth, as in GPT-2.
        stddev = INITIAL_STDDEV / math.sqrt(2 * config.layers)
        kernel = ParamSpec("matrix", (*axes, "width"), config, stddev)
        super().__init__(kernel, len(axes), bias, parallel, rngs)

    def __call__(self, x: Array, context: Context) -> Array:
        parallel = self.parallel
        if parallel.size("tensor") == 1:
            return self._with_bias(self._product(x, parallel.dtype))
        partial = self._product(x, parallel.partial_dtype or parallel.dtype)
        if context.decoding:
            return self._with_bias(lax.psum(partial, "tensor"))
        return self._with_bias(lax.psum_scatter(partial, "tensor", scatter_dimension=1, tiled=True))
