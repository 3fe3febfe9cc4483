"""The two kernels behind ``mode="switch"``, `ld_cais` and `red_cais`.

One loads every device's rows and applies a function to them, as an all-gather and matmul does. The
other applies a function and adds the results into their homes, as a matmul and reduce-scatter does.
A thread block takes a band of one home's rows. Neither index map reads the device's number, so
every step is a group, and consecutive steps go to different homes.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, Ref, lax
from jax.experimental import pallas as pl

from cais_jax._base.dtypes import accumulator
from cais_jax.switch import emulation
from cais_jax.switch.coordination import BLOCK_BYTES
from cais_jax.switch.launches import Argument, Launch
from cais_jax.switch.operands import Remote
from cais_jax.switch.settings import Switch
from charm_jax._base import compat
from charm_jax._base.overlap import AxisName

Arrays = tuple[Array, ...]
Shape = jax.ShapeDtypeStruct
# From rows and weights to rows. It is a static argument, so it should compare by value.
RowFunction = Callable[[Arrays, Arrays], Arrays]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Rowwise:
    """``function(rows, weights)``, which treats each row of arrays ``[..., width]`` on its own."""

    function: RowFunction = dataclasses.field(metadata={"static": True})
    rows: Arrays
    weights: Arrays = ()

    def __call__(self) -> Arrays:
        return self.function(self.rows, self.weights)


def unchanged(rows: Arrays, _: Arrays) -> Arrays:
    return rows


class Route(NamedTuple):
    """Where an exchange runs. ``axis`` is the array axis that is gathered or scattered.

    It may be any but the last.
    """

    axis_name: AxisName
    axis: int
    switch: Switch


Results = tuple[Array | None, Arrays]


def exchange(route: Route, reduce: Rowwise | None, load: Rowwise | None) -> Results:
    """Runs a reducing and a loading kernel at once, through the same tables. Either may be None.

    Returns ``psum_scatter(reduce())`` in the accumulator's dtype, and what ``load`` gives on
    ``all_gather`` of its rows. ``reduce`` has one result, and ``load`` one array of rows. It is
    differentiable.
    """
    results, counts = _exchange(route, reduce, load)
    emulation.report(route.switch, counts)
    return results


@functools.partial(jax.jit, static_argnums=0)
def _run(
    route: Route, reduce: Rowwise | None, load: Rowwise | None
) -> tuple[Results, emulation.RuleCounts]:
    kernels = [_RowKernel(route, work, work is reduce) for work in (reduce, load) if work]
    launches = {
        kernel: kernel.launch() for kernel in kernels if any(y.size for y in kernel.outputs)
    }
    inputs = {
        operand: x
        for kernel, launch in launches.items()
        for operand, x in zip(launch.inputs, (x for x in kernel.inputs if x.size), strict=True)
    }
    values, counts = emulation.run(list(launches.values()), inputs, route.axis_name, route.switch)
    results = [
        kernel.results([values[y] for y in launches[kernel].outputs] if kernel in launches else [])
        for kernel in kernels
    ]
    both = results[0][0] if reduce else None, results[-1] if load else ()
    return compat.vary(both, compat.varying_axes((reduce, load))), counts


class _RowKernel:
    """Turns a `Rowwise` into a `Launch`, reshaping its arrays on the way in and out.

    The remote array is ``[rows, width]``, and the local ones ``[home, rows, width]``. Pallas takes
    no empty array, so those stay outside the kernel.
    """

    def __init__(self, route: Route, work: Rowwise, reduces: bool) -> None:
        self.route, self.work, self.reduces = route, work, reduces
        self.devices = devices = lax.axis_size(route.axis_name)
        leading = list(work.rows[0].shape[:-1])
        leading[route.axis] //= devices if reduces else 1
        self.leading, rows = tuple(leading), math.prod(leading)
        by_home = (devices, rows)
        self.inputs = (
            *(self._by_home(x) if reduces else x.reshape(rows, x.shape[-1]) for x in work.rows),
            *work.weights,
        )
        self.outputs = [
            Shape((rows, y.shape[-1]) if reduces else (*by_home, y.shape[-1]), y.dtype)
            for y in jax.eval_shape(Rowwise.__call__, work)
        ]
        remote = self.outputs[0] if reduces else self.inputs[0]
        block_bytes = max(BLOCK_BYTES, route.switch.line_bytes)
        self.band = max(
            1, min(rows, block_bytes // max(1, remote.shape[1] * remote.dtype.itemsize))
        )

    def _by_home(self, x: Array) -> Array:
        axis = self.route.axis
        split = x.reshape(*x.shape[:axis], self.devices, *self.leading[axis:], x.shape[-1])
        return lax.collapse(jnp.moveaxis(split, axis, 0), 1, -1)

    def launch(self) -> Launch:
        count = len(self.work.rows)
        inputs = [self._rows(x) for x in self.inputs[:count] if x.size]
        inputs += [self._whole(w) for w in self.inputs[count:] if w.size]
        outputs = [self._rows(y) for y in self.outputs if y.size]
        grid = (-(-math.prod(self.leading) // self.band), self.devices)
        line_bytes = self.route.switch.line_bytes
        return Launch.of(self._kernel, grid, self.devices, inputs, outputs, line_bytes)

    def _rows(self, x: Array | Shape) -> Argument:
        block, shape = (self.band, x.shape[-1]), Shape(x.shape, x.dtype)
        if x.ndim == 2:
            return Argument("the rows", Remote(block, _band_at_home), shape)
        return Argument("the rows", pl.BlockSpec((None, *block), _band_at_home), shape)

    def _whole(self, w: Array) -> Argument:
        return Argument("a weight", pl.BlockSpec(), Shape(w.shape, w.dtype))

    def _kernel(self, *refs: Ref) -> None:
        count, unread = len(self.work.rows), iter(refs)
        shapes: list[tuple[int, ...]] = [(self.band, x.shape[-1]) for x in self.work.rows]
        shapes += [w.shape for w in self.work.weights]
        blocks = tuple(
            next(unread)[...] if x.size else jnp.zeros(shape, x.dtype)
            for x, shape in zip(self.inputs, shapes, strict=True)
        )
        for y in self.work.function(blocks[:count], blocks[count:]):
            if y.size:
                next(unread)[...] = y

    def results(self, computed: Sequence[Array]) -> Arrays:
        axis, unread, results = self.route.axis, iter(computed), []
        for shape in self.outputs:
            dtype = accumulator(shape.dtype) if self.reduces else shape.dtype
            y = next(unread) if shape.size else jnp.zeros(shape.shape, dtype)
            y = y.reshape(*y.shape[:-2], *self.leading, y.shape[-1])
            results.append(
                y if self.reduces else lax.collapse(jnp.moveaxis(y, 0, axis), axis, axis + 2)
            )
        return tuple(results)


def _band_at_home(_device: int, band: int, home: int) -> tuple[int, int, int]:
    return home, band, 0


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _exchange(
    route: Route, reduce: Rowwise | None, load: Rowwise | None
) -> tuple[Results, emulation.RuleCounts]:
    return _run(route, reduce, load)


@dataclasses.dataclass(frozen=True)
class _AlsoReturnRows:
    """A function's results, and then the rows that it was given."""

    function: RowFunction

    def __call__(self, rows: Arrays, weights: Arrays) -> Arrays:
        return *self.function(rows, weights), *rows


