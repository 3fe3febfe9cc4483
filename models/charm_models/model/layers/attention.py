"""Causal self-attention over a sharded sequence."""

import functools
from typing import Unpack

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array, lax
from jax.sharding import PartitionSpec as P

import charm_jax
from charm_models.model import rotary
from charm_models.model.config import LayerKind, ModelConfig
from charm_models.model.layers.base import Layer, sharded
from charm_models.model.layers.cache import CACHE_LAYOUT, CacheShape
from charm_models.model.layers.context import Context
from charm_models.model.layers.norm import Norm
from charm_models.model.layers.projections import ColumnParallel, RowParallel, gather_tokens
from charm_models.model.layers.tiling import in_head_groups
from charm_models.parallel.parallelism import LayerKeywords, Parallelism
from charm_models.parallel.tensor import local_size

NO_WINDOW = 2**30


class Attention(Layer):
    """``[B, T, D] -> [B, T, D]``, with tokens split over ``seq`` and heads over ``tensor``."""

    def __init__(
        self, config: ModelConfig, *, rngs: nnx.Rngs, **options: Unpack[LayerKeywords]
    ) -> None:
        super().__init__(config, **options)
        features, parallel = config.features, self.parallel
        heads, kv_heads = ("heads", "head_dim"), ("kv_heads", "head_dim")
        bias = features.biases or features.qkv_biases
        self.query = ColumnParallel(config, ("heads", "query_dim"), bias, parallel, rngs)
        self.key = ColumnParallel(config, kv_heads, bias, parallel, rngs)
        self.value = ColumnParallel(config, kv_heads, bias, parallel, rngs)
        self.out = RowParallel(config, heads, features.biases, parallel, rngs)
        if features.qk_norm:
            self.query_norm = Norm(config, over="head_dim", rngs=rngs, **options)
            self.key_norm = Norm(config, over="head_dim", rngs=rngs, **options)

    @sharded
    @in_head_groups
    def __call__(self, x: Array, context: Context) -> Array:
        x = gather_tokens(x, self.parallel, context)
        rows, length, _ = x.shape
        query = self.query(x).reshape(rows, length, -1, self.config.query_dim)
        key, value = (
            project(x).reshape(rows, length, -1, self.config.head_dim)
            for project in (self.key, self.value)
        )
        gate = None
        if self.config.features.gated_attention:
            query, gate = jnp.split(query, 2, -1)
        if self.config.features.qk_norm:
            query, key = self.query_norm(query), self.key_norm(key)
        if not self.config.features.learned_positions:
            query, key = self._rotated(query, key, context)
        if context.cache:
            self._write_cache(key, value, context)
        if context.decoding:
            attended = self._attend_to_cache(query, context)
        else:
            attended = self._attend(query, key, value, context)
        if gate is not None:
            opening = jax.nn.sigmoid(gate.astype(jnp.float32))
            attended = (attended.astype(jnp.float32) * opening).astype(attended.dtype)
        return self.out(attended.reshape(rows, length, -1), context)

    @staticmethod
    def cache_shapes(
        config: ModelConfig, parallel: Parallelism, rows: int, capacity: int
    ) -> dict[str, CacheShape]:
        """One layer's KV cache, ``[B, S/s, K/t, H]`` twice.

        It is striped: position p is slot p // s of shard p % s. Every shard then holds an equal
        part of the keys at any length, and a prompt in striped order fills it without moving a key.
        """
        heads = local_size(config, parallel, "kv_heads")
        shape = rows, capacity // parallel.size("seq"), heads, config.head_dim
        spec = P(None, parallel.axes("seq") or None, parallel.axes("tensor") or None)
        return dict.fromkeys(("keys", "values"), CacheShape(shape, parallel.dtype, spec))

    def _write_cache(self, key: Array, value: Array, context: Context) -> None:
        assert context.cache is not None and context.positions is not None
        for name, new in {"keys": key, "values": value}.items():
            written = charm_jax.write_cache(
                context.cache.read(name),
                new,
                context.positions[:, 0] if context.decoding else 0,
                layer=context.layer,
                layout=CACHE_LAYOUT,
                axis_name=self.parallel.axes("seq"),
                replicated_update=context.decoding,
            )
            context.cache.write(name, written)

    def _attend(self, query: Array, key: Array, value: Array, context: Context) -> Array:
        parallel = self.parallel

        def attend(kind: LayerKind) -> Array:
            windows_left = [kind.window - 1] if kind.window else []
            if context.segment_ids is not None and parallel.packed_window is not None:
                windows_left.append(parallel.packed_window)
            return charm_jax.shard_attention(
                query,
                key,
                value,
                scale=self._scale(kind),
                is_causal=True,
                local_window_size=(min(windows_left), 0) if windows_left else None,
                segment_ids=context.segment_ids,
                layout=context.layout,
                axis_name=parallel.axes("seq"),
                schedule=parallel.schedule,
                topology=parallel.topology,
                implementation=parallel.implementation,
            )

        # Each kind is a branch, since only a static window spares the transfers outside it.
        kinds = self.config.layer_kinds
        distinct = list(dict.fromkeys(kinds))
        if len(distinct) == 1:
            return attend(kinds[0])
        branch = _for_this_layer([distinct.index(kind) for kind in kinds], context)
        return lax.switch(branch, [functools.partial(attend, kind) for kind in distinct])

    def _attend_to_cache(self, query: Array, context: Context) -> Array:
        """Attention of one new token a row to the KV cache.

        No key travels between devices here, so a static window would save nothing. A traced one
        spares the GPU a wait at a branch.
        """
        assert context.cache is not None and context.positions is not None
        kinds, mask = self.config.layer_kinds, None
        if any(kind.window for kind in kinds):
            left = _for_this_layer([(kind.window or NO_WINDOW) - 1 for kind in kinds], context)
            mask = charm_jax.masks.window(left)
        keys, values = (context.cache.read(name)[context.layer] for name in ("keys", "values"))
        scales = [self._scale(kind) for kind in kinds]
        return charm_jax.shard_attention(
            query,
            keys,
            values,
            mask=mask,
            scale=scales[0] if len(set(scales)) == 1 else _for_this_layer(scales, context),
            is_causal=True,
            query_offset=context.positions[:, 0],
            replicated_queries=True,
            layout=context.layout,
            axis_name=self.parallel.axes("seq"),
            topology=self.parallel.topology,
            implementation=self.parallel.implementation,
        )

    def _scale(self, kind: LayerKind) -> float:
        scale = self.config.attention_scale or self.config.head_dim**-0.5
        is_all_rotated = kind.rotary and kind.rotary.channels == self.config.head_dim
        return scale * (kind.rotary.logit_scale if kind.rotary and is_all_rotated else 1)

    def _rotated(self, query: Array, key: Array, context: Context) -> tuple[Array, Array]:
        """Applies RoPE to the first ``rotary_dim`` channels of each head."""
        rotate, channels = self._rotation(query.shape[1], context), self.config.rotary_dim
        if channels == self.config.head_dim:
            return rotate(query), rotate(key)

        def partly(x: Array, scale: Array | float) -> Array:
            rotated = scale * rotate(x[..., :channels].astype(jnp.float32))
            return jnp.concatenate([rotated.astype(x.dtype), x[..., channels:]], -1)

        # YaRN scales only the rotated channels, so attention's own scale can't carry it.
        scales = [kind.rotary.logit_scale for kind in self.config.layer_kinds if kind.rotary]
        return partly(query, _for_this_layer(scales, context).astype(jnp.float32)), partly(key, 1.0)

    def _rotation(self, length: int, context: Context) -> rotary.Rotation:
        settings = [kind.rotary for kind in self.config.layer_kinds if kind.rotary]
        if context.rotation and set(settings) == {context.rotation[0]}:
            return context.rotation[1]
        positions = context.positions
        if positions is None:
            shards = self.parallel.size("seq")
            order = jnp.asarray(charm_jax.positions(length * shards, context.layout, shards))
            positions = order.reshape(shards, 1, length)[lax.axis_index(self.parallel.axes("seq"))]
        frequencies = _for_this_layer([each.frequencies() for each in settings], context)
        return rotary.rotation(positions, frequencies)


def _for_this_layer(pattern: list[int] | list[float] | list[np.ndarray], context: Context) -> Array:
    """The current layer's entry in a pattern that repeats over the layers."""
    return jnp.asarray(np.array(pattern))[context.layer % len(pattern)]
