"""A sub-layer under this library's ``mode="overlap"``.

Each step of the optimiser's order has as many turns as there are GPUs. A turn runs one tile of each
GEMM beside its transfers, and the next starts when both have ended.
"""

from cais_jax import dataflow
from cais_jax.simulator.machine import Machine, Packet, RunResult
from cais_jax.simulator.problem import Problem


def run(problem: Problem, partial_width: int) -> RunResult:
    """``partial_width`` is 1 if partial sums are sent in bfloat16, and 2 for float32."""
    machine, draw = Machine(problem), 0

    def pieces(tile: dataflow.OperatorTile | None) -> int:
        if tile is None:
            return 0
        start, stop = dataflow.band_rows(tile.band, problem.tiles, problem.pieces_per_gpu)
        return stop - start

    for step in dataflow.optimise(dataflow.sublayer(problem.tiles)).steps:
        reduced, loaded = pieces(step.reduce), pieces(step.load)
        for turn in range(problem.gpus):
            sends = {turn: reduced * partial_width, turn + 1: loaded}
            sends = {shift: n for shift, n in sends.items() if n and 0 < shift < problem.gpus}
            transferred = _permute(machine, sends)
            reserved = problem.hardware.collective_sms if sends else 0
            for work, count in ((problem.producer, reduced), (problem.consumer, loaded)):
                if count:
                    draw += 1
                    machine.run_alone(problem.thread_blocks(work, count, reserved), reserved, draw)
            machine.ready = list(map(max, machine.ready, transferred))
        for tile in step.local:
            machine.run_alone(problem.thread_blocks(problem.norm, pieces(tile)), draw=draw)
    return machine.outcome()


def _permute(machine: Machine, sends: dict[int, int]) -> list[int]:
    """Simulates ``ppermute``s, and returns the tick at which each GPU's have ended.

    ``sends`` maps a shift to the pieces that every GPU sends that far. A transfer starts once both
    its GPUs have launched it.
    """
    config, ends = machine.config, list(machine.ready)

    def leave(switch: int, source: int, target: int, train: Packet) -> None:
        link = machine.up[switch][source]
        link.send(0, train.data, train.head, forward, (switch, source, target, train))

    def forward(switch: int, source: int, target: int, train: Packet) -> None:
        machine.down[switch][target].send(0, train.data, train.tail, arrive, (source, target))

    def arrive(source: int, target: int) -> None:
        ends[source] = ends[target] = machine.clock.now

    for shift, pieces in sends.items():
        train = machine.packet(pieces * config.piece_lines // config.switch.switches)
        for source in range(machine.gpus):
            target = (source + shift) % machine.gpus
            start = max(machine.ready[source], machine.ready[target]) + machine.launch_ticks
            for switch in range(machine.switches):
                machine.clock.at(start, leave, (switch, source, target, train))
    machine.clock.run()
    return ends
