"""One run of the simulator, or a sweep."""

import dataclasses
import itertools
import math
import sys
import typing
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from rich.console import Console
from rich.progress import track

from cais_jax import Hardware, Simulation, Switch, Workload
from cais_jax.simulator.run import Job, named, prepare
from cais_jax.simulator.systems import SYSTEMS
from cais_jax.simulator.workloads import WORKLOADS
from charm_cli._base.errors import UsageError
from charm_cli._base.output import Row, print_json, print_table
from charm_cli.switch import plots

MAX_RUNS = 256
Value = str | bool | int | float
Point = dict[str, Any]  # One run's settings, each of the type that TYPES gives for its name.
Item = TypeVar("Item")


def _fields(kind: type) -> dict[str, type]:
    hints = typing.get_type_hints(kind)
    names = [field.name for field in dataclasses.fields(kind) if field.name != "meter"]
    return {name: (typing.get_args(hints[name]) or [hints[name]])[0] for name in names}


ARGUMENTS = {"phase": str, "gpus": int, "tiles": int, "packet_bytes": int, "budget": int}
MODEL, HARDWARE, SWITCH = _fields(Workload), _fields(Hardware), _fields(Switch)
NAMES = dict.fromkeys(("workload", "system", "hardware"), str)
TYPES = {**NAMES, **ARGUMENTS, **MODEL, **HARDWARE, **SWITCH}
# A named model stays itself on other sequences, or with more of its layers.
ARCHITECTURE = ("hidden", "ffn", "heads", "kv_heads", "gated")


def run(
    given: Mapping[str, Value],
    assignments: Sequence[str],
    plot: Path | None,
    trace: Path | None,
    as_json: bool,
) -> None:
    """``given`` has the values of flags, and ``assignments`` the text of --set and --sweep."""
    axes = _axes(given, assignments)
    count = math.prod(map(len, axes.values()))
    if count > MAX_RUNS:
        raise UsageError(f"that is {count:,} runs and the limit is {MAX_RUNS}; sweep fewer values")
    if trace and count > 1:
        raise UsageError(
            f"--trace records one run, not {count}; choose one system and drop --sweep"
        )
    points = [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]
    jobs = [_job(point, record=trace is not None) for point in points]
    for name in axes:
        if all(name in job.unused for job in jobs):
            systems = ", ".join(map(str, axes["system"]))
            raise UsageError(
                f"{name} has no effect on {systems}; drop it, or {jobs[0].unused[name]}"
            )
    points = [_labelled(point, job.model) for point, job in zip(points, jobs, strict=True)]

    results = [job.run() for job in with_progress(jobs, "Simulating")]
    swept = [name for name, values in axes.items() if len(values) > 1 and name != "system"]
    # A sweep may make some models custom, and custom models differ only in their dimensions.
    swept += [name for name in ("workload", *MODEL) if name not in swept and _varies(name, points)]
    if as_json:
        print_json([_document(point, run) for point, run in zip(points, results, strict=True)])
    else:
        _print(points, results, swept)
    if trace:
        results[0].write_trace(trace)
    if plot:
        plots.sweep(points, [result.seconds for result in results], swept, plot)


def with_progress(items: Sequence[Item], description: str) -> Iterable[Item]:
    console = Console(stderr=True)
    hidden = len(items) < 2 or not sys.stderr.isatty()
    return track(items, description, console=console, transient=True, disable=hidden)


def _axes(given: Mapping[str, Value], assignments: Sequence[str]) -> dict[str, list[Value]]:
    """The sweep's values for each setting. The systems vary fastest, so that they are adjacent."""
    axes: dict[str, list[Value]] = {
        name: _values(name, value) if isinstance(value, str) else [value]
        for name, value in given.items()
    }
    for text in assignments:
        name, equals, values = text.partition("=")
        name = name.strip().replace("-", "_")
        if not equals:
            raise UsageError(f"{text!r} has no value; write NAME=VALUE, as in entries=320")
        if name in axes:
            raise UsageError(f"{name} is given twice; keep one")
        axes[name] = _values(name, values)
    systems = axes.pop("system", ["cais"])
    return {"workload": ["llama-7b"], "phase": ["training"], "gpus": [8], **axes, "system": systems}


