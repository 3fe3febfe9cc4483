"""One step of an order, in each mode: a GEMM that reduces, a GEMM that loads, or both at once."""

import dataclasses
import functools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from cais_jax._base import axes
from cais_jax._base.dtypes import accumulator, widen
from cais_jax.matmuls import arguments
from cais_jax.switch import instructions
from cais_jax.switch.settings import Switch
from charm_jax._base import compat
from charm_jax._base.overlap import AxisName, fence, permute_together

Arrays = tuple[Array, ...]


@dataclasses.dataclass(frozen=True)
class Options:
    """The static arguments of a collective matmul."""

    axis_name: AxisName
    axis: int
    mode: str
    switch: Switch | None
    precision: Any
    partial_dtype: jnp.dtype | None

    @property
    def devices(self) -> int:
        return lax.axis_size(self.axis_name)


def options_for(
    axis_name: AxisName,
    axis: int,
    mode: str,
    switch: Switch | None,
    precision: Any,
    partial_dtype: DTypeLike | None,
) -> Options:
    switch = arguments.switch_for(mode, switch)
    axis_name = axes.mesh_axis(axis_name)
    dtype = None if partial_dtype is None else jnp.dtype(partial_dtype)
    if dtype is not None and not jnp.issubdtype(dtype, jnp.floating):
        raise ValueError(f"partial_dtype={dtype} is not a float; use jnp.bfloat16 or None")
    return Options(axis_name, axis, mode, switch, precision, dtype)


class Reduce(NamedTuple):
    """The sum of ``x @ w`` over these pairs and over the devices, of which each keeps its rows."""

    xs: Arrays
    ws: Arrays


class Load(NamedTuple):
    """Every device's ``shard`` times each weight. ``keep`` asks for the gathered rows as well."""

    shard: Array
    ws: Arrays
    dtypes: tuple[jnp.dtype, ...]
    keep: bool


class Result(NamedTuple):
    """``total`` answers a `Reduce`, in the accumulator's dtype; the rest answer a `Load`."""

    total: Any
    products: Arrays
    gathered: Any


def run(options: Options, reduce: Reduce | None = None, load: Load | None = None) -> Result:
    return (_overlapped if options.mode == "overlap" else _whole)(options, reduce, load)


def matmul(options: Options, x: Array, w: Array) -> Array:
    dtype = accumulator(jnp.result_type(x, w))
    return jnp.matmul(x, w, precision=options.precision, preferred_element_type=dtype)


def weight_gradient(options: Options, x: Array, cotangent: Array, w: Array) -> Array:
    leading = tuple(range(x.ndim - 1))
    return jnp.tensordot(
        x,
        cotangent,
        (leading, leading),
        precision=options.precision,
        preferred_element_type=accumulator(jnp.result_type(x, cotangent)),
    ).astype(w.dtype)


def transposed(ws: Sequence[Array]) -> Arrays:
    return tuple(w.T for w in ws)


def partial_sum(options: Options, xs: Sequence[Array], ws: Sequence[Array]) -> Array:
    """This device's term of a `Reduce`, in the dtype in which it travels."""
    terms = (matmul(options, x, w) for x, w in zip(xs, ws, strict=True))
    partial = functools.reduce(operator.add, terms)
    if options.partial_dtype is None:
        return partial
    if not jnp.issubdtype(partial.dtype, jnp.floating):
        raise ValueError(f"partial_dtype would round {partial.dtype} sums; pass partial_dtype=None")
    return partial.astype(options.partial_dtype)


def _products(options: Options, rows: Array, ws: Arrays, dtypes: Sequence[jnp.dtype]) -> Arrays:
    return tuple(matmul(options, rows, w).astype(d) for w, d in zip(ws, dtypes, strict=True))


def _whole(options: Options, reduce: Reduce | None, load: Load | None) -> Result:
    """Whole matmuls on either side of XLA's collectives, or of the switch's."""
    name, axis = options.axis_name, options.axis
    partial = partial_sum(options, *reduce) if reduce else None
    shard = load.shard if load else None
    total = gathered = None
    if options.switch:
        total, gathered = instructions.exchange(partial, shard, name, axis, options.switch)
    else:
        if partial is not None:
            total = widen(lax.psum_scatter(partial, name, scatter_dimension=axis, tiled=True))
        if shard is not None:
            gathered = lax.all_gather(shard, name, axis=axis, tiled=True)
    if load is None or gathered is None:
        return Result(total, (), None)
    products = _products(options, gathered, load.ws, load.dtypes)
    return Result(total, products, gathered if load.keep else None)


@dataclasses.dataclass
class _Reducer:
    """Computes a peer's rows each turn and sends them during the next; its own rows come last."""

    options: Options
    xs: Arrays
    live: dict[str, Any]

    def outgoing(self, turn: int) -> tuple[Array, int] | None:
        return (self.live.pop("partial"), turn) if turn else None

    def compute(self, turn: int) -> None:
        axis, devices = self.options.axis, self.options.devices
        rows = self.xs[0].shape[axis] // devices
        start = _peer(self.options, turn + 1) * rows
        tiles = [lax.dynamic_slice_in_dim(x, start, rows, axis) for x in self.xs]
        self.live["partial"] = partial_sum(self.options, tiles, self.live["ws"])

    def receive(self, partial: Array) -> None:
        total = self.live.get("total")
        self.live["total"] = widen(partial) if total is None else total + widen(partial)

    def finish(self) -> Array:
        self.receive(self.live["partial"])
        return self.live["total"]


@dataclasses.dataclass
class _Loader:
    """Multiplies its own rows first, and then each peer's while the next peer's arrive."""

    options: Options
    load: Load
    live: dict[str, Any]

    def outgoing(self, turn: int) -> tuple[Array, int] | None:
        return (self.live["shard"], turn + 1) if turn + 1 < self.options.devices else None

    def compute(self, turn: int) -> None:
        axis = self.options.axis
        rows = self.live.pop("rows") if turn else self.live["shard"]
        tiles = _products(self.options, rows, self.live["ws"], self.load.dtypes)
        tiles += (rows,) if self.load.keep else ()
        outputs = self.live["outputs"] if turn else map(self._blank, tiles)
        start = _peer(self.options, -turn) * rows.shape[axis]
        self.live["outputs"] = tuple(
            lax.dynamic_update_slice_in_dim(output, tile, start, axis)
            for output, tile in zip(outputs, tiles, strict=True)
        )

    def receive(self, rows: Array) -> None:
        self.live["rows"] = rows

    def finish(self) -> tuple[Arrays, Array | None]:
        outputs = self.live["outputs"]
        return (outputs[:-1], outputs[-1]) if self.load.keep else (outputs, None)

    def _blank(self, tile: Array) -> Array:
        shape = list(tile.shape)
        shape[self.options.axis] *= self.options.devices
        return compat.vary(jnp.zeros(shape, tile.dtype), compat.varying_axes(tile))


def _peer(options: Options, distance: int) -> Array:
    return (lax.axis_index(options.axis_name) + distance) % options.devices


def _overlapped(options: Options, reduce: Reduce | None, load: Load | None) -> Result:
    """One turn for each device, whose transfers go straight to a peer behind that turn's matmuls.

    Nothing is relayed, so a partial sum is rounded at most once however many devices there are.
    """
    devices = options.devices
    reducer = _Reducer(options, reduce.xs, {"ws": reduce.ws}) if reduce else None
    loader = _Loader(options, load, {"ws": load.ws, "shard": load.shard}) if load else None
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
    products, gathered = loader.finish() if loader else ((), None)
    return Result(reducer.finish() if reducer else None, products, gathered)
