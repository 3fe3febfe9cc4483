"""Applies a call's mask to the tokens of one tile."""

from jax import Array

from charm_jax.kernels.interface import KernelConfig, TileArrays
from charm_jax.masks.rule import TokenValues
from charm_jax.masks.terms import Inputs


def is_masked(tile: TileArrays, config: KernelConfig) -> bool:
    return config.mask.hides or tile.queries.valid is not None or tile.keys.valid is not None


def visible(tile: TileArrays, config: KernelConfig) -> Array:
    """bool ``[B or 1, T or 1, S or 1]``: whether each query sees each key. A dense mask is not
    applied."""
    seen = config.mask.visible(_inputs(tile))
    if tile.queries.valid is not None:
        seen &= tile.queries.valid[:, :, None]
    if tile.keys.valid is not None:
        seen &= tile.keys.valid[:, None, :]
    return seen


def token_values(tile: TileArrays, config: KernelConfig) -> TokenValues:
    return config.mask.token_values(_inputs(tile), (tile.queries.valid, tile.keys.valid))


def _inputs(tile: TileArrays) -> Inputs:
    rows, columns = tile.queries, tile.keys
    return Inputs(
        rows.positions, columns.positions, rows.data, columns.data, tile.row_data, tile.tables
    )
