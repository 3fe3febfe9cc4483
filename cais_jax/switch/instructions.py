"""``ld.cais`` and ``red.cais``: remote loads and reductions that the switch merges.

Each device hosts the merge units of its own ports. An ``all_to_all`` stands for the wires: it takes
every term to its home's port unsummed, and every answer from the port to whoever asked for it.
"""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from cais_jax._base import axes
from cais_jax._base.dtypes import widen
from cais_jax.switch import arrivals, merge_kernel, rules
from cais_jax.switch.counters import Meter
from cais_jax.switch.settings import Switch, or_default
from charm_jax._base.checks import whole_number
from charm_jax._base.compat.unchecked import call_unchecked
from charm_jax._base.overlap import AxisName

# Every port's requests are a constant of the compiled program, at 20 bytes each.
MAX_REQUESTS = 1 << 24

# What is reduced and what is loaded, or their results. Either may be absent.
Pair = tuple[Array | None, Array | None]
_PairDTypes = tuple[jnp.dtype | None, ...]
# The same, and if any request was made, how often each rule fired and the fullest table.
_Counted = tuple[Array | None, Array | None, tuple[Array, Array] | None]


def ld_cais(x: Array, *, axis_name: AxisName, axis: int = 0, switch: Switch | None = None) -> Array:
    """Every device loads every other's ``x`` through the switch, and joins them along ``axis``.

    Equals ``lax.all_gather(x, axis_name, axis=axis, tiled=True)``. Its gradient is `red_cais`.
    """
    x, axis_name, axis, switch = _arguments(x, axis_name, axis, switch)
    _, gathered = exchange(None, x, axis_name, axis, switch)
    assert gathered is not None
    return gathered


def red_cais(
    x: Array, *, axis_name: AxisName, axis: int = 0, switch: Switch | None = None
) -> Array:
    """Every device adds slice ``i`` of ``x`` along ``axis`` into device ``i``, through the switch.

    Equals ``lax.psum_scatter(x, axis_name, scatter_dimension=axis, tiled=True)``. Terms travel in
    the dtype of ``x`` and are summed in at least 32 bits. Its gradient is `ld_cais`.
    """
    x, axis_name, axis, switch = _arguments(x, axis_name, axis, switch)
    axes.check_divides(x, axis, axis_name)
    total, _ = exchange(x, None, axis_name, axis, switch)
    assert total is not None
    return total.astype(x.dtype)


def _arguments(
    x: Array, axis_name: AxisName, axis: int, switch: Switch | None
) -> tuple[Array, AxisName, int, Switch]:
    x, axis_name = jnp.asarray(x), axes.mesh_axis(axis_name)
    if x.ndim == 0:
        raise ValueError("x is a scalar, so it has no axis to join or cut; make it [1]")
    axis = whole_number("axis", axis, -x.ndim, x.ndim - 1)
    x = axes.vary_together(x, axis_name)
    return x, axis_name, axis % x.ndim, or_default(switch)


def exchange(
    terms: Array | None, shard: Array | None, axis_name: AxisName, axis: int, switch: Switch
) -> Pair:
    """Reduces ``terms`` and loads ``shard`` at once, through the same tables. Either may be None.

    Gives the sum, in the accumulator's dtype, and the gathered shards.
    """
    dtypes = tuple(None if x is None else x.dtype for x in (terms, shard))
    if any(dtype is not None and dtype.kind == "c" for dtype in dtypes):
        raise ValueError("the switch carries no complex numbers; send real and imaginary parts")
    total, gathered, counts = _exchange(_Route(axis_name, axis, switch), dtypes, terms, shard)
    # Inside the custom_vjp, the callback would stop jax.checkpoint from repeating the transfer.
    if switch.meter is not None and counts is not None:
        jax.debug.callback(functools.partial(_report, switch.meter, switch.line_bytes), *counts)
    return total, gathered


