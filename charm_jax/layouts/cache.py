"""The part of `charm_jax.write_cache` that runs inside ``shard_map``: writes new tokens into the
slots of a sharded KV cache that hold their positions."""

from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from charm_jax._base import overlap
from charm_jax._base.overlap import shard_coordinates
from charm_jax.layouts.order import holder_of, position_at, positions, tokens_before


@dataclass(frozen=True)
class CacheWrite:
    layout: str
    axis: int  # Of the update's tokens.
    names: tuple[str, ...]
    whole_update: bool  # Every device has all of it, rather than a shard.
    known_position: int | None

    def __call__(self, cache: Array, update: Array, position: Array, *layer: Array) -> Array:
        shards, shard = shard_coordinates(self.names)
        count, slots = update.shape[self.axis], cache.shape[self.axis + len(layer)]
        if self.whole_update or shards == 1:
            order = positions(count, self.layout, shards) if count > 1 else [0]
            arrivals = [(update, jnp.asarray(order, jnp.int32))]
        else:
            arrivals = []
            for distance, route in self._routes(shards, count, slots):
                (part,) = (
                    overlap.permute_together([update], [route], self.names)
                    if distance
                    else [update]
                )
                source, slot = (shard - distance) % shards, jnp.arange(count, dtype=jnp.int32)
                arrivals.append((part, position_at(self.layout, source, shards, count, slot)))
        first = position.clip(-shards * count, shards * slots)[..., None]
        for part, offsets in arrivals:
            where = first + lax.expand_dims(offsets, range(position.ndim))
            slot, after = (
                tokens_before(self.layout, shard, shards, slots, p) for p in (where, where + 1)
            )
            past_the_end = slots + lax.broadcasted_iota(jnp.int32, where.shape, position.ndim)
            cache = self._scatter(cache, part, jnp.where(after > slot, slot, past_the_end), layer)
        return cache

    def _routes(self, shards: int, count: int, slots: int) -> list[tuple[int, overlap.Pairs]]:
        """The permutes that bring each device its tokens of a sharded update, as (distance round
        the ring, pairs). If the position is known, only the shards that have tokens to send take
        part."""
        wanted = np.ones((shards, shards), bool)
        if self.known_position is not None:
            source = np.arange(shards)[:, None]
            where = self.known_position + position_at(
                self.layout, source, shards, count, np.arange(count)
            )
            wanted[:] = False
            wanted[(holder_of(self.layout, shards, slots, where) - source) % shards, source] = True
        if not overlap.is_mesh_axis(self.names):  # vmap takes only whole permutations.
            wanted |= wanted.any(1, keepdims=True)
        return [
            (distance, [(i, (i + distance) % shards) for i in np.flatnonzero(row).tolist()])
            for distance, row in enumerate(wanted)
            if row.any()
        ]

    def _scatter(
        self, cache: Array, update: Array, slots: Array, layer: tuple[Array, ...]
    ) -> Array:
        """Writes the update's tokens to ``slots``, ``[tokens]`` or ``[B, tokens]``. A token whose
        slot is past the end is dropped."""
        by_row = (0,) * (slots.ndim - 1)
        indexed = (0,) * len(layer) + (self.axis + len(layer),)
        numbers = lax.ScatterDimensionNumbers(
            tuple(i for i in range(update.ndim) if i not in (*by_row, self.axis)),
            indexed,
            indexed,
            operand_batching_dims=(len(layer),) * len(by_row),
            scatter_indices_batching_dims=by_row,
        )
        indices = jnp.stack(jnp.broadcast_arrays(*layer, slots), -1)
        return lax.scatter(cache, indices, update, numbers, unique_indices=True, mode="drop")
