"""A sub-layer under this library's ``mode="nvlink"``, with partial sums in bfloat16.

Each GEMM is one kernel after a barrier over the GPUs, and its tiles are dealt to the SMs in turn.
The first stores each tile into a slot at its home. The second pulls the peers' rows, one peer after
another, and starts on a peer's tiles when all of its rows are in. The switch only forwards.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from cais_jax.simulator.machine import Machine, Packet, RunResult
from cais_jax.simulator.problem import NORM_PASSES, Problem

PARCEL_BYTES = 128 * 64 * 2  # What each SM's courier has in flight.


def run(problem: Problem) -> RunResult:
    machine = Machine(problem)
    _scatter(machine, problem)
    # The norm reads a slot for each GPU, where the other systems read one sum.
    passes = (NORM_PASSES + problem.gpus - 1) / NORM_PASSES
    norm = problem.norm._replace(arithmetic=problem.norm.arithmetic * passes)
    machine.run_alone(problem.thread_blocks(norm, problem.pieces_per_gpu))
    _gather(machine, problem)
    return machine.outcome()


def _scatter(machine: Machine, problem: Problem) -> None:
    start, gpus = _after_barrier(machine), problem.gpus
    ends = [start] * gpus

    def landed(home: int) -> None:
        ends[home] = max(ends[home], machine.clock.now + 2 * machine.hop)  # The signal follows.

    for gpu, times in enumerate(machine.block_times(problem.thread_blocks(problem.producer))):
        for visit, end in _tile_ends(machine, times, [start] * gpus):
            ends[gpu], home = max(ends[gpu], end), (gpu + visit + 1) % gpus
            for switch in _switches(machine) if home != gpu else ():
                sent = machine, switch, gpu, home, machine.packets[0], partial(landed, home)
                machine.clock.at(end, _send, sent)
    machine.clock.run()
    machine.finish("gemm + reduce-scatter", ends)


def _gather(machine: Machine, problem: Problem) -> None:
    start, gpus, data = _after_barrier(machine), problem.gpus, machine.packets[0]
    request = data._replace(data=data.request, head=machine.hop, tail=machine.hop)
    arrivals, routes = [[start] * gpus for _ in range(gpus)], _switches(machine)
    pulls = list(itertools.product(range(1, gpus), routes * problem.pieces_per_gpu))
    wanted = [iter(pulls) for _ in range(gpus)]

    def pull(gpu: int) -> None:
        if (packet := next(wanted[gpu], None)) is not None:
            visit, switch = packet
            home, then = (gpu + visit) % gpus, partial(arrived, gpu, visit)
            answer = partial(_send, machine, switch, home, gpu, data, then)
            _send(machine, switch, gpu, home, request, answer)

    def arrived(gpu: int, visit: int) -> None:
        arrivals[gpu][visit] = machine.clock.now
        pull(gpu)

    piece_bytes = problem.piece_lines * problem.switch.line_bytes
    in_flight = max(1, problem.hardware.sms * PARCEL_BYTES // piece_bytes) * len(routes)
    for gpu in range(gpus):
        for _ in range(in_flight):
            machine.clock.at(start, pull, (gpu,))
    machine.clock.run()
    all_read = max(map(max, arrivals)) + 2 * machine.hop
    times = machine.block_times(problem.thread_blocks(problem.consumer))
    ends = [
        max(all_read, *(end for _, end in _tile_ends(machine, *each)))
        for each in zip(times, arrivals, strict=True)
    ]
    machine.finish("all-gather + gemm", ends)


def _after_barrier(machine: Machine) -> int:
    """XLA's barrier is a launch of its own, before the kernel's."""
    return max(machine.ready) + 2 * machine.launch_ticks + 2 * machine.hop


def _tile_ends(
    machine: Machine, times: Sequence[int], ready: Sequence[int]
) -> Iterator[tuple[int, int]]:
    """Each tile's visit, and the tick at which it ends. ``ready`` is when each visit may start."""
    free = [0] * machine.config.hardware.sms
    for number, time in enumerate(times):
        visit, sm = number * machine.gpus // len(times), number % len(free)
        # With fewer tiles than homes, a tile has the rows of several.
        last = ((number + 1) * machine.gpus - 1) // len(times)
        free[sm] = max(free[sm], ready[last]) + time
        yield visit, free[sm]


def _switches(machine: Machine) -> list[int]:
    """The switch that each of a piece's packets crosses."""
    return [packet % machine.switches for packet in range(len(machine.packets))]


def _send(
    machine: Machine, switch: int, source: int, target: int, what: Packet, then: Callable[[], None]
) -> None:
    down = machine.down[switch][target].send
    machine.up[switch][source].send(
        0, what.data, what.head, down, (0, what.data, what.tail, then, ())
    )