_Pair = tuple[Rowwise | None, Rowwise | None]


def _forward(
    route: Route, reduce: Rowwise | None, load: Rowwise | None
) -> tuple[tuple[Results, emulation.RuleCounts], _Pair]:
    if load is None:
        return _exchange(route, reduce, None), (reduce, None)
    keeping = dataclasses.replace(load, function=_AlsoReturnRows(load.function))
    (total, (*results, gathered)), counts = _exchange(route, reduce, keeping)
    return ((total, tuple(results)), counts), (reduce, dataclasses.replace(load, rows=(gathered,)))


def _backward(route: Route, saved: _Pair, cotangents: tuple[Results, object]) -> _Pair:
    """A reduction's transpose is a load, and a load's is a reduction."""
    (reduce, load), ((dtotal, dresults), _) = saved, cotangents
    dreduce = dload = terms = shard = None
    if load:
        (dload,) = jax.vjp(Rowwise.__call__, load)[1](dresults)
        terms = Rowwise(unchanged, dload.rows)
    if reduce and dtotal is not None:
        (term,), pull_back = jax.vjp(Rowwise.__call__, reduce)
        shard = Rowwise(unchanged, (dtotal.astype(term.dtype),))
    dshard, dterms = exchange(route, terms, shard)
    if reduce:
        (dreduce,) = pull_back(dterms)
    if dload and dshard is not None:
        dload = dataclasses.replace(dload, rows=(dshard.astype(dload.rows[0].dtype),))
    return dreduce, dload


_exchange.defvjp(_forward, _backward)
