"""The part of `charm_jax.shift` that runs inside ``shard_map``: moves every token some positions
along, whatever the layout."""

import functools
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from charm_jax._base import overlap
from charm_jax._base.overlap import shard_coordinates
from charm_jax.layouts.order import position_at, reverses, run_length
from charm_jax.plans.plan import ppermute_pairs


@dataclass(frozen=True)
class Shift:
    by: int
    layout: str
    axis: int
    names: tuple[str, ...]

    def __call__(self, x: Array, fill: Array, *ids: Array) -> Array:
        shards, shard = shard_coordinates(self.names)
        tokens = x.shape[self.axis]
        by = max(-shards * tokens, min(self.by, shards * tokens))
        slots = lax.broadcasted_iota(jnp.int32, x.shape[: self.axis + 1], self.axis)
        where = position_at(self.layout, shard, shards, tokens, slots)
        found = where >= by if by >= 0 else where < shards * tokens + by
        roll = functools.partial(_roll, by=by, layout=self.layout, axis=self.axis, names=self.names)
        for each in ids:
            found &= roll(each) == each
        return jnp.where(lax.expand_dims(found, range(found.ndim, x.ndim)), roll(x), fill)


def _roll(x: Array, by: int, layout: str, axis: int, names: tuple[str, ...]) -> Array:
    """``jnp.roll`` of the whole sequence in natural order. Only tokens that change device travel.

    After the roll, each run of tokens is the end of one old run followed by the start of the next,
    so it arrives in two parts. In zigzag and snake, any two rounds give a shard one run of even
    index and one of odd. The even runs and the odd ones therefore each move by a permutation of
    their own.
    """
    (shards, shard), tokens = shard_coordinates(names), x.shape[axis]
    if shards == 1:
        return jnp.roll(x, by, axis)
    run = run_length(layout, tokens)
    parities = 2 if reverses(layout) else 1
    # `held[parity, shard]` is a shard's first run of that parity, and `holder` the inverse.
    held = position_at(
        layout, np.arange(shards), shards, tokens, run * np.arange(parities)[:, None]
    )
    held = np.take_along_axis(held // run, np.argsort(held // run % parities, 0), 0)
    holder = np.argsort(held.ravel()) % shards

    def evens_first(runs: Array) -> Array:
        return runs if parities == 1 else jnp.where(shard % 2 == 1, jnp.flip(runs, axis + 1), runs)

    runs = evens_first(x.reshape(*x.shape[:axis], -1, parities, run, *x.shape[axis + 1 :]))
    far, near = divmod(by, run)
    parts, senders, laps = [], [], []
    for parity in range(parities):
        for behind, start, stop in [(far + 1, run - near, run), (far, 0, run - near)][not near :]:
            lap, source = np.divmod(held[parity] - behind, parities * shards)
            of_parity = lax.index_in_dim(
                runs, (parity - behind) % parities, axis + 1, keepdims=False
            )
            parts.append(lax.slice_in_dim(of_parity, start, stop, axis=axis + 1))
            senders.append(holder[source])
            laps.append(-lap % runs.shape[axis])

    away = [i for i, sender in enumerate(senders) if (sender != np.arange(shards)).any()]
    routes = [ppermute_pairs(senders[i]) for i in away]
    arrived = overlap.permute_together([parts[i] for i in away], routes, names)
    for i, part in zip(away, arrived, strict=True):
        parts[i] = part
    parts = [
        jnp.roll(part, jnp.asarray(lap, jnp.int32)[shard], axis) if lap.any() else part
        for part, lap in zip(parts, laps, strict=True)
    ]
    return evens_first(jnp.concatenate(parts, axis + 1).reshape(runs.shape)).reshape(x.shape)
