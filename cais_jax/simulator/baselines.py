"""The systems that CAIS is compared with, as stages with kernel boundaries between them."""

from collections.abc import Callable, Iterable

from cais_jax import dataflow
from cais_jax.simulator.collectives import (
    Collective,
    Deliver,
    NvlsGather,
    NvlsReduce,
    RingGather,
    RingReduce,
)
from cais_jax.simulator.machine import Machine, Outcome, Problem

MakeCollective = Callable[[Machine, Deliver], Collective]


def tensor_parallel(problem: Problem) -> Outcome:
    """GEMM, NVLS all-reduce, a norm of every row on every GPU, GEMM."""
    machine = Machine(problem)
    machine.run_alone(problem.producer, problem.pieces)
    _Stage(machine).reduce("all-reduce", _all_reduce(nvls=True))
    return _replicated_tail(machine)


def sequence_parallel(problem: Problem) -> Outcome:
    """GEMM, NVLS reduce-scatter, a norm of the GPU's own rows, NVLS all-gather, GEMM."""
    machine = Machine(problem)
    machine.run_alone(problem.producer, problem.pieces)
    _Stage(machine).reduce("reduce-scatter", NvlsReduce)
    machine.run_alone(problem.norm, problem.pieces_per_gpu)
    _Stage(machine).gather("all-gather", NvlsGather)
    machine.run_alone(problem.consumer, problem.pieces)
    return machine.outcome()


def software_overlap(problem: Problem, nvls: bool, one_kernel: bool) -> Outcome:
    """An all-reduce on SMs of its own, fed by the GEMM.

    As a second kernel it is handed whole bands; inside the GEMM's kernel, single blocks.
    """
    machine = Machine(problem)
    _Stage(machine).gemm_reduce(
        "gemm + all-reduce",
        _all_reduce(nvls),
        reserved=problem.hardware.collective_sms,
        bands=None if one_kernel else problem.tiles,
    )
    return _replicated_tail(machine)


def hardware_overlap(problem: Problem, nvls: bool) -> Outcome:
    """Each block triggers its own transfer, which takes no SM. The norm waits for them all."""
    machine = Machine(problem)
    _Stage(machine).gemm_reduce("gemm + reduce-scatter", NvlsReduce if nvls else RingReduce)
    machine.run_alone(problem.norm, problem.pieces_per_gpu)
    _Stage(machine).gather_gemm("all-gather + gemm", NvlsGather if nvls else RingGather)
    return machine.outcome()


def _replicated_tail(machine: Machine) -> Outcome:
    problem = machine.problem
    machine.run_alone(problem.norm, problem.pieces)
    machine.run_alone(problem.consumer, problem.pieces)
    return machine.outcome()


def _all_reduce(nvls: bool) -> MakeCollective:
    reduce, gather = (NvlsReduce, NvlsGather) if nvls else (RingReduce, RingGather)
    return lambda machine, deliver: reduce(machine, gather(machine, deliver).offer)


class _Stage:
    """A collective, alone or with the GEMM that it overlaps."""

    def __init__(self, machine: Machine) -> None:
        self.machine = machine
        self.problem = machine.problem
        self.per_piece = len(machine.packets)
        self.starts = [ready + machine.launch for ready in machine.ready]
        self.ends = list(self.starts)

    def reduce(self, name: str, make: MakeCollective) -> None:
        collective = make(self.machine, self._done)
        self._run(name, lambda gpu: self._offer(collective, gpu, range(self.problem.pieces)))

    def gather(self, name: str, make: MakeCollective, deliver: Deliver | None = None) -> None:
        collective = make(self.machine, deliver or self._done)
        pieces, gpus = self.problem.pieces, self.problem.gpus
        self._run(name, lambda gpu: self._offer(collective, gpu, range(gpu, pieces, gpus)))

    def gemm_reduce(
        self, name: str, make: MakeCollective, reserved: int = 0, bands: int | None = None
    ) -> None:
        machine, problem = self.machine, self.problem
        collective, sms = make(machine, self._done), machine.sms(reserved)
        times = machine.block_times(problem.producer, problem.pieces)
        batches = self._batches(bands)
        missing = [[len(batch) for batch in batches] for _ in sms]

        def computed(gpu: int, batch: int) -> None:
            self._done(gpu)
            missing[gpu][batch] -= 1
            if not missing[gpu][batch]:
                self._offer(collective, gpu, batches[batch])

        def start(gpu: int) -> None:
            for number, batch in enumerate(batches):
                for piece in batch:
                    time = times[gpu][piece]
                    sms[gpu].run(0, problem.producer.name, time, computed, (gpu, number))

        self._run(name, start)

    def gather_gemm(self, name: str, make: MakeCollective) -> None:
        machine, problem = self.machine, self.problem
        sms, times = machine.sms(), machine.block_times(problem.consumer, problem.pieces)
        missing = [[self.per_piece] * problem.pieces for _ in sms]

        def arrived(gpu: int, packet: int) -> None:
            if machine.clock.now < self.starts[gpu]:
                return machine.clock.at(self.starts[gpu], arrived, (gpu, packet))
            piece = packet // self.per_piece
            missing[gpu][piece] -= 1
            if not missing[gpu][piece]:
                sms[gpu].run(0, problem.consumer.name, times[gpu][piece], self._done, (gpu,))

        self.gather(name, make, arrived)

    def _batches(self, bands: int | None) -> list[range]:
        gpus, rows = self.problem.gpus, self.problem.pieces_per_gpu
        if bands is None:
            return [range(piece, piece + 1) for piece in range(self.problem.pieces)]
        bounds = (dataflow.band_rows(band, bands, rows) for band in range(bands))
        return [range(start * gpus, stop * gpus) for start, stop in bounds]

    def _offer(self, collective: Collective, gpu: int, pieces: Iterable[int]) -> None:
        for piece in pieces:
            for packet in range(piece * self.per_piece, (piece + 1) * self.per_piece):
                collective.offer(gpu, packet)

    def _done(self, gpu: int, *_: int) -> None:
        self.ends[gpu] = max(self.ends[gpu], self.machine.clock.now)

    def _run(self, name: str, start: Callable[[int], None]) -> None:
        for gpu, time in enumerate(self.starts):
            self.machine.clock.at(time, start, (gpu,))
        self.machine.clock.run()
        self.machine.finish(name, self.ends)
