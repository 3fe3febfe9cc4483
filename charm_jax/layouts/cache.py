"""Inside ``shard_map``: writes tokens into the slots that hold their positions."""

from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from charm_jax._base import overlap
from charm_jax._base.overlap import shard_coordinates
from charm_jax.layouts.order import held_before, holder_of, position_at, positions


@dataclass(frozen=True)
class Write:
    layout: str
    axis: int  # Of the update's tokens.
    names: tuple[str, ...]
    whole_update: bool  # Every device has all of it, rather than a shard.
    known_position: int | None

    def __call__(self, cache: Array, update: Array, position: Array, *layer: Array) -> Array:
        shards, me = shard_coordinates(self.names)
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
                source, slot = (me - distance) % shards, jnp.arange(count, dtype=jnp.int32)
                arrivals.append((part, position_at(self.layout, source, shards, count, slot)))
        first = position.clip(-shards * count, shards * slots)[..., None]
        for part, ahead in arrivals:
            where = first + lax.expand_dims(ahead, range(position.ndim))
            slot, after = (
                held_before(self.layout, me, shards, slots, p) for p in (where, where + 1)
            )
            nowhere = slots + lax.broadcasted_iota(jnp.int32, where.shape, position.ndim)
            cache = self._scatter(cache, part, jnp.where(after > slot, slot, nowhere), layer)
        return cache

    def _routes(self, shards: int, count: int, slots: int) -> list[tuple[int, overlap.Pairs]]:
        """Each distance round the ring, and the shards of the update that have tokens for it."""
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
        """``slots`` is ``[tokens]`` or ``[B, tokens]``. Those past the end are dropped."""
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
