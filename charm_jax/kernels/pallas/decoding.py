"""Flash decoding: a few queries against many keys, where the time goes into reading each key once.

All the query heads of one key head become rows of one block, so that they share its loads. The keys
are split among several thread blocks, each with a copy of those rows, and XLA merges their
partials.
"""

import functools
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from charm_jax._base.compat.mosaic import Ref, gpu_load
from charm_jax.kernels.blocks import classify
from charm_jax.kernels.interface import (
    KernelConfig,
    Partial,
    TileArrays,
    finite_base,
    merge,
    normalised,
)
from charm_jax.kernels.pallas import operands, table_bits, work_lists
from charm_jax.kernels.pallas.flash_kernel import FlashKernel, Result, scalars
from charm_jax.kernels.pallas.scores import MATRIX, PER_ROW, ScoreBlock, broadcast, token_vectors
from charm_jax.kernels.pallas.tuning import WARPGROUP_ROWS, Blocks
from charm_jax.kernels.pallas.work_tile import KernelInputs
from charm_jax.masks.operations import HIGHEST

# Enough thread blocks that unequal lengths even out, while each has enough keys to outweigh the
# partial result that it writes.
THREAD_BLOCKS, FEWEST_KEYS = 512, 512


def decode(
    kernel_type: type[FlashKernel],
    tile: TileArrays,
    config: KernelConfig,
    earlier: Sequence[Partial],
    blocks: Blocks,
    interpret: bool,
) -> Partial:
    batch, queries, heads, _ = tile.query.shape
    _, keys, key_heads, value_size = tile.value.shape
    tile = operands.with_unseen_keys_invalid(tile, config)
    if queries > 1:
        tile = operands.confine_forward(tile, config)
    if blocks.columns < WARPGROUP_ROWS:  # too narrow for `clear_unseen_values`
        tile = operands.without_invalid(tile)
    padded = operands.pad_tile(tile, 1, blocks.columns)
    if kernel_type.reads_past_ends and not interpret:  # which saves a copy of the cache
        key, value = (operands.pad_matrix(x, 8) for x in tile[1:3])
        padded = padded._replace(key=key, value=value)

    group = heads // key_heads
    row_blocks = -(-group * queries // blocks.rows)
    wanted = THREAD_BLOCKS // (batch * key_heads * row_blocks)
    splits = max(1, min(wanted, keys // FEWEST_KEYS))

    def as_rows(x: Array) -> Array:
        """``[B, N or 1, T, ...] -> [B, K or 1, rows, ...]``."""
        grouped = x.reshape(len(x), min(x.shape[1], key_heads), -1, *x.shape[2:])
        whole = jnp.broadcast_to(grouped, (*grouped.shape[:2], group, *grouped.shape[3:]))
        rows = operands.pad_axis(whole.reshape(*whole.shape[:2], -1, *x.shape[3:]), 2, blocks.rows)
        return jnp.concatenate([rows] * splits, 2)

    def of_splits(x: Array) -> Array:
        """``[B, K, rows, ...] -> [splits, B, N, T, ...]``."""
        parts = x.reshape(batch, key_heads, splits, -1, *x.shape[3:])[:, :, :, : group * queries]
        return jnp.moveaxis(parts, 2, 0).reshape(splits, batch, heads, queries, *x.shape[3:])

    of_queries, of_keys = token_vectors(padded, config, rows_are_keys=False)
    if tile.slopes is not None:
        of_queries["slope"] = jnp.broadcast_to(tile.slopes[:, None], (1, heads, queries))
    query = as_rows(padded.query.swapaxes(1, 2)).swapaxes(1, 2)
    inputs = KernelInputs(
        {"query": query, **{name: as_rows(x) for name, x in of_queries.items()}},
        ({"key": padded.key, **of_keys}, {"value": padded.value}),
        _work_lists(padded, config, blocks.columns, splits, row_blocks),
        scalars(tile._replace(slopes=None)),
    )
    inputs = table_bits.added_for_decoding(
        inputs, padded, config, blocks, lambda x: as_rows(x)[:, :, : row_blocks * blocks.rows]
    )
    results = {"out": Result(padded.value.shape[-1]), "lse": Result(None)}
    found = kernel_type("charm_decoding", config, blocks, key_heads, results, interpret)(inputs, [])
    out, lse = of_splits(found["out"].swapaxes(1, 2))[..., :value_size], of_splits(found["lse"])
    return functools.reduce(merge, earlier, _merge_splits(out, lse))


def _work_lists(
    tile: TileArrays, config: KernelConfig, columns: int, splits: int, row_blocks: int
) -> Array:
    """Key blocks go to the splits round-robin, so a KV cache that is mostly empty splits evenly."""
    some, every = (
        x.reshape(len(x), min(x.shape[1], tile.key.shape[2]), -1, x.shape[3])  # by key head
        for x in classify(tile, config, (tile.query.shape[1], columns))
    )
    some, every = some.any(2, keepdims=True), every.all(2, keepdims=True)
    split = jnp.arange(splits * row_blocks)[:, None] // row_blocks
    return work_lists.from_block_mask(
        some & (jnp.arange(some.shape[3]) % splits == split), every, by_length=False
    )


def _merge_splits(out: Array, lse: Array) -> Partial:
    peak = lse.max(0)
    mass = jnp.exp(lse - finite_base(peak))
    return normalised((mass[..., None] * out).sum(0).swapaxes(1, 2), peak, mass.sum(0), split=False)


def clear_unseen_values(block: ScoreBlock, values: Ref) -> None:
    """Zeroes the values of hidden keys, in shared memory.

    Slots past a cache's end may hold NaN, and zero times NaN is NaN.
    """
    keys, size = values.shape
    if keys < WARPGROUP_ROWS:
        return
    seen = broadcast(gpu_load(block.columns["key_position"], PER_ROW), (keys, 64)) != HIGHEST
    for start in range(0, size, 64):  # in strips, for the registers' sake
        strip = values.at[:, pl.ds(start, 64)]
        matrix = gpu_load(strip, MATRIX)
        strip[...] = jnp.where(seen, matrix, jnp.zeros_like(matrix))
