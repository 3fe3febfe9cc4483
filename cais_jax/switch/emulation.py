"""Runs kernels so that every remote line that they load or reduce passes through a merge unit.

Each device emulates the merge units of its own ports. An ``all_to_all`` stands in for the links: it
takes every partial sum (a *term*) to its home's port unsummed, and every loaded line from the port
to the device that asked for it.
"""

import functools
import math
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from cais_jax._base.dtypes import widen
from cais_jax.switch import arrivals, merge_kernel, rules
from cais_jax.switch.counters import Meter
from cais_jax.switch.launches import Launch
from cais_jax.switch.operands import Operand
from cais_jax.switch.rules import Event
from cais_jax.switch.settings import Switch
from charm_jax._base.compat.unchecked import call_unchecked
from charm_jax._base.overlap import AxisName

# If any request was made, how often each rule fired and the fullest table.
RuleCounts = tuple[Array, Array] | None
Values = dict[Operand, Array]


def run(
    launches: Sequence[Launch], inputs: Mapping[Operand, Array], axis_name: AxisName, switch: Switch
) -> tuple[Values, RuleCounts]:
    """Runs ``launches`` side by side on this device.

    Returns each output, the remote ones in the accumulator's dtype, and the counts for `report`.
    """
    ports, device = _Ports(launches, axis_name, switch), lax.axis_index(axis_name)
    values = dict(inputs)

    def compute(launch: Launch) -> list[Operand]:
        results = call_unchecked(launch, device, [values[each] for each in launch.inputs])
        values.update(zip(launch.outputs, results, strict=True))
        return [each for each in launch.outputs if each.event == Event.REDUCE]

    # A kernel that both loads and reduces can't compute its terms until its loads are served. The
    # order of requests depends on no value, so the ports serve the same requests twice: first with
    # the loads' data, and then with those terms.
    loads = {launch: [x for x in launch.inputs if x.event == Event.LOAD] for launch in launches}
    early = [term for launch in launches if not loads[launch] for term in compute(launch)]
    values |= ports.carry({each: values[each] for each in sum(loads.values(), early)})
    late = [term for launch in launches if loads[launch] for term in compute(launch)]
    values |= ports.carry({each: values[each] for each in late})
    return {each: values[each] for launch in launches for each in launch.outputs}, ports.counts


def report(switch: Switch, counts: RuleCounts) -> None:
    """Adds ``counts`` to the switch's meter, if it has one, by a host callback.

    Call it outside any ``custom_vjp``, or ``jax.checkpoint`` won't repeat the kernel.
    """
    if switch.meter is not None and counts is not None:
        jax.debug.callback(functools.partial(_add, switch.meter, switch.line_bytes), *counts)


def _add(meter: Meter, line_bytes: int, fired: Array, peak: Array) -> None:
    meter._add(rules.tally(np.asarray(fired).tolist(), int(np.asarray(peak)), line_bytes))


