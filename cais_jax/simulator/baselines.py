"""The systems that CAIS is compared with, each as stages that run one after another."""

from collections.abc import Callable, Iterable

from cais_jax import dataflow
from cais_jax.simulator.collectives import (
    Collective,
    NvlsGather,
    NvlsReduce,
    OnResult,
    RingGather,
    RingReduce,
)
from cais_jax.simulator.hardware import Hardware
from cais_jax.simulator.machine import Machine, MachineConfig, RunResult
from cais_jax.simulator.problem import Problem
from cais_jax.switch.settings import Switch

MakeCollective = Callable[[Machine, OnResult], Collective]


def tensor_parallel(problem: Problem, nvls: bool) -> RunResult:
    """GEMM, all-reduce, a norm of every row on every GPU, GEMM."""
    machine = Machine(problem)
    machine.run_alone(problem.thread_blocks(problem.producer))
    _Stage(machine).reduce("all-reduce", _all_reduce(nvls))
    return _replicated_tail(machine, problem)


def sequence_parallel(problem: Problem, nvls: bool) -> RunResult:
    """GEMM, reduce-scatter, a norm of the GPU's own rows, all-gather, GEMM."""
    machine = Machine(problem)
    machine.run_alone(problem.thread_blocks(problem.producer))
    _Stage(machine).reduce("reduce-scatter", NvlsReduce if nvls else RingReduce)
    machine.run_alone(problem.thread_blocks(problem.norm, problem.pieces_per_gpu))
    _Stage(machine).gather("all-gather", NvlsGather if nvls else RingGather)
    machine.run_alone(problem.thread_blocks(problem.consumer))
    return machine.outcome()


def software_overlap(problem: Problem, nvls: bool, one_kernel: bool) -> RunResult:
    """CoCoNet and FuseLib: an all-reduce on reserved SMs overlaps the first GEMM.

    As a kernel of its own (CoCoNet) it is handed whole bands of rows. With ``one_kernel`` (FuseLib)
    it is handed each thread block's output.
    """
    machine = Machine(problem)
    _Stage(machine).gemm_reduce(
        "gemm + all-reduce",
        problem,
        _all_reduce(nvls),
        reserved=problem.hardware.collective_sms,
        bands=None if one_kernel else problem.tiles,
    )
    return _replicated_tail(machine, problem)


def hardware_overlap(problem: Problem, nvls: bool) -> RunResult:
    """T3: each thread block triggers its own transfer, which takes no SM, during both GEMMs.

    The norm waits for the whole reduce-scatter.
    """
    machine = Machine(problem)
    reduce, gather = (NvlsReduce, NvlsGather) if nvls else (RingReduce, RingGather)
    _Stage(machine).gemm_reduce("gemm + reduce-scatter", problem, reduce)
    machine.run_alone(problem.thread_blocks(problem.norm, problem.pieces_per_gpu))
    _Stage(machine).gather_gemm("all-gather + gemm", problem, gather)
    return machine.outcome()


def all_reduce_bandwidth(hardware: Hardware, nvls: bool, gpus: int = 8) -> float:
    """The bus bandwidth of a lone all-reduce of about 256 MiB, as nccl-tests defines it."""
    switch = Switch(skew=0)
    lines = hardware.block_bytes // (switch.line_bytes * switch.switches) * switch.switches
    piece_bytes = lines * switch.line_bytes
    config = MachineConfig(
        hardware=hardware,
        switch=switch,
        gpus=gpus,
        pieces_per_gpu=2**28 // (gpus * piece_bytes),
        piece_lines=lines,
    )
    machine = Machine(config)
    _Stage(machine).reduce("all-reduce", _all_reduce(nvls))
    return config.pieces * piece_bytes / machine.outcome().seconds * 2 * (gpus - 1) / gpus


def _replicated_tail(machine: Machine, problem: Problem) -> RunResult:
    """After an all-reduce: every GPU normalises all the rows, and runs the second GEMM."""
    machine.run_alone(problem.thread_blocks(problem.norm))
    machine.run_alone(problem.thread_blocks(problem.consumer))
    return machine.outcome()


def _all_reduce(nvls: bool) -> MakeCollective:
    reduce, gather = (NvlsReduce, NvlsGather) if nvls else (RingReduce, RingGather)
    return lambda machine, deliver: reduce(machine, gather(machine, deliver).offer)


class _Stage:
    """A collective, alone or with the GEMM that it overlaps."""

    def __init__(self, machine: Machine) -> None:
        self.machine = machine
        self.config = machine.config
        self.per_piece = len(machine.packets)
        self.starts = [ready + machine.launch_ticks for ready in machine.ready]
        self.ends = list(self.starts)

    def reduce(self, name: str, make: MakeCollective) -> None:
        collective = make(self.machine, self._done)
        self._run(name, lambda gpu: self._offer(collective, gpu, range(self.config.pieces)))

    def gather(self, name: str, make: MakeCollective, deliver: OnResult | None = None) -> None:
        collective = make(self.machine, deliver or self._done)
        pieces, gpus = self.config.pieces, self.config.gpus
        self._run(name, lambda gpu: self._offer(collective, gpu, range(gpu, pieces, gpus)))

    def gemm_reduce(
        self,
        name: str,
        problem: Problem,
        make: MakeCollective,
        reserved: int = 0,
        bands: int | None = None,
    ) -> None:
        """The first GEMM, feeding a reduction by bands, or block by block if ``bands`` is None."""
        machine = self.machine
        collective, sms = make(machine, self._done), machine.sms(reserved)
        times = machine.block_times(problem.thread_blocks(problem.producer, reserved=reserved))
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

    def gather_gemm(self, name: str, problem: Problem, make: MakeCollective) -> None:
        """A gather that feeds the second GEMM.

        As under CAIS, a strip's thread blocks start when its first packet arrives.
        """
        machine, strips = self.machine, problem.strips()
        columns = problem.columns_for(len(strips))
        sms, times = machine.sms(), machine.block_times(problem.consumer_blocks(len(strips)))
        strip_of = {piece: number for number, strip in enumerate(strips) for piece in strip}
        seen = [[0] * len(strips) for _ in sms]

        def arrived(gpu: int, packet: int) -> None:
            clock = machine.clock
            if clock.now < self.starts[gpu]:
                return clock.at(self.starts[gpu], arrived, (gpu, packet))
            strip = strip_of[packet // self.per_piece]
            seen[gpu][strip] += 1
            if seen[gpu][strip] == 1:
                for time in times[gpu][strip * columns : (strip + 1) * columns]:
                    sms[gpu].run(0, problem.consumer.name, time, self._done, (gpu,))
            if seen[gpu][strip] == len(strips[strip]) * self.per_piece:
                rest = times[gpu][strip * columns] // len(strips[strip])
                clock.at(clock.now + rest, self._done, (gpu,))

        self.gather(name, make, arrived)

    def _batches(self, bands: int | None) -> list[range]:
        gpus, rows = self.config.gpus, self.config.pieces_per_gpu
        if bands is None:
            return [range(piece, piece + 1) for piece in range(self.config.pieces)]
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
