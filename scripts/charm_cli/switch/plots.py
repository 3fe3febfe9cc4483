"""The simulator's plots. Matplotlib is optional, so it is imported only to draw."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

Finding = dict[str, Any]  # Each study has its own columns: names, numbers and lists of them.
Rows = Sequence[Finding]

COLOURS = {"paper": "0.55", "stated": "tab:blue", "calibrated": "tab:orange"}
MACHINES = ("stated", "calibrated")


def _figure() -> Figure:
    from matplotlib.figure import Figure

    return Figure(figsize=(7, 4), dpi=130, layout="constrained")


def sweep(points: Rows, seconds: Sequence[float], swept: Sequence[str], path: Path) -> None:
    """Time against the first swept setting, or a bar for each system if there is none."""
    figure = _figure()
    axes = figure.subplots()
    if swept:
        lines = defaultdict(list)
        for point, time in zip(points, seconds, strict=True):
            label = " ".join([point["system"], *(f"{name}={point[name]}" for name in swept[1:])])
            lines[label].append((str(point[swept[0]]), time * 1e3))
        for label, line in lines.items():
            axes.plot(*zip(*line, strict=True), marker="o", label=label)
        axes.set(xlabel=swept[0], ylabel="modelled time (ms)", ylim=(0, 1.1e3 * max(seconds)))
        figure.legend(loc="outside right upper", fontsize="small")
    else:
        axes.barh([point["system"] for point in points], [time * 1e3 for time in seconds])
        axes.set(xlabel="modelled time (ms)")
        axes.invert_yaxis()
    figure.savefig(path)


def study(name: str, rows: Rows, path: Path) -> None:
    figure = _figure()
    DRAWINGS[name](figure, rows)
    figure.savefig(path)


def _bars(axes: Axes, rows: Rows, label: str, suffix: str = "") -> None:
    """The paper's figure, where it gives one, beside ours on each machine."""
    for offset, (source, colour) in enumerate(COLOURS.items(), -1):
        heights = [row[source + suffix] or 0 for row in rows]
        places = [place + 0.27 * offset for place in range(len(rows))]
        axes.bar(places, heights, 0.27, color=colour, label=source)
    axes.set_xticks(range(len(rows)), [str(row[label]) for row in rows])


def _legend(figure: Figure, axes: Axes) -> None:
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=4)


def _speedups(figure: Figure, rows: Rows) -> None:
    figure.set_size_inches(11, 7)
    phases = list(dict.fromkeys(row["phase"] for row in rows))
    for axes, phase in zip(figure.subplots(len(phases), sharey=True), phases, strict=True):
        _bars(axes, [row for row in rows if row["phase"] == phase], "over")
        axes.axhline(1, color="black", linewidth=0.6)
        axes.set(title=phase, ylabel="CAIS's speedup")
        axes.tick_params(axis="x", labelsize="small")
    _legend(figure, axes)


def _coordination(figure: Figure, rows: Rows) -> None:
    figure.set_size_inches(11, 4)
    labels = {"_kb": "table needed (KB a port)", "_gap_us": "first to last request (µs)"}
    for axes, (suffix, label) in zip(figure.subplots(1, 2), labels.items(), strict=True):
        _bars(axes, rows, "coordination", suffix)
        axes.set(ylabel=label)
        axes.tick_params(axis="x", labelsize="small")
    _legend(figure, axes)


def _table(figure: Figure, rows: Rows) -> None:
    axes, sizes = figure.subplots(), [row["table_kb"] for row in rows]
    for machine in MACHINES:
        for column, style in ((machine, "o-"), (f"{machine}_uncoordinated", "s--")):
            speeds, label = [row[column] for row in rows], column.replace("_", ", ")
            axes.plot(sizes, speeds, style, color=COLOURS[machine], label=label)
    axes.set(xscale="log", xlabel="table (KB a port)", ylabel="speed over CAIS with 40 KB")
    axes.set_xticks(sizes, [str(size) for size in sizes])
    axes.minorticks_off()
    axes.set_ylim(bottom=0)
    axes.legend(loc="lower right")


def _utilisation(figure: Figure, rows: Rows) -> None:
    axes = figure.subplots()
    _bars(axes, rows, "system")
    axes.set(ylabel="link utilisation", ylim=(0, 1))
    _legend(figure, axes)


def _trace(figure: Figure, rows: Rows) -> None:
    figure.set_size_inches(11, 6)
    grid = figure.subplots(len(rows) // 2, 2, sharex="col", sharey=True)
    for axes, row in zip(grid.T.flat, rows, strict=True):
        for column, colour in (("to_switch", "tab:green"), ("from_switch", "tab:purple")):
            axes.stairs(row[column], row["edges_us"], color=colour, label=column.replace("_", " "))
        axes.set(title=f"{row['system']}, {row['hardware']}")
    figure.supxlabel("time (µs)")
    figure.supylabel("link occupancy")
    _legend(figure, axes)


def _scaling(figure: Figure, rows: Rows) -> None:
    axes = figure.subplots()
    _bars(axes, rows, "gpus")
    axes.set(xlabel="GPUs", ylabel="throughput for each GPU, against 8")
    _legend(figure, axes)


DRAWINGS = {
    "speedups": _speedups,
    "coordination": _coordination,
    "table": _table,
    "utilisation": _utilisation,
    "trace": _trace,
    "scaling": _scaling,
}
