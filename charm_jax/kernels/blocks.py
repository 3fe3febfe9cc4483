"""Applies a call's mask to the tokens of one tile."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from charm_jax.kernels import table_runs
from charm_jax.kernels.interface import KernelConfig, TileArrays
from charm_jax.masks import block_table
from charm_jax.masks.bounds import Bounds
from charm_jax.masks.rule import TokenValues
from charm_jax.masks.terms import Inputs, Term


def is_masked(tile: TileArrays, config: KernelConfig) -> bool:
    return config.mask.hides or tile.queries.valid is not None or tile.keys.valid is not None


def visible(tile: TileArrays, config: KernelConfig) -> Array:
    """bool ``[B or 1, N or 1, T or 1, S or 1]``: whether each query sees each key. A dense mask is
    not applied."""
    seen = config.mask.visible(_inputs(tile))
    if tile.queries.valid is not None:
        seen &= tile.queries.valid[:, None, :, None]
    if tile.keys.valid is not None:
        seen &= tile.keys.valid[:, None, None, :]
    return seen


def token_values(tile: TileArrays, config: KernelConfig) -> TokenValues:
    return config.mask.token_values(_inputs(tile), (tile.queries.valid, tile.keys.valid))


def classify(tile: TileArrays, config: KernelConfig, block: tuple[int, int]) -> tuple[Any, Any]:
    """In which blocks of (queries, keys) ``some`` pair may be visible, and in which ``every`` one
    is: each bool ``[B or 1, N or 1, query blocks, key blocks]``. See `TokenValues.classify`."""

    def bounds(lookup: Term) -> Bounds:
        counts = table_runs.run_counts(lookup, config.spacing, block)
        kept = read_table(tile, lookup, block, counts).kept.swapaxes(0, 1)
        return Bounds(kept.all((3, 5)), kept.any((3, 5)))

    lookups = {lookup: bounds(lookup) for lookup in config.mask.lookups}
    kinds = token_values(tile, config).classify(*block, lookups)
    some, every = (jnp.swapaxes(x, 0, 1) if lookups else x[:, None] for x in kinds)
    return some, every


def read_table(
    tile: TileArrays, lookup: Term, block: tuple[int, int], counts: tuple[int, int]
) -> table_runs.TableRuns:
    """A block-sparse table's entries for so many runs of queries and of keys in each block."""
    table = jnp.asarray(tile.block_tables[block_table.place_of(lookup)])
    positions = tile.queries.positions, tile.keys.positions
    return table_runs.read(lookup, table, positions, block, counts)


def varies_by_head(tile: TileArrays) -> bool:
    return any(table.shape[1] > 1 for table in tile.block_tables)


def _inputs(tile: TileArrays) -> Inputs:
    rows, columns = tile.queries, tile.keys
    return Inputs(
        rows.positions, columns.positions, rows.data, columns.data, tile.row_data, tile.tables
    )._replace(block_tables=tile.block_tables)
