"""Gated DeltaNet, the recurrent layer of Qwen3.5, over a sharded sequence."""

from typing import ClassVar, Literal, Unpack

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array, lax
from jax.sharding import PartitionSpec as P
from jax.typing import ArrayLike

import charm_jax
from charm_models.model.config import ModelConfig
from charm_models.model.layers import convolution
from charm_models.model.layers.base import Layer, sharded
from charm_models.model.layers.cache import CacheShape
from charm_models.model.layers.context import Context
from charm_models.model.layers.norm import per_channel
from charm_models.model.layers.projections import ColumnParallel, RowParallel, gather_tokens
from charm_models.model.layers.tiling import in_head_groups
from charm_models.parallel.parallelism import LayerKeywords, Parallelism
from charm_models.parallel.params import ParamSpec, make_param
from charm_models.parallel.tensor import local_size

UNIT_EPSILON = 1e-6  # Under the square root that gives queries and keys a length of 1.


class LinearAttention(Layer):
    """``[B, T, D] -> [B, T, D]``, with tokens split over ``seq`` and heads over ``tensor``.

    Queries, keys and values pass through a short causal convolution, and then the gated delta rule
    of `charm_jax.linear_attention`. Each head's result is normalised and gated. A head's log-decay
    is ``-exp(log_rate) * softplus(decay(x) + step_bias)``, as in Mamba-2.
    """

    KEY_HEADS = "linear_key_heads"
    HEAD_AXES: ClassVar = {"conv": 1, "log_rate": 0, "step_bias": 0, "output_scale": None}

    def __init__(
        self, config: ModelConfig, *, rngs: nnx.Rngs, **options: Unpack[LayerKeywords]
    ) -> None:
        super().__init__(config, **options)
        parallel, heads = self.parallel, ("linear_heads",)
        # A key head's query, key and values lie side by side, for `tensor` to split together.
        qkv, values = ("linear_key_heads", "linear_qkv_dim"), (*heads, "linear_value_dim")
        self.qkv = ColumnParallel(config, qkv, False, parallel, rngs)
        self.output_gate = ColumnParallel(config, values, False, parallel, rngs)
        self.beta = ColumnParallel(config, heads, False, parallel, rngs)
        self.decay = ColumnParallel(config, heads, False, parallel, rngs)
        self.readout = RowParallel(config, values, False, parallel, rngs)
        taps = ParamSpec("vector", ("conv_size", *qkv), config, (3 * config.conv_size) ** -0.5)
        self.conv = make_param(taps, parallel, rngs)

        def vector(axes: tuple[str, ...], fill: ArrayLike) -> nnx.Param:
            return make_param(ParamSpec("vector", axes, config), parallel, rngs, fill)

        # Mamba-2's ranges, which give the heads memories of between one token and a thousand.
        steps = np.geomspace(1e-3, 1e-1, config.linear_heads)
        self.log_rate = vector(heads, np.log(np.linspace(1, 16, config.linear_heads)))
        self.step_bias = vector(heads, np.log(np.expm1(steps)))
        self.output_scale = vector(("linear_value_dim",), 1)

    @sharded
    @in_head_groups
    def __call__(self, x: Array, context: Context) -> Array:
        x = gather_tokens(x, self.parallel, context)
        rows, length, _ = x.shape
        query, key, value = self._heads(self._convolved(self.qkv(x), context))
        beta = jax.nn.sigmoid(self.beta(x).astype(jnp.float32))
        step = jax.nn.softplus(
            self.decay(x).astype(jnp.float32) + per_channel(self.step_bias[...], beta)
        )
        log_decay = -per_channel(jnp.exp(self.log_rate[...]), step) * step
        mixed = self._recur(query, key, value, log_decay, beta, context).astype(jnp.float32)
        mixed *= lax.rsqrt(jnp.square(mixed).mean(-1, keepdims=True) + self.config.norm_epsilon)
        mixed *= per_channel(self.output_scale[...], mixed)
        gate = jax.nn.silu(self.output_gate(x).astype(jnp.float32))
        return self.readout((mixed.reshape(rows, length, -1) * gate).astype(x.dtype), context)

    @staticmethod
    def cache_shapes(
        config: ModelConfig, parallel: Parallelism, rows: int, capacity: int
    ) -> dict[str, CacheShape]:
        """One layer's recurrent state, ``[B, N/t, H, V]``, and its convolution's latest inputs.
        Neither grows with ``capacity``, and every shard of the sequence has all of both."""
        tensor = parallel.axes("tensor") or None
        heads = local_size(config, parallel, "linear_heads")
        channels = local_size(config, parallel, "linear_key_heads") * config.linear_qkv_dim
        state = rows, heads, config.linear_key_dim, config.linear_value_dim
        inputs = rows, config.conv_size, channels
        return {
            "states": CacheShape(state, jnp.float32, P(None, tensor)),
            "conv_inputs": CacheShape(inputs, parallel.dtype, P(None, None, tensor)),
        }

    def _convolved(self, x: Array, context: Context) -> Array:
        """The convolution of ``[B/d, T/s, C/t]`` and its activation, in float32."""
        size, axes, cache = self.config.conv_size, self.parallel.axes("seq"), context.cache
        if cache and context.decoding:
            inputs = jnp.concatenate([cache.read("conv_inputs")[context.layer][:, 1:], x], 1)
            window = jnp.split(inputs, size, 1)
        else:
            window = convolution.window(x, size, context, axes)
            inputs = convolution.last_tokens(x, size, context, axes) if cache else x
        if cache:
            cache.write("conv_inputs", cache.read("conv_inputs").at[context.layer].set(inputs))
        return jax.nn.silu(convolution.weighted_sum(window, self.conv[...].reshape(size, -1)))

    def _heads(self, x: Array) -> tuple[Array, Array, Array]:
        """Queries and keys of unit length, and values, in the compute dtype."""
        config, dtype = self.config, self.parallel.dtype
        x = x.reshape(*x.shape[:2], -1, config.linear_qkv_dim)
        *pair, value = jnp.split(x, [config.linear_key_dim, 2 * config.linear_key_dim], -1)
        query, key = (
            (y * lax.rsqrt(jnp.square(y).sum(-1, keepdims=True) + UNIT_EPSILON)).astype(dtype)
            for y in pair
        )
        return query, key, value.reshape(*x.shape[:2], -1, config.linear_value_dim).astype(dtype)

    def _recur(
        self,
        query: Array,
        key: Array,
        value: Array,
        log_decay: Array,
        beta: Array,
        context: Context,
    ) -> Array:
        cache, arrays = context.cache, (query, key, value)
        if cache and context.decoding:
            # One token a row leaves a chunked kernel nothing to gain.
            out, state = charm_jax.linear_attention(
                *arrays,
                log_decay,
                beta,
                initial_state=cache.read("states")[context.layer],
                return_state=True,
                implementation="xla",
                axis_name=(),
            )
        elif cache:
            assert context.positions is not None and cache.lengths is not None
            # With no decay and a beta of 0, the tokens past a row's length leave its state alone.
            counts = (context.positions < cache.lengths[:, None])[..., None]
            out, state = charm_jax.linear_attention(
                *arrays,
                jnp.where(counts, log_decay, 0),
                jnp.where(counts, beta, 0),
                return_state=True,
                implementation=self._implementation,
                layout=context.layout,
                axis_name=self.parallel.axes("seq"),
            )
        else:
            return charm_jax.linear_attention(
                *arrays,
                log_decay,
                beta,
                segment_ids=context.segment_ids,
                implementation=self._implementation,
                layout=context.layout,
                axis_name=self.parallel.axes("seq"),
            )
        cache.write("states", cache.read("states").at[context.layer].set(state))
        return out

    @property
    def _implementation(self) -> Literal["xla"] | None:
        """The model's option names one of softmax attention's kernels. Only plain XLA serves both
        operators at any shape; beside any other, this one picks its fastest."""
        return "xla" if self.parallel.implementation == "xla" else None
