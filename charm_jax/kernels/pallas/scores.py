"""Turns a block of dot products into logits, and gives its mask and its dropout, all in registers.

A kernel gets what it must know of each token, such as its position, its segment id or its dropout
noise, as named vectors. A block broadcasts the rows' vectors along one axis and the columns' along
the other, so the same code serves whether its rows are queries or keys.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from charm_jax._base.compat.mosaic import Ref, gpu_load
from charm_jax.kernels import dropout
from charm_jax.kernels.interface import KernelConfig, TileArrays
from charm_jax.kernels.pallas import mask, table_bits
from charm_jax.kernels.pallas.tile_scheduler import Index
from charm_jax.masks.terms import KEY, QUERY

LOG2_E = math.log2(math.e)

# A larger soft cap would magnify the rounding of `1 - 2 / (1 + e^2x)` near zero past 2^-15.
LARGEST_PLAIN_CAP = 64

MATRIX: Any = plgpu.Layout.WGMMA  # how registers hold a matrix, unless a kernel has another layout
PER_ROW = MATRIX.reduce(1)

Vectors = dict[str, Array]  # each [B or 1, heads or 1, tokens]


def token_vectors(
    tile: TileArrays, config: KernelConfig, rows_are_keys: bool
) -> tuple[Vectors, Vectors]:
    """The vectors that the mask, ALiBi and dropout read: the rows', and then the columns'."""
    of_queries, of_keys = mask.vectors(tile, config)
    for vectors, tokens, side in ((of_queries, tile.queries, QUERY), (of_keys, tile.keys, KEY)):
        if tile.slopes is not None:
            vectors.setdefault(f"{side}_position", tokens.positions)
        if config.dropout_rate:
            assert tokens.noise is not None
            vectors["noise"] = tokens.noise
    rows, columns = (of_keys, of_queries) if rows_are_keys else (of_queries, of_keys)
    return _with_three_axes(rows), _with_three_axes(columns)


def _with_three_axes(vectors: Vectors) -> Vectors:
    missing = {1: (0, 1), 2: (1,), 3: ()}
    return {name: jnp.expand_dims(x, missing[x.ndim]) for name, x in vectors.items()}


def filled(shape: tuple[int, ...], value: float, layout: Any = MATRIX) -> Array:
    """A float32 matrix, or a number for each row of one."""
    layout = layout if len(shape) == 2 else layout.reduce(1)
    return plgpu.layout_cast(jnp.full(shape, value, jnp.float32), layout)


def broadcast(vector: Array, shape: tuple[int, ...], axis: int = 0, layout: Any = MATRIX) -> Array:
    """Broadcasts a number for each row (axis 0) or column (axis 1) over a matrix."""
    return plgpu.layout_cast(lax.broadcast_in_dim(vector, shape, (axis,)), layout)


class Logits(NamedTuple):
    """The logits in base 2 are ``values * factor``. That positive factor is left unapplied, so that
    it can share one multiply-add with the subtraction of the row's maximum."""

    values: Array
    factor: float
    tanh: Array | None  # under a soft cap; the backward pass needs its slope


@dataclass(frozen=True)
class ScoreBlock:
    """One warpgroup's rows against one step's columns: what their logits depend on."""

    shape: tuple[int, int]
    dtype: np.dtype  # of the inputs
    config: KernelConfig
    rows: Mapping[str, Any]  # vectors in registers, matrices in shared memory
    columns: Mapping[str, Any]  # in memory
    slope: Array | None  # ALiBi's
    scale: Array | None  # a traced factor on that of the config
    layout: Any = MATRIX
    table_words: Callable[[], Mapping[str, Ref]] = dict  # see `WorkTile.table_words`
    origin: tuple[Index, Index] = (0, 0)  # its first row and column, within the step's block

    def vector(self, name: str) -> Array:
        """The vector of that name, from whichever side has it, in registers."""
        if name in self.rows:
            return self.rows[name]
        return gpu_load(self.columns[name], self.layout.reduce(0))

    def spread(self, vector: Array, axis: int) -> Array:
        """Broadcasts a number for each row (axis 0) or column (axis 1) over the block."""
        return broadcast(vector, self.shape, axis, self.layout)

    def row(self, name: str) -> Array:
        return self.spread(self.rows[name], 0)

    def column(self, name: str) -> Array:
        return self.spread(gpu_load(self.columns[name], self.layout.reduce(0)), 1)

    def either(self, name: str) -> Array:
        """The vector of that name, from whichever side has it, broadcast over the block."""
        return self.row(name) if name in self.rows else self.column(name)

    def strips(self, width: int) -> list["ScoreBlock"]:
        """The block, cut into so many columns at a time."""
        return [
            replace(
                self,
                shape=(self.shape[0], width),
                columns={name: x.at[pl.ds(start, width)] for name, x in self.columns.items()},
                origin=(self.origin[0], self.origin[1] + start),
            )
            for start in range(0, self.shape[1], width)
        ]

    def logits(self, products: Array) -> Logits:
        if self.scale is not None:
            products = products * self.scale
        values, factor, tanh = products, self.config.scale * LOG2_E, None
        if self.config.soft_cap is not None:
            values = tanh = _tanh_of_logits(products, self.config.scale, self.config.soft_cap)
            factor = self.config.soft_cap * LOG2_E
        if factor <= 0:
            values, factor = values * factor, 1.0
        slope = self.row("slope") if "slope" in self.rows else self.slope
        if slope is not None:
            distance = self.either("query_position") - self.either("key_position")
            distance = jnp.abs(distance.astype(jnp.float32))
            values = values - distance * (slope * (LOG2_E / factor))
        return Logits(values, factor, tanh)

    def visible(self) -> Array | None:
        """Which pairs the mask lets through, or None for all."""
        names, words = {*self.rows, *self.columns}, self.table_words()
        kept = {
            lookup: table_bits.kept_pairs(self, name, words[name])
            for lookup, name in table_bits.names(self.config).items()
            if name in words
        }
        return mask.visible(self.config.mask, names, self.either, kept)

    def dropout_mask(self) -> Array | None:
        """Which weights dropout keeps, or None without dropout."""
        if not self.config.dropout_rate:
            return None
        return dropout.keep(self.row("noise"), self.column("noise"), self.config.dropout_rate)


def _tanh_of_logits(products: Array, scale: float, cap: float) -> Array:
    """``tanh(products * scale / cap)``. The GPU's own tanh is off by 2^-11 of its value, which the
    cap multiplies: a logit near 50 would be off by 0.02. Its exponential is far better."""
    root = lax.rsqrt(0.5 + 0.5 * jnp.exp2(products * (2 * LOG2_E * scale / cap)))
    tanh = 1 - root * root  # A division would be a subroutine.
    if cap <= LARGEST_PLAIN_CAP:
        return tanh
    x = products * (scale / cap)
    square = x * x
    series = x + x * square * (square * (2 / 15) - 1 / 3)
    return lax.select(square < 1 / 64, series, tanh)


def keep_where(kept: Array | None, x: Array, otherwise: float = 0.0) -> Array:
    """``x`` where ``kept`` is true, or everywhere if it is None."""
    return x if kept is None else lax.select(kept, x, jnp.full(x.shape, otherwise, x.dtype))
