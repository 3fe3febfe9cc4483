"""The CAIS paper's evaluation, rerun on its stated hardware and with a calibrated link rate.

A study is a list of rows yet to be computed, so that a caller can show progress.
"""

import dataclasses
import functools
import itertools
import statistics
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from cais_jax.simulator.hardware import Hardware
from cais_jax.simulator.paper import published
from cais_jax.simulator.result import Simulation
from cais_jax.simulator.run import MAX_BUDGET, prepare
from cais_jax.simulator.systems import SYSTEMS
from cais_jax.simulator.workloads import SUBLAYERS, WORKLOADS, Workload
from cais_jax.switch.settings import MAX_ENTRIES, Switch

# A row holds names, figures, gaps and series, and each reader knows its study's columns.
Row = dict[str, Any]
Study = list[Callable[[], Row]]

REPORTED_PHASES = {"inference": ("prefill",), "training": ("training",), "sub-layer": SUBLAYERS}
CAIS_SYSTEMS = ("cais-base", "cais-partial", "cais")
# Each step adds one mechanism.
MECHANISMS = {
    "groups": "groups",
    "+ launch sync": "launch_sync",
    "+ access sync": "access_sync",
    "+ throttle": "throttle",
}
TABLE_ENTRIES = (64, 128, 192, 320, 640, 1280, 2560)
# A table that never evicts.
UNLIMITED: Row = {"entries": MAX_ENTRIES, "timeout": 0.5}
# A low and a high value of each assumed parameter.
ASSUMED = {
    "gemm_efficiency": (0.5, 0.9),
    "memory_rate": (0.8375e12, 3.35e12),
    "resident_blocks": (1, 4),
    "launch_seconds": (1e-6, 10e-6),
    "collective_sms": (4, 16),
    "block_bytes": (16384, 65536),
    "issue_seconds": (0.1e-6, 2e-6),
    "throttle_window": (1, 6),
    "nvls_pieces": (32, 256),
    "skew": (5e-6, 40e-6),
    "jitter": (0.02, 0.2),
    "timeout": (10e-6, 100e-6),
    "tiles": (3, 18),
}
SENSITIVE = ("tp-nvls", "sp-nvls", "t3", "coconet-nvls", "cais-base", "overlap")


def communication_ratio(result: Simulation) -> float:
    """The time that is not compute, over the time that is."""
    return result.seconds / result.compute_seconds - 1


def calibrate(model: Workload, system: str) -> float:
    """The link rate at which ``model`` has the paper's ratio of communication to compute."""
    rate = Hardware().link_rate
    for _ in range(5):
        result = prepare(model, system, "prefill", hardware=Hardware(link_rate=rate)).run()
        rate *= communication_ratio(result) / published.COMMUNICATION_RATIO
    return float(f"{rate:.3g}")


