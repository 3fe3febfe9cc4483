"""One step of an order, in each mode: a GEMM that reduces, a GEMM that loads, or both at once."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from cais_jax._base.dtypes import accumulator, common, plus, widen
from cais_jax.matmuls.arguments import Arrays, DTypes, MatmulOptions
from cais_jax.switch import instructions
from charm_jax._base import compat
from charm_jax._base.overlap import fence, permute_together


class Reduce(NamedTuple):
    """The sum of ``x @ w`` over these pairs and over the devices, of which each keeps its rows."""

    xs: Arrays
    ws: Arrays


class Load(NamedTuple):
    """Every device's ``shard`` times each weight. ``keep`` adds the gathered rows, last."""

    shard: Array
    ws: Arrays
    dtypes: DTypes
    keep: bool


def run(
    options: MatmulOptions, reduce: Reduce | None, load: Load | None
) -> tuple[Array | None, Arrays]:
    """The answers to ``reduce``, in the accumulator's dtype, and to ``load``."""
    return (_overlapped if options.mode == "overlap" else _whole)(options, reduce, load)


def reduced(options: MatmulOptions, xs: Arrays, ws: Arrays) -> Array:
    total, _ = run(options, Reduce(xs, ws), None)
    assert total is not None
    return total


def loaded(options: MatmulOptions, shard: Array, ws: Arrays, dtypes: DTypes, keep: bool) -> Arrays:
    return run(options, None, Load(shard, ws, dtypes, keep))[1]


def matmul(options: MatmulOptions, x: Array, w: Array) -> Array:
    dtype = accumulator(common(x, w))
    return jnp.matmul(x, w, precision=options.precision, preferred_element_type=dtype)


def weight_gradient(options: MatmulOptions, x: Array, cotangent: Array, w: Array) -> Array:
    leading = tuple(range(x.ndim - 1))
    return jnp.tensordot(
        x,
        cotangent,
        (leading, leading),
        precision=options.precision,
        preferred_element_type=accumulator(common(x, cotangent)),
    ).astype(w.dtype)


def transposed(ws: Sequence[Array]) -> Arrays:
    return tuple(w.T for w in ws)


def partial_sum(options: MatmulOptions, xs: Sequence[Array], ws: Sequence[Array]) -> Array:
    """This device's term of a `Reduce`, in the dtype in which it travels."""
    terms = (matmul(options, x, w) for x, w in zip(xs, ws, strict=True))
    partial = functools.reduce(plus, terms)
    if options.partial_dtype is None:
        return partial
    if not jnp.issubdtype(partial.dtype, jnp.floating):
        raise ValueError(f"partial_dtype would round {partial.dtype} sums; pass partial_dtype=None")
    return partial.astype(options.partial_dtype)


def _products(
    options: MatmulOptions, rows: Array, ws: Arrays, dtypes: Sequence[jnp.dtype]
) -> Arrays:
    return tuple(matmul(options, rows, w).astype(d) for w, d in zip(ws, dtypes, strict=True))


def _whole(
    options: MatmulOptions, reduce: Reduce | None, load: Load | None
) -> tuple[Array | None, Arrays]:
    """Whole matmuls on either side of XLA's collectives, or of the switch's."""
    name, axis = options.axis_name, options.axis
    partial = partial_sum(options, *reduce) if reduce else None
    shard = load.shard if load else None
    total = gathered = None
    if options.switch:
        total, gathered = instructions.exchange(partial, shard, name, axis, options.switch)
    else:
        # XLA refuses to scatter or gather along an empty axis.
        if partial is not None:
            if partial.shape[axis]:
                partial = lax.psum_scatter(partial, name, scatter_dimension=axis, tiled=True)
            total = widen(partial)
        if shard is not None:
            empty = not shard.shape[axis]
            gathered = shard if empty else lax.all_gather(shard, name, axis=axis, tiled=True)
    if load is None or gathered is None:
        return total, ()
    products = _products(options, gathered, load.ws, load.dtypes)
    return total, (*products, gathered) if load.keep else products


