"""`simulate`: checks its arguments, runs each sub-layer, and adds up the results."""

import dataclasses
import functools
import warnings
from collections.abc import Callable, Mapping
from typing import TypeVar

from cais_jax.simulator import cais, workloads
from cais_jax.simulator.hardware import Hardware, hardware_or_default
from cais_jax.simulator.machine import EXACT_WAVES, RunResult
from cais_jax.simulator.problem import BLOCK_ROWS, Problem, sublayer_problem
from cais_jax.simulator.result import Simulation, summarise
from cais_jax.simulator.systems import SYSTEMS, System, SystemName
from cais_jax.simulator.workloads import (
    ELEMENT_BYTES,
    PHASES,
    WORKLOADS,
    Phase,
    Workload,
    WorkloadName,
)
from cais_jax.switch.counters import Counters, Meter
from cais_jax.switch.settings import Switch, switch_or_default
from charm_jax._base.checks import flag, whole_number

MAX_GPUS = 72
MAX_TILES = 32
BUDGET = 100_000
MAX_BUDGET = 10_000_000
# The budget counts packets, so other work is converted. Under `overlap`, this many thread blocks
# cost as much to simulate as a packet, and a turn costs as much as this many thread blocks.
BLOCKS_PER_PACKET, TURN_COST = 100, 100
# Under the other systems, this many of the second GEMM's blocks cost as much as a packet.
TILES_PER_PACKET = 4
# A layer's parts, in the order in which they run. A phase has some of them.
PARTS = (
    *("attention", "L1", "L2", "L4", "FFN-2 weight gradient", "QKV weight gradient", "L3"),
    *("FFN-1 weight gradient", "output weight gradient", "attention backward"),
)

Value = TypeVar("Value")
# Runs one problem on the system of that name.
Runner = Callable[[str, Problem], RunResult]


def simulate(
    workload: WorkloadName | Workload,
    system: SystemName,
    *,
    phase: Phase = "training",
    gpus: int = 8,
    hardware: Hardware | None = None,
    switch: Switch | None = None,
    tiles: int | None = None,
    packet_bytes: int | None = None,
    budget: int = BUDGET,
    record: bool = False,
) -> Simulation:
    """Models tensor-parallel transformer layers on a system. Deterministic, and needs no device.

    Args:
        workload: ``"mega-gpt-4b"``, ``"mega-gpt-8b"`` or ``"llama-7b"``, one layer each, or a
            `Workload`.
        system: ``"cais"``, ``"cais-partial"``, ``"cais-base"``, ``"tp-nvls"``, ``"sp-nvls"``,
            ``"tp-ring"``, ``"sp-ring"``, ``"coconet"``, ``"fuselib"``, ``"t3"``, those three with
            ``-nvls``, or this library's ``"overlap"`` (partial sums in bfloat16, like the others),
            ``"overlap-f32"`` and ``"nvlink"``.
        phase: ``"training"``, ``"prefill"`` (or ``"inference"``), ``"decode"``, or a sub-layer
            ``"L1"``–``"L4"``.
        gpus: 2 to 72.
        hardware: The GPUs and links; by default the paper's. See `Hardware.preset`.
        switch: The switches, and the seeded timing of every system's blocks. The table and the
            coordination matter to the ``cais`` systems, and ``cais-base`` is uncoordinated unless
            a mechanism is turned on by name. A setting that has no effect gives a warning.
        tiles: The bands of rows, in the systems that have them.
        packet_bytes: Simulates every switch, with packets of this size, down to one line. By
            default one switch stands for all, and a block's lines on it are one packet.
        budget: The most packets to simulate, counted once for each GPU. A larger problem is run at
            two smaller numbers of tokens and extrapolated. The default takes a few seconds.
        record: Keeps the timeline, for `Simulation.write_trace` and `Simulation.link_trace`.
    """
    job = prepare(
        workload, system, phase, gpus, hardware, switch, tiles, packet_bytes, budget, record
    )
    # Not an error, since a comparison hands one machine to every system.
    for name, fix in job.unused.items():
        if any(getattr(x, name, None) != getattr(type(x), name, None) for x in (hardware, switch)):
            warnings.warn(f"{name} has no effect on {system}; drop it, or {fix}", stacklevel=2)
    return job.run()


