"""Transfers behind matmuls, with as few passes over memory beside them as XLA allows.

Every term goes straight to its home, where all are added in one pass. So a partial sum is rounded
at most once, however many devices there are.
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
        """One turn for each device, whose transfers fly behind that turn's tile of each matmul.

        A reduction computes a peer's rows each turn and sends them during the next; its own come
        last. A load multiplies its own rows first, and then each peer's while the next peer's
        arrive. In each turn both go to the same peer, since jax 0.10 hides only one route at a
        time.
        """
        _warn_if_exposed(options)
        devices = options.devices
        # How many devices on each turn's transfers go. The load has none in the last turn, where
        # the reduction serves the peer that it had nothing for in the first.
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
        """A whole matmul, and then its terms' transfer behind ``work(reduce.xs)``. Nothing is
        tiled."""
        _warn_if_exposed(options)
        axis, devices = options.axis, options.devices
        # With the homes in front, the terms travel as they lie.
        by_home = [jnp.moveaxis(axes.unfold(x, axis, devices), axis, 0) for x in scatter.xs]
        terms, xs = fence((partial_sum(options, by_home, scatter.ws), scatter.xs))
        if terms.size:
            terms = lax.all_to_all(terms, options.axis_name, 0, 0, tiled=True)
        terms, results = fence((terms, work(xs)))
        return _total(list(terms)), results

    def concatenates_weights(self, gathered_rows: int, depth: int) -> bool:
        """XLA concatenates the weights of matmuls that share their rows, and would in every
        turn."""
        return True


def _warn_if_exposed(options: MatmulOptions) -> None:
    chip = meshes.chip_of(jax.sharding.get_abstract_mesh(), [])
    if reason := exposure.why_exposed(chip, routes=min(options.devices - 1, 1)):
        performance.warn(reason)


def _peer(options: MatmulOptions, distance: int) -> Array:
    return (lax.axis_index(options.axis_name) + distance) % options.devices


def _rows_of(options: MatmulOptions, x: Array, distance: int) -> Array:
    rows = x.shape[options.axis] // options.devices
    start = _peer(options, distance) * rows
    return lax.dynamic_slice_in_dim(x, start, rows, options.axis, allow_negative_indices=False)


def _place(
    options: MatmulOptions, outputs: Arrays, tiles: Sequence[Array], distance: int
) -> Arrays:
    """Writes a peer's tiles into the outputs, which the first turn allocates and does not fill."""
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
