"""`simulate_kernel`: the requests of a user's own kernel, on the simulated machine."""

import dataclasses
import math
from collections import deque
from typing import Any

import jax
import jax.extend
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractMesh
from jax.sharding import PartitionSpec as P

from cais_jax.simulator.engine import TICK
from cais_jax.simulator.hardware import Hardware, hardware_or_default
from cais_jax.simulator.machine import Machine, MachineConfig, RunResult, ThreadBlocks
from cais_jax.simulator.problem import KernelCost, check_block_time
from cais_jax.simulator.result import Simulation, summarise
from cais_jax.simulator.run import MAX_GPUS
from cais_jax.simulator.streams import Callback, Fabric, LoadStream, ReductionStream, Stream, sync
from cais_jax.switch import arrivals
from cais_jax.switch.counters import Counters
from cais_jax.switch.launches import Launch
from cais_jax.switch.operands import Operand
from cais_jax.switch.pallas import Call, axis_size, launch_of
from cais_jax.switch.rules import Event
from charm_jax._base.checks import flag, whole_number

MAX_PACKETS = 2_000_000
# A packet stands for this share of a table at most, so that the table still fills gradually.
PACKETS_A_TABLE = 16


def simulate_kernel(
    call: Call,
    *inputs: Any,
    gpus: int | None = None,
    hardware: Hardware | None = None,
    record: bool = False,
) -> Simulation:
    """Models one launch of a `pallas_call` on the CAIS machine, with the call's own `Switch`.

    A thread block loads, computes and reduces. Its arithmetic is that of the kernel's matmuls, and
    the launch moves each array through memory once.

    Args:
        call: What `pallas_call` returned.
        inputs: One device's arrays, or their shapes.
        gpus: By default the size of the call's axis in the current mesh.
        hardware, record: As in `simulate`.
    """
    if not isinstance(call, Call):
        raise TypeError(f"call={call!r} is not a kernel; pass what cais_jax.pallas_call returns")
    hardware = hardware_or_default(hardware)
    if hardware.reuse is not None or hardware.block_bytes != Hardware.block_bytes:
        raise ValueError("a kernel's own specs say what it loads; drop reuse and block_bytes")
    gpus = axis_size(call, "gpus") if gpus is None else gpus
    launch = launch_of(call, inputs, whole_number("gpus", gpus, 2, MAX_GPUS))
    if not launch.remote:
        raise ValueError("this kernel makes no request; give it a cais_jax.Remote operand")
    outcome = _Run(call, launch, hardware, flag("record", record)).run()
    if call.switch.meter is not None and outcome.counters is not None:
        call.switch.meter._add(outcome.counters)
    parts = {"kernel": outcome}
    return summarise(parts, hardware.link_rate * gpus, 1.0, list(parts.items()) if record else None)


def _thread_blocks(call: Call, launch: Launch, hardware: Hardware) -> ThreadBlocks:
    names = (call.axis_name,) if isinstance(call.axis_name, str) else call.axis_name
    # A mesh of its own, so that the kernel may read its device's number wherever this is called.
    mesh = AbstractMesh((launch.devices, *[1] * len(names[1:])), tuple(names))
    mapped = jax.shard_map(launch, mesh=mesh, in_specs=P(), out_specs=P(), check_vma=False)
    with jax.sharding.use_abstract_mesh(AbstractMesh((), ())):
        staged = [launch.staged(operand) for operand in launch.inputs]
        traced = jax.make_jaxpr(mapped)(jax.ShapeDtypeStruct((), jnp.int32), staged)
    arrays = [operand.array for operand in (*launch.inputs, *launch.outputs)]
    memory = sum(array.size * array.dtype.itemsize for array in arrays) / hardware.memory_rate
    work = KernelCost(
        "kernel", 0, _matmul_flops(traced.jaxpr) / hardware.block_flops, weights=memory
    )
    blocks = work.blocks(launch.steps, hardware.sms)
    check_block_time(blocks.seconds)
    return blocks


def _matmul_flops(jaxpr: Any) -> int:
    """One thread block's matmul FLOPs.

    A ``cond`` counts as its most expensive branch, and a ``while`` as one iteration.
    """
    total = 0
    for equation in jaxpr.eqns:
        inner = map(_matmul_flops, jax.extend.core.jaxprs_in_params(equation.params))
        total += max(inner, default=0) * equation.params.get("length", 1)
        if equation.primitive.name == "dot_general":
            (contracted, _), _ = equation.params["dimension_numbers"]
            depth = math.prod(equation.invars[0].aval.shape[axis] for axis in contracted)
            total += 2 * depth * equation.outvars[0].aval.size
    return total