@functools.lru_cache(maxsize=1024)
def run_problem(system: str, problem: Problem) -> RunResult:
    return SYSTEMS[system].run(problem)


def _run_here(system: str, problem: Problem) -> RunResult:
    """Runs a problem in this process. A recorded run is too large to cache."""
    return (run_problem.__wrapped__ if problem.record else run_problem)(system, problem)


@dataclasses.dataclass(frozen=True)
class Job:
    """A simulation whose arguments have been checked, ready to run.

    Attributes:
        problems: Each sub-layer of the phase, by name.
        sizes: The pieces for each GPU to simulate: all of them, or two counts to extrapolate from.
        unused: The settings that have no effect on this system, each with advice.
    """

    model: Workload
    system: str
    phase: str
    problems: dict[str, Problem]
    sizes: tuple[int, ...]
    meter: Meter | None
    unused: dict[str, str]

    def run(self, runner: Runner = _run_here) -> Simulation:
        totals, timeline = {}, {}
        for name, problem in self.problems.items():
            totals[name], timeline[name] = _run_sampled(runner, self.system, problem, self.sizes)
        hardware = problem.hardware
        for name, cost in workloads.local_costs(self.model, self.phase, problem.gpus).items():
            compute = max(
                cost.flops / (hardware.sms * hardware.block_flops),
                cost.elements * ELEMENT_BYTES / hardware.memory_rate,
            )
            alone = RunResult(compute + hardware.launch_seconds, compute, up=0, down=0)
            totals[name] = timeline[name] = alone
        names = [name for name in PARTS if name in totals]
        result = summarise(
            {name: _scaled(totals[name], self.model.layers) for name in names},
            hardware.link_rate * problem.gpus,
            sampled=self.sizes[-1] / problem.pieces_per_gpu,
            timeline=[(name, timeline[name]) for name in names] if problem.record else None,
        )
        if self.meter is not None and result.counters is not None:
            self.meter._add(result.counters)
        return result


def prepare(
    workload: str | Workload,
    system: str,
    phase: str = "training",
    gpus: int = 8,
    hardware: Hardware | None = None,
    switch: Switch | None = None,
    tiles: int | None = None,
    packet_bytes: int | None = None,
    budget: int = BUDGET,
    record: bool = False,
) -> Job:
    """Checks `simulate`'s arguments, so that a sweep can be refused before it starts."""
    model = workload if isinstance(workload, Workload) else named("workload", workload, WORKLOADS)
    mechanism = named("system", system, SYSTEMS)
    spellings = {"inference": "prefill", **{name.lower(): name for name in PHASES}}
    phase = spellings.get(str(phase).lower(), phase)
    sublayers = named("phase", phase, PHASES)
    gpus = whole_number("gpus", gpus, 2, MAX_GPUS)
    budget = whole_number("budget", budget, 1, MAX_BUDGET)
    machine, given = hardware_or_default(hardware), switch_or_default(switch)
    tokens, used = workloads.tokens_in(model, phase), mechanism.effective_switch(given)
    problems = {
        name: sublayer_problem(model, name, tokens, gpus, machine, used) for name in sublayers
    }
    first = problems[sublayers[0]]
    completed = functools.partial(
        dataclasses.replace,
        tiles=_tiles(tiles, system, mechanism, tokens, first),
        packet_lines=_packet_lines(packet_bytes, first),
        record=flag("record", record),
    )
    problems = {name: completed(problem) for name, problem in problems.items()}
    sizes = _sample_sizes(list(problems.values()), mechanism, budget)
    return Job(model, system, phase, problems, sizes, given.meter, mechanism.unused_settings(given))


def named(kind: str, name: object, known: Mapping[str, Value]) -> Value:
    if not isinstance(name, str) or name not in known:
        raise ValueError(f"unknown {kind} {name!r}; use one of {', '.join(known)}")
    return known[name]