def _values(name: str, text: str) -> list[Value]:
    kind = named("setting", name, TYPES)
    words = SYSTEMS if (name, text) == ("system", "all") else text.split(",")
    return [_parse(name, kind, word.strip()) for word in words]


def _parse(name: str, kind: type, word: str) -> Value:
    try:
        return {"true": True, "false": False}[word.lower()] if kind is bool else kind(word)
    except (KeyError, ValueError):
        wanted = {bool: "true or false", int: "a whole number", float: "a number"}[kind]
        raise UsageError(f"{name} can't be {word!r}; give {wanted}") from None


def _job(point: Point, record: bool) -> Job:
    def part(names: dict[str, type]) -> Point:
        return {name: value for name, value in point.items() if name in names}

    hardware = part(HARDWARE)
    if "link_rate" in hardware:
        if not 0.001 <= hardware["link_rate"] <= 1e6:
            raise UsageError(
                f"the link rate {point['link_rate']:g} is in GB/s; use 0.001 to 1000000"
            )
        hardware["link_rate"] *= 1e9
    model = dataclasses.replace(named("workload", point["workload"], WORKLOADS), **part(MODEL))
    return prepare(
        model,
        point["system"],
        hardware=Hardware.preset(point.get("hardware", "paper"), **hardware),
        switch=Switch(**part(SWITCH)),
        record=record,
        **part(ARGUMENTS),
    )


def _labelled(point: Point, model: Workload) -> Point:
    """A changed model is ``custom``, and shows the dimensions that it inherited."""
    base = WORKLOADS[point["workload"]]
    if all(getattr(model, name) == getattr(base, name) for name in ARCHITECTURE):
        return point
    sizes = {name: getattr(model, name) for name in ("hidden", "ffn", "heads", "length", "batch")}
    return point | sizes | {"workload": "custom"}


def _varies(name: str, points: list[Point]) -> bool:
    return all(name in point for point in points) and len({point[name] for point in points}) > 1


def _document(point: Point, result: Simulation) -> dict[str, object]:
    figures = {name: value for name, value in vars(result).items() if not name.startswith("_")}
    return {**point, **figures, "counters": result.counters and vars(result.counters)}


def _print(points: list[Point], results: list[Simulation], swept: list[str]) -> None:
    first, rows = points[0], []
    for point, result in zip(points, results, strict=True):
        if point["system"] == first["system"]:
            reference = result.seconds
        row: Row = {name: str(point[name]) for name in (*swept, "system")}
        row["ms"] = f"{result.seconds * 1e3:.3f}"
        if point["system"] != first["system"]:
            row[f"time_over_{first['system']}"] = result.seconds / reference
        rows.append({**row, **_figures(result)})
    fixed = [
        f"{name}={value}"
        for name, value in first.items()
        if name != "system" and all(point.get(name) == value for point in points)
    ]
    caption = "Modelled, not measured."
    if any(result.sampled < 1 for result in results):
        caption += " Extrapolated from the share of the tokens shown; --set budget=N raises it."
    print_table(rows, " ".join(fixed), caption)
    if len(results) == 1:
        print_table([{"part": name, "ms": t * 1e3} for name, t in results[0].parts.items()])


def _figures(result: Simulation) -> Row:
    figures: Row = {
        "compute_ms": result.compute_seconds * 1e3,
        "link_ms": result.link_seconds * 1e3,
        "link_use": f"{result.link_utilisation:.1%}",
    }
    if counters := result.counters:
        figures["merged"] = f"{counters.merges / counters.requests:.1%}"
        figures["peak_KB"] = counters.peak_bytes / 1024
    if result.sampled < 1:
        figures["simulated"] = f"{result.sampled:.1%}"
    return figures
