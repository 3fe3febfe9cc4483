"""Pipelines a matmul and reduce-scatter, a row-wise function, and an all-gather and matmul.

The rows are cut into bands, which run in the dataflow optimiser's order: one band is gathered while
the next is reduced. Each step's gradient is a step, so JAX's backward pass is the same pipeline,
last band first.
"""

import dataclasses
from collections.abc import Callable, Sequence

import jax.numpy as jnp
from jax import Array, lax

from cais_jax import dataflow
from cais_jax._base import axes
from cais_jax.matmuls.local import ScatterOperands
from cais_jax.matmuls.options import Arrays
from cais_jax.matmuls.step import StepOptions, run_step


@dataclasses.dataclass(frozen=True)
class Bands:
    """Cuts each device's rows into ``count`` bands."""

    count: int

    def cut(self, x: Array, axis: int, shards: int = 1) -> list[Array]:
        """Splits ``axis`` into bands, each with a slice of every one of its ``shards``."""
        if self.count == 1:
            return [x]
        rows = x.shape[axis] // shards
        bounds = [dataflow.band_rows(band, self.count, rows) for band in range(self.count)]
        parts = lax.split(axes.unfold(x, axis, shards), [b - a for a, b in bounds], axis + 1)
        return [lax.collapse(part, axis, axis + 2) for part in parts]

    def join(self, bands: Sequence[Array], axis: int, shards: int = 1) -> Array:
        """The inverse of `cut`."""
        if self.count == 1:
            return bands[0]
        by_shard = [axes.unfold(x, axis, shards) for x in bands]
        return lax.collapse(jnp.concatenate(by_shard, axis + 1), axis, axis + 2)


def run(
    options: StepOptions,
    bands: Bands,
    scatter: ScatterOperands,
    between: Callable[[int, Array], tuple[Array, Arrays]],
    ws: Arrays,
) -> tuple[Arrays, list[Arrays]]:
    """Runs ``scatter``, then ``between``, then an all-gather and the products with ``ws``.

    ``between(band, total)`` takes a band of the scattered sum. It returns the rows to gather, and
    any other arrays that the caller wants, such as the residual stream.

    Returns the whole product with each of ``ws``, and the bands of each of those other arrays.
    """
    axis, devices = options.forward.axis, options.forward.devices
    xs = list(zip(*(bands.cut(x, axis, devices) for x in scatter.xs), strict=True))
    sums: dict[int, Array] = {}
    shards: dict[int, Array] = {}
    loaded: list[Arrays] = []
    kept: list[Arrays] = []
    for step in dataflow.optimise(dataflow.sublayer(bands.count)).steps:
        reducing = ScatterOperands(xs[step.reduce.band], scatter.ws) if step.reduce else None
        shard = shards[step.load.band] if step.load else None
        total, products = run_step(options, reducing, shard, ws)
        if step.reduce and total is not None:
            sums[step.reduce.band] = total
        if step.load:
            loaded.append(products)
        for tile in step.local:
            shards[tile.band], arrays = between(tile.band, sums[tile.band])
            kept.append(arrays)
    whole = tuple(bands.join(parts, axis, devices) for parts in zip(*loaded, strict=True))
    return whole, list(zip(*kept, strict=True))
