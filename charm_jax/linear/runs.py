"""The runs of consecutive tokens that each shard holds, and their order in the sequence."""

from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from charm_jax._base import compat


@dataclass(frozen=True)
class Runs:
    """A shard holds one run in natural order, or two in zigzag order.

    A kernel takes each run for an example of its own, so a shard's arrays are *folded* from
    ``[B, T, ...]`` to ``[B * per_shard, T / per_shard, ...]``.
    """

    names: tuple[str, ...]  # The axes that shard the sequence.
    shards: int
    per_shard: int
    vmapped: tuple[tuple[str, int], ...] = ()  # The names that `vmap` binds, with their sizes.

    @property
    def count(self) -> int:
        return self.shards * self.per_shard

    def bound(self) -> AbstractContextManager[Any]:
        """Lets a custom VJP's backward pass use the axes."""
        return compat.vmapped_axes(dict(self.vmapped))

    def fold(self, x: Array) -> Array:
        return x.reshape(len(x) * self.per_shard, -1, *x.shape[2:])

    def unfold(self, x: Array) -> Array:
        return x.reshape(len(x) // self.per_shard, -1, *x.shape[2:])

    def places(self, batch: int) -> Array:
        """``[batch * per_shard]``: how many runs come before each of this shard's."""
        shard = lax.axis_index(self.names) if self.shards > 1 else 0
        own = jnp.stack([shard, self.count - 1 - shard][: self.per_shard])
        return jnp.tile(own, batch)

    def in_order(self, x: Array) -> Array:
        """``[shards, per_shard, ...] -> [count, ...]``, in the sequence's order."""
        return x[:, 0] if self.per_shard == 1 else jnp.concatenate([x[:, 0], x[::-1, 1]])

    def by_shard(self, x: Array) -> Array:
        """The inverse of `in_order`."""
        if self.per_shard == 1:
            return x[:, None]
        return jnp.stack([x[: self.shards], x[self.shards :][::-1]], 1)
