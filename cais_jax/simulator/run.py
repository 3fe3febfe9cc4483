"""`simulate`: from a workload to sub-layer problems, and from their outcomes to a result."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import TypeVar

from cais_jax.modes import DEFAULT_TILES
from cais_jax.simulator import merging, workloads
from cais_jax.simulator.hardware import Hardware
from cais_jax.simulator.machine import EXACT_WAVES, Gemm, Outcome, Problem
from cais_jax.simulator.result import Simulation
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
from cais_jax.switch.settings import Switch
from charm_jax._base.checks import flag, whole_number

MAX_GPUS = 64
MAX_TILES = 32
BUDGET = 100_000
MAX_BUDGET = 10_000_000
# What the turns of `overlap` cost to simulate: so many lone blocks make a packet, and a turn.
BLOCKS_PER_PACKET, TURN_COST = 100, 100
MAX_BLOCK_SECONDS = 10
BLOCK_ROWS = 128
# A norm reads the sum and the residual, and writes the new residual and its own output.
NORM_PASSES = 4
# In the order in which they run; a phase has some of them.
PARTS = (
    *("attention", "L1", "L2", "L4", "FFN-2 weight gradient", "QKV weight gradient", "L3"),
    *("FFN-1 weight gradient", "output weight gradient", "attention backward"),
)

Value = TypeVar("Value")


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
            ``"coconet"``, ``"fuselib"``, ``"t3"``, those three with ``-nvls``, or this library's
            ``"overlap"`` (partial sums in bfloat16, like the others) and ``"overlap-f32"``.
        phase: ``"training"``, ``"prefill"`` (or ``"inference"``), or a sub-layer ``"L1"``–``"L4"``.
        gpus: 2 to 64.
        hardware: The GPUs and links; by default the paper's.
        switch: The switches, and the seeded timing of every system's blocks. The table and the
            coordination matter to the ``cais`` systems, and ``cais-base`` is uncoordinated unless
            a mechanism is turned on by name.
        tiles: The bands of rows, in the systems that have them.
        packet_bytes: Simulates every switch, with packets of this size, down to one line. By
            default one switch stands for all, and a block's lines on it are one packet.
        budget: The most packets to simulate, counted once for each GPU. A larger problem is run at
            two smaller numbers of tokens and extrapolated. The default takes a few seconds.
        record: Keeps the timeline, for `Simulation.write_trace` and `Simulation.link_trace`.
    """
    return prepare(
        workload, system, phase, gpus, hardware, switch, tiles, packet_bytes, budget, record
    ).run()