class _Live(NamedTuple):
    """What one side of the overlap passes through each turn's fence."""

    outputs: list[Array]
    held: dict[str, Array]
    ws: Arrays


@dataclasses.dataclass
class _Reducer:
    """Computes a peer's rows each turn and sends them during the next; its own rows come last."""

    options: MatmulOptions
    xs: Arrays
    live: _Live

    def outgoing(self, turn: int) -> tuple[Array, int] | None:
        return (self.live.held.pop("partial"), turn) if turn else None

    def compute(self, turn: int) -> None:
        axis, devices = self.options.axis, self.options.devices
        rows = self.xs[0].shape[axis] // devices
        start = _peer(self.options, turn + 1) * rows
        tiles = [lax.dynamic_slice_in_dim(x, start, rows, axis) for x in self.xs]
        self.live.held["partial"] = partial_sum(self.options, tiles, self.live.ws)

    def receive(self, partial: Array) -> None:
        total = self.live.held.get("total")
        self.live.held["total"] = widen(partial) if total is None else total + widen(partial)

    def finish(self) -> Array:
        self.receive(self.live.held["partial"])
        return self.live.held["total"]


@dataclasses.dataclass
class _Loader:
    """Multiplies its own rows first, and then each peer's while the next peer's arrive."""

    options: MatmulOptions
    load: Load
    live: _Live

    def outgoing(self, turn: int) -> tuple[Array, int] | None:
        return (self.live.held["shard"], turn + 1) if turn + 1 < self.options.devices else None

    def compute(self, turn: int) -> None:
        axis = self.options.axis
        rows = self.live.held.pop("rows") if turn else self.live.held["shard"]
        tiles = _products(self.options, rows, self.live.ws, self.load.dtypes)
        tiles += (rows,) if self.load.keep else ()
        outputs = self.live.outputs if turn else map(self._blank, tiles)
        start = _peer(self.options, -turn) * rows.shape[axis]
        self.live.outputs[:] = tuple(
            lax.dynamic_update_slice_in_dim(output, tile, start, axis)
            for output, tile in zip(outputs, tiles, strict=True)
        )

    def receive(self, rows: Array) -> None:
        self.live.held["rows"] = rows

    def _blank(self, tile: Array) -> Array:
        shape = list(tile.shape)
        shape[self.options.axis] *= self.options.devices
        return compat.vary(jnp.zeros(shape, tile.dtype), compat.varying_axes(tile))


def _peer(options: MatmulOptions, distance: int) -> Array:
    return (lax.axis_index(options.axis_name) + distance) % options.devices


def _overlapped(
    options: MatmulOptions, reduce: Reduce | None, load: Load | None
) -> tuple[Array | None, Arrays]:
    """One turn for each device, whose transfers go straight to a peer behind that turn's matmuls.

    Nothing is relayed, so a partial sum is rounded at most once however many devices there are.
    """
    devices = options.devices
    reducer = _Reducer(options, reduce.xs, _Live([], {}, reduce.ws)) if reduce else None
    loader = _Loader(options, load, _Live([], {"shard": load.shard}, load.ws)) if load else None
    sides = [side for side in (reducer, loader) if side]
    for turn in range(devices):
        sends = [(side, *sent) for side in sides if (sent := side.outgoing(turn))]
        arrived = permute_together(
            [value for _, value, _ in sends],
            [[(i, (i + shift) % devices) for i in range(devices)] for _, _, shift in sends],
            options.axis_name,
        )
        for side in sides:
            side.compute(turn)
        # The weights pass through the fence too, or XLA would run every matmul at the start.
        arrived, lives = fence((arrived, [side.live for side in sides]))
        for side, live in zip(sides, lives, strict=True):
            side.live = live
        for (side, _, _), value in zip(sends, arrived, strict=True):
            side.receive(value)
    return reducer.finish() if reducer else None, tuple(loader.live.outputs) if loader else ()
