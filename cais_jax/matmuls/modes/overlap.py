"""``mode="overlap"``: the matmul in one tile for each device, with ``ppermute``s behind the tiles.

This is also called async tensor parallelism. Unlike a ring, it sends each partial sum straight to
its home device, where all are added in one pass. So a partial sum is rounded at most once, however
many devices there are, and memory is read and written as seldom as XLA allows.
"""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax

from cais_jax._base import axes
from cais_jax._base.dtypes import widen
from cais_jax.matmuls.local import GatherOperands, ScatterOperands, partial_sum, products
from cais_jax.matmuls.modes.interface import Implementation, StepResults
from cais_jax.matmuls.options import Arrays, MatmulOptions
from charm_jax._base import compat, packing, performance
from charm_jax._base.overlap import fence
from charm_jax.cluster import exposure
from charm_jax.sharding import meshes


class OverlapMode(Implementation):
    def step(
        self, options: MatmulOptions, scatter: ScatterOperands | None, gather: GatherOperands | None
    ) -> StepResults:
        """Runs as many turns as there are devices. Each computes one tile of each matmul while one
        ``ppermute`` is in flight.

        The reduce-scatter computes a peer's rows in one turn and sends them in the next; the
        device's own rows come last. The all-gather multiplies the device's own rows first, and then
        each peer's while the next peer's arrive. In a turn both send to the same peer, since on jax
        0.10 XLA overlaps only one permutation at a time.
        """
        _warn_if_exposed(options)
        devices = options.devices
        # In each turn device i sends to device i + shift. The last turn has no rows left to gather,
        # and sends the partial sum for shift 1, which was not ready in the first turn.
        shifts = [*range(1, devices), 1]
        reduced_for = [*shifts[1:], 0]
        ws_in, ws_out = scatter.ws if scatter else (), gather.ws if gather else ()
        shard = rows = gather.shard if gather else None
        partial: Array | None = None
        terms: list[Array] = []
        outputs: Arrays = ()
        for turn in range(devices):
            last = turn == devices - 1
            route = [(i, (i + shifts[turn]) % devices) for i in range(devices)]
            leaving = partial, None if last else shard
            arrive = packing.start_permutes([leaving], [route], options.axis_name)
            if scatter:
                tiles = [_rows_of(options, x, reduced_for[turn]) for x in scatter.xs]
                partial = partial_sum(options, tiles, ws_in)
            if gather and rows is not None:
                tiles = [*products(options, rows, ws_out, gather.dtypes), *[rows] * gather.keep]
                outputs = _place(options, outputs, tiles, -turn)
            # The weights pass through the fence too, or XLA would run every matmul at the start.
            [(term, rows)], live = arrive((partial, shard, outputs, ws_in, ws_out))
            partial, shard, outputs, ws_in, ws_out = live
            terms += [] if term is None else [term]
        return None if partial is None else _total([*terms, partial]), outputs

    def scatter_beside(
        self, options: MatmulOptions, scatter: ScatterOperands, work: Callable[[Arrays], Arrays]
    ) -> tuple[Array, Arrays]:
        """Runs the matmul whole, and hides the ``all_to_all`` of its result behind ``work``."""
        _warn_if_exposed(options)
        axis, devices = options.axis, options.devices
        # With the home device as the outermost axis, the all_to_all needs no transpose.
        by_home = [jnp.moveaxis(axes.unfold(x, axis, devices), axis, 0) for x in scatter.xs]
        terms, xs = fence((partial_sum(options, by_home, scatter.ws), scatter.xs))
        if terms.size:
            terms = lax.all_to_all(terms, options.axis_name, 0, 0, tiled=True)
        terms, results = fence((terms, work(xs)))
        return _total(list(terms)), results

    def concatenates_weights(self, gathered_rows: int, depth: int) -> bool:
        """Yes, or XLA would concatenate them itself, and again in every turn."""
        return True


def _warn_if_exposed(options: MatmulOptions) -> None:
    chip = meshes.chip_of(jax.sharding.get_abstract_mesh(), [])
    if reason := exposure.why_exposed(chip, routes=min(options.devices - 1, 1)):
        performance.warn(reason)


def _peer(options: MatmulOptions, distance: int) -> Array:
    return (lax.axis_index(options.axis_name) + distance) % options.devices


def _rows_of(options: MatmulOptions, x: Array, distance: int) -> Array:
    """The rows of ``x`` whose home is ``distance`` devices after this one."""
    rows = x.shape[options.axis] // options.devices
    start = _peer(options, distance) * rows
    return lax.dynamic_slice_in_dim(x, start, rows, options.axis, allow_negative_indices=False)


def _place(
    options: MatmulOptions, outputs: Arrays, tiles: Sequence[Array], distance: int
) -> Arrays:
    """Writes the tiles of the peer at ``distance`` into the outputs, allocating those if empty."""
    axis = options.axis

    def unfilled(tile: Array) -> Array:
        shape = list(tile.shape)
        shape[axis] *= options.devices
        return compat.vary(lax.empty(tuple(shape), tile.dtype), compat.varying_axes(tile))

    start = _peer(options, distance) * tiles[0].shape[axis]
    return tuple(
        lax.dynamic_update_slice_in_dim(output, tile, start, axis, allow_negative_indices=False)
        for output, tile in zip(outputs or map(unfilled, tiles), tiles, strict=True)
    )


def _total(terms: Sequence[Array]) -> Array:
    return functools.reduce(jnp.add, map(widen, terms))
