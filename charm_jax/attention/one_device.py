"""Runs a whole sharded plan on one device, with ``vmap`` standing in for the mesh."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from charm_jax.attention.api import shard_attention


def on_one_device(query: Array, key: Array, value: Array, *, shards: int, **options: Any) -> Any:
    """`dot_product_attention` as ``shards`` devices would compute it.

    The lengths divide by ``shards``, segment ids have a batch axis, and a bias or a mask has all
    four axes.
    """

    def split(x: Array, axis: int = 1) -> Array:
        shape = (*x.shape[:axis], shards, -1, *x.shape[axis + 1 :])
        return jnp.moveaxis(jnp.reshape(x, shape), axis, 0)

    sharded = {"query": query, "key": key, "value": value}
    sharded = jax.tree.map(split, sharded | {"segment_ids": options.pop("segment_ids", None)})
    for name in ("bias", "mask"):
        if options.get(name) is not None and options[name].shape[2] > 1:
            sharded[name] = split(options.pop(name), 2)
    outputs = jax.vmap(
        lambda arrays: shard_attention(**arrays, axis_name="shard", **options),
        out_axes=1,
        axis_name="shard",
    )(sharded)
    return jax.tree.map(lambda x: x.reshape(x.shape[0], -1, *x.shape[3:]), outputs)