def _packet_lines(launch: Launch, line_bytes: int, entries: int) -> int:
    """The lines in a packet: the most that divide every access and are a small part of a table."""
    lines = [np.append(x.lines(line_bytes), x.block_lines(line_bytes)) for x in launch.remote]
    common = int(np.gcd.reduce(np.concatenate(lines)))
    longest = min(common, max(1, entries // PACKETS_A_TABLE))
    size = max(n for n in range(1, longest + 1) if common % n == 0)
    regions = arrivals.regions([launch], line_bytes).values()
    addresses = max(stop for _, stop in regions) * launch.devices
    if (packets := max(sum(map(np.sum, lines)), addresses) // size) > MAX_PACKETS:
        raise ValueError(
            f"this kernel needs {packets:,} packets and the simulator takes {MAX_PACKETS:,}; "
            "raise the switch's line_bytes, or use smaller arrays"
        )
    return size


class _Run:
    """Simulates one launch. Each thread block loads, computes and reduces, and frees its slot.

    Blocks take the SMs' slots in the order of launch. Here a piece is a single packet.
    """

    def __init__(self, call: Call, launch: Launch, hardware: Hardware, record: bool) -> None:
        switch, gpus = dataclasses.replace(call.switch, meter=None), launch.devices
        self.lines = _packet_lines(launch, switch.line_bytes, switch.entries)
        self.regions = arrivals.regions([launch], switch.line_bytes)
        config = MachineConfig(
            hardware=hardware,
            switch=switch,
            gpus=gpus,
            pieces_per_gpu=max(stop for _, stop in self.regions.values()) // self.lines,
            piece_lines=self.lines,
            packet_lines=self.lines,
            record=record,
        )
        self.launch = launch
        self.machine = machine = Machine(
            config, channels=True, has_groups=bool(launch.grouped.any())
        )
        self.fabric = Fabric(machine, lambda address, _: self._reach(address % gpus))
        self.sms, self.ends = machine.sms(), list(machine.ready)
        blocks = _thread_blocks(call, launch, hardware)
        self.times, self.issue_times = machine.block_times(blocks), machine.issue_times(blocks)
        order = machine.coordination.launch_order(gpus, launch.steps, hardware.sms, 0)
        self.queues = [deque(row) for row in order.tolist()]
        self.unfinished = gpus * launch.steps
        paired = len({operand.event for operand in launch.remote}) == 2
        self.gates = arrivals.throttle_gates(switch, launch, paired, hardware.throttle_window)
        self.streams: list[Stream] = []
        self.reduce = self._accesses(Event.REDUCE, self._retire)
        load = self._accesses(Event.LOAD, self._compute)
        self.begin = self._sync(machine.coordination.launch_sync, launch.grouped, load)

    def run(self) -> RunResult:
        machine, hardware = self.machine, self.machine.config.hardware
        for gpu, ready in enumerate(machine.ready):
            for _ in range(min(self.launch.steps, hardware.sms * hardware.resident_blocks)):
                machine.clock.at(ready + machine.launch_ticks, self._next, (gpu,))
        machine.clock.run()
        if self.unfinished:
            raise RuntimeError("the simulation stalled, which is a bug")
        machine.finish("kernel", self.ends)
        outcome = machine.outcome()
        outcome.counters = self.fabric.counters()
        outcome.wasted = self._wasted(outcome.counters)
        if all(operand.grouped.all() for operand in self.launch.remote):
            outcome.gap = sum(stream.mean_gap() for stream in self.streams) / len(self.streams)
        return outcome

    def _wasted(self, counters: Counters) -> float:
        """A link's mean seconds on the traffic that perfect merging would have saved."""
        needed = {Event.LOAD: 0, Event.REDUCE: 0}
        config, packet = self.machine.config, self.machine.packets[0]
        for operand in self.launch.remote:
            device, step = np.nonzero(operand.crosses_switch)
            lines = np.zeros((config.gpus, config.gpus, math.prod(operand.block_counts)), np.int64)
            places = device, operand.homes[device, step], operand.block_numbers[device, step]
            np.add.at(lines, places, operand.lines(config.switch.line_bytes)[device, step])
            needed[operand.event or Event.LOAD] += int(lines.max(0).sum())
        reads = max(0, counters.home_reads - needed[Event.LOAD])
        writes = max(0, counters.home_writes - needed[Event.REDUCE])
        busy = (reads * (packet.data + packet.request) + writes * packet.data) / packet.lines
        return busy * TICK / (config.gpus * self.machine.switches)

    def _accesses(self, event: Event, then: Callback) -> Callback:
        """A callback that makes a block's loads, or reductions, in turn and then calls ``then``."""
        for operand in reversed(self.launch.remote):
            if operand.event == event:
                then = self._access(operand, then)
        return then

    def _access(self, operand: Operand, then: Callback) -> Callback:
        machine, kind = self.machine, LoadStream if operand.event == Event.LOAD else ReductionStream
        stream = kind(self.fabric, self._addresses(operand), self.gates[operand], then)
        self.streams.append(stream)

        def issue(gpu: int, step: int) -> None:
            machine.clock.at(
                machine.clock.now + self.issue_times[gpu][step], stream.start, (gpu, step)
            )

        return self._sync(machine.coordination.access_sync, operand.grouped, issue)

    def _addresses(self, operand: Operand) -> list[list[range]]:
        line_bytes, gpus = self.machine.config.switch.line_bytes, self.machine.gpus
        first = self.regions[operand][0] + operand.block_numbers * operand.block_lines(line_bytes)
        bounds = np.stack([first, first + operand.lines(line_bytes)], -1) // self.lines
        rows = (bounds * gpus + operand.homes[..., None]).tolist()
        return [[range(start, stop, gpus) for start, stop in row] for row in rows]

    def _sync(self, on: bool, grouped: np.ndarray, then: Callback) -> Callback:
        together = sync(self.machine, on, then)
        return lambda gpu, step: (together if grouped[step] else then)(gpu, step)

    def _next(self, gpu: int) -> None:
        if self.queues[gpu]:
            self.begin(gpu, self.queues[gpu].popleft())

    def _compute(self, gpu: int, step: int) -> None:
        self.sms[gpu].run(0, "kernel", self.times[gpu][step], self.reduce, (gpu, step))

    def _retire(self, gpu: int, _: int) -> None:
        self.unfinished -= 1
        self._reach(gpu)
        self._next(gpu)

    def _reach(self, gpu: int) -> None:
        self.ends[gpu] = self.machine.clock.now
