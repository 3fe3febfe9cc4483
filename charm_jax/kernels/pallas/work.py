"""Which blocks of a tile each thread block visits. Positions are traced, so XLA works it out."""

import jax.numpy as jnp
from jax import Array, lax

from charm_jax.kernels.blocks import classify, is_masked
from charm_jax.kernels.interface import Rules, Tile
from charm_jax.kernels.pallas.tuning import Blocks

# The entries of a work list.
ROW_BLOCK, BOUNDARY_COUNT, TOTAL_COUNT, COLUMN_BLOCKS = range(4)


def work_lists(tile: Tile, rules: Rules, blocks: Blocks, rows_are_keys: bool) -> Array | None:
    """int32 ``[B or 1, row blocks, 3 + column blocks]``, or ``None`` if nothing is masked.

    A list names its row block, counts the boundary blocks (those that need the mask) and all
    that are not empty, then names those: boundary blocks first. The longest lists come first,
    so that the short ones fill the GPU's last wave.
    """
    if not is_masked(tile.queries, tile.keys, rules):
        return None
    if rows_are_keys:
        kinds = classify(tile.queries, tile.keys, rules, blocks.columns, blocks.rows)
        some, every = (jnp.swapaxes(x, 1, 2) for x in kinds)
    else:
        some, every = classify(tile.queries, tile.keys, rules, blocks.rows, blocks.columns)
    boundary_count, total_count = (x.sum(-1, dtype=jnp.int32) for x in (some & ~every, some))
    columns = _order(jnp.where(some, every.astype(jnp.int32), 2))
    rows = _order(some.shape[-1] - total_count)[..., None]
    lists = jnp.concatenate([boundary_count[..., None], total_count[..., None], columns], -1)
    return jnp.concatenate([rows, jnp.take_along_axis(lists, rows, 1, mode="clip")], -1)


def _order(rank: Array) -> Array:
    """A stable argsort of small natural numbers along the last axis."""
    size = rank.shape[-1]
    keys = rank * size + jnp.arange(size, dtype=jnp.int32)
    return lax.rem(lax.sort(keys, is_stable=False), jnp.int32(size))