class Evaluation:
    """The last of ``workloads`` sets the calibration, and is the one in single-model studies.

    The ratio could be that of either system without overlap. The default has the collectives of
    the paper's own sub-layers, a reduce-scatter and an all-gather.
    """

    def __init__(
        self, workloads: Mapping[str, Workload] = WORKLOADS, calibrate_on: str = "sp-nvls"
    ) -> None:
        if calibrate_on not in ("sp-nvls", "tp-nvls"):
            raise ValueError(
                f"can't calibrate on {calibrate_on!r}; use sp-nvls or tp-nvls, which don't overlap"
            )
        self.calibrate_on = calibrate_on
        self.models = list(workloads.values())
        self.model = self.models[-1]

    @functools.cached_property
    def machines(self) -> dict[str, Hardware]:
        rate = calibrate(self.model, self.calibrate_on)
        return {"stated": Hardware(), "calibrated": Hardware(link_rate=rate)}

    def _both(self, figure: Callable[[Hardware], float], suffix: str = "") -> Row:
        return {name + suffix: figure(hardware) for name, hardware in self.machines.items()}

    def _run(
        self,
        model: Workload,
        system: str,
        phase: str,
        hardware: Hardware,
        *,
        gpus: int = 8,
        switch: Switch | None = None,
        tiles: int | None = None,
        record: bool = False,
    ) -> Simulation:
        job = prepare(
            model, system, phase, gpus, hardware, switch, tiles, budget=MAX_BUDGET, record=record
        )
        return job.run()

    def calibration(self) -> Study:
        """LLaMA-7B's communication time over its compute time, in prefill."""

        def row(name: str) -> Row:
            hardware = self.machines[name]
            ratio = communication_ratio(
                self._run(self.model, self.calibrate_on, "prefill", hardware)
            )
            return {
                "hardware": name,
                "system": self.calibrate_on,
                "link_gb_per_s": hardware.link_rate / 1e9,
                "paper": published.COMMUNICATION_RATIO,
                "ratio": ratio,
            }

        return _study(row, ("stated", "calibrated"))

    def speedups(self) -> Study:
        """CAIS's speedup over each system, as a geometric mean over the workloads."""

        def speedup(system: str, phase: str, hardware: Hardware) -> float:
            return statistics.geometric_mean(
                self._run(model, system, part, hardware).seconds
                / self._run(model, "cais", part, hardware).seconds
                for model, part in itertools.product(self.models, REPORTED_PHASES[phase])
            )

        def row(system: str, phase: str) -> Row:
            paper = dict(
                zip(REPORTED_PHASES, published.SPEEDUPS.get(system, ()), strict=False)
            ).get(phase)
            ours = self._both(functools.partial(speedup, system, phase))
            error = 100 * (ours["calibrated"] / paper - 1) if paper else None
            return {"over": system, "phase": phase, "paper": paper, **ours, "error_percent": error}

        return _study(row, (*published.SPEEDUPS, "overlap", "overlap-f32"), REPORTED_PHASES)

    def coordination(self) -> Study:
        """The table that merges everything, and the gap between a line's first and last request.

        Each is the largest over the workloads in prefill, with no limit on the table.
        """

        def worst(step: str, hardware: Hardware) -> tuple[float, float]:
            count = ["none", *MECHANISMS].index(step)
            flags: Row = dict.fromkeys(list(MECHANISMS.values())[:count], True)
            switch = Switch(coordinated=False, **UNLIMITED, **flags)
            runs = [self._run(m, "cais", "prefill", hardware, switch=switch) for m in self.models]
            table = max(map(_table_kb, runs))
            return table, max(run.request_gap or 0 for run in runs) * 1e6

        def row(step: str) -> Row:
            return {
                "coordination": step,
                "paper_kb": published.TABLE_KB.get(step),
                **self._both(lambda hw: worst(step, hw)[0], "_kb"),
                "paper_saving": published.TABLE_SAVING.get(step),
                **self._both(lambda hw: 1 - worst(step, hw)[0] / worst("none", hw)[0], "_saving"),
                "paper_gap_us": published.GAP_MICROSECONDS.get(step),
                **self._both(lambda hw: worst(step, hw)[1], "_gap_us"),
            }

        return _study(row, ("none", *MECHANISMS))

    def table(self) -> Study:
        """LLaMA-7B's speed in prefill against the table's size, relative to CAIS with 40 KB."""

        def speed(switch: Switch, hardware: Hardware) -> float:
            usual = self._run(self.model, "cais", "prefill", hardware)
            ours = self._run(self.model, "cais", "prefill", hardware, switch=switch)
            return usual.seconds / ours.seconds

        def row(entries: int) -> Row:
            return {
                "table_kb": entries * Switch().line_bytes // 1024,
                **self._both(functools.partial(speed, Switch(entries))),
                **self._both(functools.partial(speed, Switch(entries, False)), "_uncoordinated"),
            }

        return _study(row, TABLE_ENTRIES)

    def utilisation(self) -> Study:
        """The links' mean use in the sub-layers; occupancy adds the repeats of missed merges."""

        def mean(system: str, figure: str, hardware: Hardware) -> float:
            runs = (self._run(model, system, "training", hardware) for model in self.models)
            return statistics.fmean(getattr(run, figure) for run in runs)

        def row(system: str) -> Row:
            return {
                "system": system,
                "paper": published.LINK_UTILISATION[system],
                **self._both(functools.partial(mean, system, "link_utilisation")),
                **self._both(functools.partial(mean, system, "link_occupancy"), "_occupancy"),
            }

        return _study(row, CAIS_SYSTEMS)

    def trace(self) -> Study:
        """The links' occupancy over time, in LLaMA-7B's sub-layer L1."""

        def row(name: str, system: str) -> Row:
            run = self._run(self.model, system, "L1", self.machines[name], record=True)
            edges, up, down = run.link_trace(60)
            return {
                "hardware": name,
                "system": system,
                "microseconds": run.seconds * 1e6,
                "mean_to_switch": float(up.mean()),
                "mean_from_switch": float(down.mean()),
                "edges_us": (edges * 1e6).tolist(),
                "to_switch": up.tolist(),
                "from_switch": down.tolist(),
            }

        return _study(row, ("stated", "calibrated"), CAIS_SYSTEMS)

    def scaling(self) -> Study:
        """CAIS's throughput for each GPU against that of 8, in prefill, with the widths scaled."""

        def throughput(gpus: int, hardware: Hardware) -> float:
            widths = {k: getattr(self.model, k) * gpus // 8 for k in ("hidden", "ffn", "heads")}
            model = dataclasses.replace(self.model, **widths)
            weights = 4 * model.hidden + 2 * model.ffn
            flops = 2 * model.tokens * model.hidden * (weights + model.length)
            return flops / gpus / self._run(model, "cais", "prefill", hardware, gpus=gpus).seconds

        def row(gpus: int) -> Row:
            ours = self._both(lambda hw: throughput(gpus, hw) / throughput(8, hw))
            return {"gpus": gpus, "paper": published.SCALING.get(gpus), **ours}

        return _study(row, (8, 16, 32))

    def sensitivity(self) -> Study:
        """CAIS's speedup in LLaMA-7B's sub-layer L1, calibrated, with one assumption changed.

        Then the table that merges everything, with coordination and without.
        """

        def row(name: str, value: float | None) -> Row:
            hardware, switch = self.machines["calibrated"], Switch()
            change: Row = {name: value}
            if hasattr(hardware, name):
                hardware = dataclasses.replace(hardware, **change)
            elif hasattr(switch, name):
                switch = dataclasses.replace(switch, **change)

            def run(system: str, switch: Switch = switch) -> Simulation:
                tiles = change.get("tiles") if SYSTEMS[system].bands == "blocks" else None
                return self._run(self.model, system, "L1", hardware, switch=switch, tiles=tiles)

            def table(coordinated: bool) -> float:
                roomy = dataclasses.replace(switch, coordinated=coordinated, **UNLIMITED)
                return _table_kb(run("cais", roomy))

            return {
                "parameter": name,
                "value": value and f"{value:g}",
                **{system: run(system).seconds / run("cais").seconds for system in SENSITIVE},
                "table_kb": table(True),
                "uncoordinated_kb": table(False),
            }

        return [functools.partial(row, name, value) for name, value in _variations()]


def _table_kb(run: Simulation) -> float:
    assert run.counters is not None
    return run.counters.peak_bytes / 1024


def _variations() -> Iterator[tuple[str, float | None]]:
    yield "defaults", None
    for name, values in ASSUMED.items():
        yield from ((name, value) for value in values)


def _study(row: Callable[..., Row], *axes: Iterable[str | int]) -> Study:
    return [functools.partial(row, *point) for point in itertools.product(*axes)]


STUDIES = (
    "calibration",
    "speedups",
    "coordination",
    "table",
    "utilisation",
    "trace",
    "scaling",
    "sensitivity",
)