class _Ports:
    """This device's ports, with the requests that the launches will make of them."""

    def __init__(self, launches: Sequence[Launch], axis_name: AxisName, switch: Switch) -> None:
        self.axis_name, self.switch = axis_name, switch
        self.device, self.devices = lax.axis_index(axis_name), lax.axis_size(axis_name)
        self.regions = arrivals.regions(launches, switch.line_bytes)
        self.counts: RuleCounts = None
        self.queue = None
        if any(operand.crosses_switch.any() for operand in self.regions):
            queues = arrivals.port_queues(switch, launches)
            self.queue = [jnp.asarray(part)[self.device] for part in queues]

    def carry(self, given: Values) -> Values:
        """Passes remote operands through the merge units.

        An array to load comes back as every home's blocks, ``[home, number, *block]``. A kernel's
        terms, ``[home, slot, *block]``, come back as this device's summed array.
        """
        loads = {each: _to_blocks(each, x) for each, x in given.items() if each.event == Event.LOAD}
        terms = {each: x for each, x in given.items() if each.event == Event.REDUCE}
        answers = {each: jnp.broadcast_to(x, (self.devices, *x.shape)) for each, x in loads.items()}
        sums = {each: self._own_sum(each, x) for each, x in terms.items()}
        if given and self.queue is not None:
            served = self._serve(self.queue, loads, terms)
            self.counts = served.fired, served.peak
            for each, own in loads.items():
                lines = self._all_to_all(served.answers[self.regions[each]].swapaxes(0, 1))
                answers[each] = _from_lines(lines, answers[each].shape, 2).at[self.device].set(own)
            for each in terms:
                sums[each] += _from_lines(served.sums[self.regions[each]], sums[each].shape, 1)
        return answers | {each: _from_blocks(each, total) for each, total in sums.items()}

    def _serve(self, queue: list[Array], loads: Values, terms: Values) -> merge_kernel.Served:
        switch, regions = self.switch, self.regions
        # A table with room for every line behaves like any larger one, and is searched faster.
        room = -(-max(stop for _, stop in regions.values()) // switch.switches)
        timeout = round(switch.timeout / arrivals.NANOSECOND)
        return call_unchecked(
            merge_kernel.MergeKernel(self.devices, min(switch.entries, room), timeout),
            *queue,
            {regions[each]: self._all_to_all(self._to_lines(x, 2)) for each, x in terms.items()},
            {regions[each]: self._to_lines(x, 1) for each, x in loads.items()},
        )

    def _own_sum(self, operand: Operand, terms: Array) -> Array:
        """Sums the terms whose home is this device, which never reach the switch."""
        blocks = math.prod(operand.block_counts)
        targets = np.full(terms.shape[:2], blocks, np.int32)  # An unused slot is dropped.
        device, step = np.nonzero(~operand.crosses_switch)
        targets[device, operand.slots[device, step]] = operand.block_numbers[device, step]
        own = widen(terms[self.device])
        return jax.ops.segment_sum(own, jnp.asarray(targets)[self.device], blocks, mode="drop")

    def _all_to_all(self, x: Array) -> Array:
        """Sends ``x[i]`` to device ``i``, and stacks what arrives by its sender."""
        return lax.all_to_all(x, self.axis_name, 0, 0, tiled=True)

    def _to_lines(self, x: Array, leading: int) -> Array:
        """``[..., blocks, *block] -> [..., lines, width]``, padding each block's last line."""
        width = self.switch.line_bytes // x.dtype.itemsize
        flat = x.reshape(*x.shape[:leading], -1)
        padded = jnp.pad(flat, [(0, 0)] * leading + [(0, -flat.shape[-1] % width)])
        return padded.reshape(*x.shape[: leading - 1], -1, width)


def _from_lines(lines: Array, shape: tuple[int, ...], leading: int) -> Array:
    return lines.reshape(*shape[:leading], -1)[..., : math.prod(shape[leading:])].reshape(shape)


def _to_blocks(operand: Operand, x: Array) -> Array:
    """``[block number, *block]``, with zeros beyond the array's ends."""
    pairs = list(zip(operand.block_counts, operand.block_sizes, strict=True))
    padding = [(0, count * size - n, 0) for (count, size), n in zip(pairs, x.shape, strict=True)]
    split = lax.pad(x, jnp.zeros((), x.dtype), padding).reshape(sum(pairs, ()))
    axes = (*range(0, split.ndim, 2), *range(1, split.ndim, 2))
    return split.transpose(axes).reshape(-1, *operand.block_sizes)


def _from_blocks(operand: Operand, x: Array) -> Array:
    rank = operand.array.ndim
    axes = [axis + offset for axis in range(rank) for offset in (0, rank)]
    whole = [
        count * size for count, size in zip(operand.block_counts, operand.block_sizes, strict=True)
    ]
    joined = x.reshape((*operand.block_counts, *operand.block_sizes)).transpose(axes).reshape(whole)
    return lax.slice(joined, (0,) * rank, operand.array.shape)
