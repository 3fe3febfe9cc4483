"""Runs a whole sharded plan on one device, with ``vmap`` standing in for the mesh."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from charm_jax.attention import shard_attention


def on_one_device(query: Array, key: Array, value: Array, *, shards: int, **options: Any) -> Any:
    """`dot_product_attention` as ``shards`` devices would compute it. No option is sharded."""

    def split(x: Array) -> Array:
        return jnp.reshape(x, (x.shape[0], shards, -1, *x.shape[2:]))

    attend = jax.vmap(
        lambda *arrays: shard_attention(*arrays, axis_name="shard", **options),
        in_axes=1,
        out_axes=1,
        axis_name="shard",
    )
    outputs = attend(split(query), split(key), split(value))
    return jax.tree.map(lambda x: x.reshape(x.shape[0], -1, *x.shape[3:]), outputs)