@dataclasses.dataclass(frozen=True)
class _Route:
    axis_name: AxisName
    axis: int
    switch: Switch

    def deal(self, x: Array) -> Array:
        """Sends ``x[i]`` to device ``i``, and stacks what arrives by its sender."""
        return lax.all_to_all(x, self.axis_name, 0, 0, tiled=True)

    def to_lines(self, x: Array, leading: int) -> Array:
        """Cuts each of the ``x.shape[:leading]`` arrays into lines, padding the last."""
        width = self.switch.line_bytes // x.dtype.itemsize
        size = math.prod(x.shape[leading:])
        flat = x.reshape(*x.shape[:leading], size)
        padded = jnp.pad(flat, [(0, 0)] * leading + [(0, -size % width)])
        return padded.reshape(*x.shape[:leading], -(-size // width), width)


def _from_lines(lines: Array, shape: tuple[int, ...]) -> Array:
    return lax.collapse(lines, lines.ndim - 2)[..., : math.prod(shape)].reshape(
        lines.shape[:-2] + shape
    )


@functools.partial(jax.jit, static_argnums=0)
def _transfer(route: _Route, terms: Array | None, shard: Array | None) -> _Counted:
    axis, devices = route.axis, lax.axis_size(route.axis_name)
    me = lax.axis_index(route.axis_name)
    total = gathered = arrived = memory = counts = None
    if terms is not None:
        shape = (*terms.shape[:axis], devices, terms.shape[axis] // devices)
        by_home = jnp.moveaxis(terms.reshape(shape + terms.shape[axis + 1 :]), axis, 0)
        total = widen(by_home[me])
        if devices > 1 and terms.size:
            arrived = route.deal(route.to_lines(by_home, 1))
    if shard is not None:
        gathered = jnp.broadcast_to(shard, (devices, *shard.shape))
        if devices > 1 and shard.size:
            memory = route.to_lines(shard, 0)
    if arrived is not None or memory is not None:
        served = _serve(route, arrived, memory)
        counts = served.fired, served.peak
        if total is not None and served.sums is not None:
            total += _from_lines(served.sums, total.shape)
        if shard is not None and served.answers is not None:
            answers = route.deal(served.answers.swapaxes(0, 1))
            gathered = _from_lines(answers, shard.shape).at[me].set(shard)
    if gathered is not None:
        gathered = lax.collapse(jnp.moveaxis(gathered, 0, axis), axis, axis + 2)
    return total, gathered, counts


def _serve(route: _Route, terms: Array | None, memory: Array | None) -> merge_kernel.Served:
    switch, devices = route.switch, lax.axis_size(route.axis_name)
    reduced, loaded = (0 if x is None else x.shape[-2] for x in (terms, memory))
    requests = (reduced + loaded) * devices * (devices - 1)
    if requests > MAX_REQUESTS:
        raise ValueError(
            f"this transfer makes {requests:,} requests and the emulation takes {MAX_REQUESTS:,}; "
            f"raise line_bytes to {switch.line_bytes * -(-requests // MAX_REQUESTS)} or more"
        )
    queues = arrivals.port_queues(dataclasses.replace(switch, meter=None), devices, reduced, loaded)
    queue, ends = (jnp.asarray(x)[lax.axis_index(route.axis_name)] for x in queues)
    # A table with room for every line behaves like any larger one, and is searched faster.
    room = -(-reduced // switch.switches) + -(-loaded // switch.switches)
    ports = merge_kernel.Ports(
        devices, min(switch.entries, room), round(switch.timeout / arrivals.NANOSECOND)
    )
    return call_unchecked(ports, queue, ends, terms, memory)


def _report(meter: Meter, line_bytes: int, fired: Array, peak: Array) -> None:
    meter._add(rules.tally(np.asarray(fired).tolist(), int(np.asarray(peak)), line_bytes))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _exchange(
    route: _Route, dtypes: _PairDTypes, terms: Array | None, shard: Array | None
) -> _Counted:
    return _transfer(route, terms, shard)


def _exchange_forward(
    route: _Route, dtypes: _PairDTypes, terms: Array | None, shard: Array | None
) -> tuple[_Counted, None]:
    return _exchange(route, dtypes, terms, shard), None


def _exchange_backward(route: _Route, dtypes: _PairDTypes, _: None, cotangents: _Counted) -> Pair:
    dtotal, dgathered = cotangents[:2]
    dtotal = None if dtotal is None else dtotal.astype(dtypes[0])
    dshard, dterms = exchange(dgathered, dtotal, route.axis_name, route.axis, route.switch)
    return dterms, None if dshard is None else dshard.astype(dtypes[1])


_exchange.defvjp(_exchange_forward, _exchange_backward)
