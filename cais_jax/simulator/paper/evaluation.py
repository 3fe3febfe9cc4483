"""The CAIS paper's evaluation, rerun on its stated hardware and with a calibrated link rate."""

import dataclasses
import functools
import itertools
import statistics
from collections.abc import Callable

from cais_jax.simulator.hardware import Hardware
from cais_jax.simulator.paper import checks, published
from cais_jax.simulator.paper.testbed import (
    UNLIMITED,
    Row,
    Study,
    Testbed,
    communication_ratio,
    study,
    table_kb,
)
from cais_jax.simulator.workloads import SUBLAYERS
from cais_jax.switch.settings import Switch

UNPUBLISHED = ("tp-ring", "sp-ring", "overlap", "overlap-f32")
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


def calibration(testbed: Testbed) -> Study:
    """LLaMA-7B's communication time over its compute time, in prefill."""

    def row(name: str) -> Row:
        hardware = testbed.by_name[name]
        ratio = communication_ratio(
            testbed.run(testbed.model, testbed.calibrate_on, "prefill", hardware)
        )
        return {
            "hardware": name,
            "system": testbed.calibrate_on,
            "link_gb_per_s": hardware.link_rate / 1e9,
            "paper": published.COMMUNICATION_RATIO,
            "ratio": ratio,
        }

    return study(row, ("stated", "calibrated"))


def speedups(testbed: Testbed) -> Study:
    """CAIS's speedup over each system, as a geometric mean over the workloads."""

    def speedup(system: str, phase: str, hardware: Hardware) -> float:
        return statistics.geometric_mean(
            testbed.run(model, system, part, hardware).seconds
            / testbed.run(model, "cais", part, hardware).seconds
            for model, part in itertools.product(testbed.models, REPORTED_PHASES[phase])
        )

    def row(system: str, phase: str) -> Row:
        paper = dict(zip(REPORTED_PHASES, published.SPEEDUPS.get(system, ()), strict=False)).get(
            phase
        )
        ours = testbed.both(functools.partial(speedup, system, phase))
        errors = {
            column: 100 * (ours[name] / paper - 1) if paper else None
            for name, column in (
                ("stated", "stated_error_percent"),
                ("calibrated", "error_percent"),
            )
        }
        return {"over": system, "phase": phase, "paper": paper, **ours, **errors}

    return study(row, (*published.SPEEDUPS, *UNPUBLISHED), REPORTED_PHASES)


def coordination(testbed: Testbed) -> Study:
    """The table that merges everything, and the gap between a line's first and last request.

    Each is the largest over the workloads in prefill, with no limit on the table.
    """

    def worst(step: str, hardware: Hardware) -> tuple[float, float]:
        count = ["none", *MECHANISMS].index(step)
        flags: Row = dict.fromkeys(list(MECHANISMS.values())[:count], True)
        switch = Switch(coordinated=False, **UNLIMITED, **flags)
        runs = [testbed.run(m, "cais", "prefill", hardware, switch=switch) for m in testbed.models]
        table = max(map(table_kb, runs))
        return table, max(run.request_gap or 0 for run in runs) * 1e6

    def row(step: str) -> Row:
        return {
            "coordination": step,
            "paper_kb": published.TABLE_KB.get(step),
            **testbed.both(lambda hw: worst(step, hw)[0], "_kb"),
            "paper_saving": published.TABLE_SAVING.get(step),
            **testbed.both(lambda hw: 1 - worst(step, hw)[0] / worst("none", hw)[0], "_saving"),
            "paper_gap_us": published.GAP_MICROSECONDS.get(step),
            **testbed.both(lambda hw: worst(step, hw)[1], "_gap_us"),
        }

    return study(row, ("none", *MECHANISMS))


def table(testbed: Testbed) -> Study:
    """LLaMA-7B's speed in prefill against the table's size, relative to CAIS with 40 KB."""

    def speed(switch: Switch, hardware: Hardware) -> float:
        usual = testbed.run(testbed.model, "cais", "prefill", hardware)
        ours = testbed.run(testbed.model, "cais", "prefill", hardware, switch=switch)
        return usual.seconds / ours.seconds

    def row(entries: int) -> Row:
        return {
            "table_kb": entries * Switch().line_bytes // 1024,
            **testbed.both(functools.partial(speed, Switch(entries))),
            **testbed.both(functools.partial(speed, Switch(entries, False)), "_uncoordinated"),
        }

    return study(row, TABLE_ENTRIES)


def utilisation(testbed: Testbed) -> Study:
    """The links' mean use in the sub-layers; occupancy adds the repeats of missed merges."""

    def mean(system: str, figure: str, hardware: Hardware) -> float:
        runs = (testbed.run(model, system, "training", hardware) for model in testbed.models)
        return statistics.fmean(getattr(run, figure) for run in runs)

    def row(system: str) -> Row:
        return {
            "system": system,
            "paper": published.LINK_UTILISATION[system],
            **testbed.both(functools.partial(mean, system, "link_utilisation")),
            **testbed.both(functools.partial(mean, system, "link_occupancy"), "_occupancy"),
        }

    return study(row, CAIS_SYSTEMS)


def trace(testbed: Testbed) -> Study:
    """The links' occupancy over time, in LLaMA-7B's sub-layer L1."""

    def row(name: str, system: str) -> Row:
        run = testbed.run(testbed.model, system, "L1", testbed.by_name[name], record=True)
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

    return study(row, ("stated", "calibrated"), CAIS_SYSTEMS)


def scaling(testbed: Testbed) -> Study:
    """CAIS's throughput for each GPU against that of 8, in prefill, with the widths scaled."""

    def throughput(gpus: int, hardware: Hardware) -> float:
        widths = {k: getattr(testbed.model, k) * gpus // 8 for k in ("hidden", "ffn", "heads")}
        model = dataclasses.replace(testbed.model, **widths)
        weights = 4 * model.hidden + 2 * model.ffn
        flops = 2 * model.tokens * model.hidden * (weights + model.length)
        return flops / gpus / testbed.run(model, "cais", "prefill", hardware, gpus=gpus).seconds

    def row(gpus: int) -> Row:
        ours = testbed.both(lambda hw: throughput(gpus, hw) / throughput(8, hw))
        return {"gpus": gpus, "paper": published.SCALING.get(gpus), **ours}

    return study(row, (8, 16, 32))


STUDIES: dict[str, Callable[[Testbed], Study]] = {
    each.__name__: each
    for each in (
        *(
            checks.bandwidth,
            calibration,
            speedups,
            coordination,
            table,
            utilisation,
            trace,
            scaling,
        ),
        checks.sensitivity,
    )
}