@dataclasses.dataclass(frozen=True)
class Job:
    """A simulation that has passed every check. ``sizes`` is as in `_sample_sizes`."""

    model: Workload
    system: System
    phase: str
    problems: dict[str, Problem]
    sizes: tuple[int, ...]
    meter: Meter | None

    def run(self) -> Simulation:
        totals, timeline = {}, {}
        for name, problem in self.problems.items():
            totals[name], timeline[name] = _run_sampled(self.system, problem, self.sizes)
        hardware = problem.hardware
        for name, flops in workloads.local_flops(self.model, self.phase, problem.gpus).items():
            compute = flops / (hardware.sms * hardware.block_flops)
            alone = Outcome(compute + hardware.launch_seconds, compute, up=0, down=0)
            totals[name] = timeline[name] = alone
        names = [name for name in PARTS if name in totals]
        result = _summarise(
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
    machine, given = _settings("hardware", hardware, Hardware), _settings("switch", switch, Switch)
    coordinated = given.coordinated and mechanism.coordinated
    used = dataclasses.replace(given, meter=None, coordinated=coordinated)
    problems = {name: _problem(model, name, gpus, machine, used) for name in sublayers}
    first = problems[sublayers[0]]
    completed = functools.partial(
        dataclasses.replace,
        tiles=_tiles(tiles, system, mechanism, model, first),
        packet_lines=_packet_lines(packet_bytes, first),
        record=flag("record", record),
    )
    problems = {name: completed(problem) for name, problem in problems.items()}
    sizes = _sample_sizes(problems[sublayers[0]], mechanism, budget, len(sublayers))
    return Job(model, mechanism, phase, problems, sizes, given.meter)


def named(kind: str, name: object, known: Mapping[str, Value]) -> Value:
    if not isinstance(name, str) or name not in known:
        raise ValueError(f"unknown {kind} {name!r}; use one of {', '.join(known)}")
    return known[name]


def _settings(name: str, value: Value | None, kind: type[Value]) -> Value:
    if value is not None and not isinstance(value, kind):
        raise TypeError(f"{name}={value!r} must be a cais_jax.{kind.__name__} or None")
    return value or kind()


def _problem(
    model: Workload, sublayer: str, gpus: int, hardware: Hardware, switch: Switch
) -> Problem:
    elements, block = model.tokens * model.hidden, hardware.block_bytes
    pieces_per_gpu = -(-elements * ELEMENT_BYTES // (block * gpus))
    piece = elements / (pieces_per_gpu * gpus)
    stripe = switch.line_bytes * switch.switches
    if stripe > block:
        raise ValueError(
            f"line_bytes × switches is {stripe:,}, more than a thread block's {block:,} "
            f"bytes; use line_bytes={block // switch.switches // 16 * 16} or less"
        )
    inner, outer = workloads.widths(model, sublayer)
    per_width = 2 * piece / gpus / hardware.block_flops
    norm = NORM_PASSES * piece * ELEMENT_BYTES * hardware.sms / hardware.memory_rate
    if (longest := max(norm, per_width * max(inner, outer))) > MAX_BLOCK_SECONDS:
        raise ValueError(
            f"a thread block would take {longest:.3g} s and the limit is {MAX_BLOCK_SECONDS}; "
            "raise sm_flops or memory_rate, or use a narrower model"
        )
    return Problem(
        hardware,
        switch,
        gpus,
        pieces_per_gpu,
        piece_lines=int(-(-piece * ELEMENT_BYTES // stripe)) * switch.switches,
        producer=Gemm("gemm-rs", 0, inner * per_width),
        norm=Gemm("norm", 1, norm),
        consumer=Gemm("ag-gemm", 2, outer * per_width),
        tiles=1,
    )


def _tiles(tiles: int | None, name: str, system: System, model: Workload, problem: Problem) -> int:
    most = min(MAX_TILES, problem.pieces_per_gpu)
    if tiles is None:
        by_blocks = -(-model.tokens // (problem.gpus * BLOCK_ROWS))
        return min(most, {"none": 1, "library": DEFAULT_TILES, "blocks": by_blocks}[system.bands])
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


def _sample_sizes(problem: Problem, system: System, budget: int, sublayers: int) -> tuple[int, ...]:
    """The pieces for each GPU in the one run of the whole problem, or in two smaller ones."""
    if system.bands == "library":
        # Each turn is whole kernels and one transfer, so the tokens hardly add to the cost.
        blocks = min(problem.pieces_per_gpu, problem.tiles * EXACT_WAVES * problem.hardware.sms)
        needed = (
            problem.gpus**2 * sublayers * (blocks + TURN_COST * problem.tiles) // BLOCKS_PER_PACKET
        )
        if needed > budget:
            raise _over_budget(needed, budget)
        return (problem.pieces_per_gpu,)
    packets = merging.packets_per_piece(problem) if system.merges or problem.packet_lines else 1
    cost = packets * problem.gpus**2 * sublayers
    room = budget // cost
    if problem.pieces_per_gpu <= room:
        return (problem.pieces_per_gpu,)
    # A line through two runs needs each to fill the SMs.
    least = -(-problem.hardware.sms // problem.gpus)
    if room < 2 * least + 1:
        raise _over_budget(cost * min(problem.pieces_per_gpu, 2 * least + 1), budget)
    small = max(least, room // 4)
    return small, room - small


def _over_budget(needed: int, budget: int) -> ValueError:
    return ValueError(
        f"this needs a budget of {needed:,} packets, not {budget:,}; raise it (the limit is "
        f"{MAX_BUDGET:,}), or use one sub-layer, fewer GPUs or larger packets"
    )


def _run_sampled(
    system: System, problem: Problem, sizes: tuple[int, ...]
) -> tuple[Outcome, Outcome]:
    """The whole problem's outcome, and that of the largest run that it comes from."""
    tiles = min(problem.tiles, sizes[0])
    run = _run.__wrapped__ if problem.record else _run
    runs = [run(system, dataclasses.replace(problem, pieces_per_gpu=n, tiles=tiles)) for n in sizes]
    if len(runs) == 1:
        return runs[0], runs[0]
    (small, large), rest = runs, problem.pieces_per_gpu - sizes[1]
    slope = (large.seconds - small.seconds) / (sizes[1] - sizes[0])
    # Noise in two short runs must not make the rest faster than its SMs or its links.
    slope = max(slope, max(large.compute, large.up, large.down) / sizes[1])
    whole = _scaled(large, problem.pieces_per_gpu / sizes[1])
    return dataclasses.replace(whole, seconds=large.seconds + slope * rest), large


@functools.lru_cache(maxsize=1024)
def _run(system: System, problem: Problem) -> Outcome:
    return system.run(problem)


def _scaled(outcome: Outcome, factor: float) -> Outcome:
    counters = outcome.counters
    if counters is not None:
        counts = vars(counters).items()
        counters = Counters(**{k: n if "peak" in k else round(n * factor) for k, n in counts})
    times = {
        k: getattr(outcome, k) * factor for k in ("seconds", "compute", "up", "down", "wasted")
    }
    return dataclasses.replace(outcome, counters=counters, **times)


def _summarise(
    parts: dict[str, Outcome],
    total_rate: float,
    sampled: float,
    timeline: list[tuple[str, Outcome]] | None,
) -> Simulation:
    outcomes = parts.values()
    sublayers = [parts[name] for name in workloads.SUBLAYERS if name in parts]
    up, down = sum(o.up for o in outcomes), sum(o.down for o in outcomes)
    capacity = 2 * sum(o.seconds for o in sublayers)
    counters = [o.counters for o in outcomes if o.counters is not None]
    gaps = [o.gap for o in outcomes if o.gap is not None]
    return Simulation(
        seconds=sum(o.seconds for o in outcomes),
        compute_seconds=sum(o.compute for o in outcomes),
        link_seconds=max(up, down),
        link_utilisation=(up + down - sum(o.wasted for o in outcomes)) / capacity,
        link_occupancy=(up + down) / capacity,
        bytes_to_switch=round(up * total_rate),
        bytes_from_switch=round(down * total_rate),
        counters=sum(counters, Counters()) if counters else None,
        request_gap=sum(gaps) / len(gaps) if gaps else None,
        parts={name: outcome.seconds for name, outcome in parts.items()},
        sampled=sampled,
        _timeline=timeline,
    )