def _tiles(tiles: int | None, name: str, system: System, tokens: int, problem: Problem) -> int:
    most = min(MAX_TILES, problem.pieces_per_gpu)
    if tiles is None:
        by_blocks = -(-tokens // (problem.gpus * BLOCK_ROWS))
        return min(most, by_blocks) if system.bands == "blocks" else 1
    if system.bands == "none":
        raise ValueError(f"{name} does not cut its rows into bands; pass tiles=None")
    return whole_number("tiles", tiles, 1, most)


def _packet_lines(packet_bytes: int | None, problem: Problem) -> int | None:
    if packet_bytes is None:
        return None
    packet_bytes = whole_number("packet_bytes", packet_bytes)
    line, lines = problem.switch.line_bytes, problem.piece_lines
    most = min(lines, problem.switch.entries)
    sizes = [n * line for n in range(1, most + 1) if lines % n == 0]
    if packet_bytes not in sizes:
        raise ValueError(
            f"packet_bytes={packet_bytes!r} must be whole lines, divide a block's {lines * line} "
            f"bytes and fit the table; use one of {', '.join(map(str, sizes))}"
        )
    return packet_bytes // line


def _sample_sizes(problems: list[Problem], system: System, budget: int) -> tuple[int, ...]:
    """The pieces for each GPU to simulate: all if the budget allows, or else two smaller counts."""
    problem, sublayers = problems[0], len(problems)
    if system.bands == "library":
        # Each turn is whole kernels and one transfer, so the tokens hardly add to the cost.
        blocks = min(problem.pieces_per_gpu, problem.tiles * EXACT_WAVES * problem.hardware.sms)
        needed = (
            problem.gpus**2 * sublayers * (blocks + TURN_COST * problem.tiles) // BLOCKS_PER_PACKET
        )
        if needed > budget:
            raise _over_budget(needed, budget)
        return (problem.pieces_per_gpu,)
    cost = problem.gpus**2 * sum(_piece_cost(each, system) for each in problems)
    room = budget // cost
    if problem.pieces_per_gpu <= room:
        return (problem.pieces_per_gpu,)
    # A line through two runs needs each to fill the SMs.
    least = -(-problem.hardware.sms // problem.gpus)
    if room < 2 * least + 1:
        raise _over_budget(cost * min(problem.pieces_per_gpu, 2 * least + 1), budget)
    small = max(least, room // 4)
    return small, room - small


def _piece_cost(problem: Problem, system: System) -> int:
    """What one piece on one GPU takes from the budget. A packet reduced and loaded once costs 1."""
    packets = cais.packets_per_piece(problem) if system.merges or problem.packet_lines else 1
    loads = problem.loads_for(problem.columns) if system.merges else 1
    tiles = problem.columns / min(problem.strip_pieces, problem.pieces)
    return packets * (1 + loads) // 2 + int(tiles / TILES_PER_PACKET)


def _over_budget(needed: int, budget: int) -> ValueError:
    return ValueError(
        f"this needs a budget of {needed:,} packets, not {budget:,}; raise it (the limit is "
        f"{MAX_BUDGET:,}), or use one sub-layer, fewer GPUs or larger packets"
    )


def _run_sampled(
    runner: Runner, system: str, problem: Problem, sizes: tuple[int, ...]
) -> tuple[RunResult, RunResult]:
    """Runs a problem at each of ``sizes``, and extrapolates linearly if there are two.

    Returns the result for the whole problem, and that of the largest run, which has the timeline.
    """
    tiles = min(problem.tiles, sizes[0])
    runs = [runner(system, problem.sample(n, tiles)) for n in sizes]
    if len(runs) == 1:
        return runs[0], runs[0]
    (small, large), rest = runs, problem.pieces_per_gpu - sizes[1]
    slope = (large.seconds - small.seconds) / (sizes[1] - sizes[0])
    # Noise in two short runs must not make the rest faster than its SMs or its links.
    slope = max(slope, max(large.compute, large.up, large.down) / sizes[1])
    whole = _scaled(large, problem.pieces_per_gpu / sizes[1])
    return dataclasses.replace(whole, seconds=large.seconds + slope * rest), large


def _scaled(outcome: RunResult, factor: float) -> RunResult:
    counters = outcome.counters
    if counters is not None:
        counts = vars(counters).items()
        counters = Counters(**{k: n if "peak" in k else round(n * factor) for k, n in counts})
    times = {
        k: getattr(outcome, k) * factor for k in ("seconds", "compute", "up", "down", "wasted")
    }
    return dataclasses.replace(outcome, counters=counters, **times)
