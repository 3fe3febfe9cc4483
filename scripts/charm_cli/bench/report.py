"""Times a benchmark's contenders, and reports them as a table, JSON or a picture."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import TracebackType
from typing import NamedTuple

import jax
import numpy as np
import typer

from charm_cli._base import output
from charm_cli._base.errors import usage_errors
from charm_cli.runtime import cluster, timing
from charm_cli.runtime.timing import Contender, WrongResult


class Result(NamedTuple):
    """One row of the report, as plain numbers, so that the contender's arrays can be freed."""

    shape: str
    phase: str
    contender: str
    figures: dict[str, float]

    def row(self) -> output.Row:
        return {
            "shape": self.shape,
            "pass": self.phase,
            "contender": self.contender,
            **self.figures,
        }


@dataclass
class Report:
    """Collects a benchmark's rows, and prints them as its ``with`` block ends, even by an error."""

    hardware: str
    warmup: int
    iterations: int
    as_json: bool
    plot: Path | None
    profile: Path | None
    rows: list[Result] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    faults: int = 0  # Failures that did not stop the run, and yet decide its exit status.

    def benchmark(self, shape: str, contenders: Sequence[Contender]) -> list[Result]:
        """Times the contenders and returns their new rows. Speedups are over each pass's first."""
        calls, first = (
            timing.time_interleaved(contenders, self.warmup, self.iterations),
            len(self.rows),
        )
        turn = {"calls_a_turn": calls} if calls > 1 else {}
        if self.profile is not None:  # Apart from the timed turns, which tracing would slow.
            with jax.profiler.trace(self.profile):
                timing.time_interleaved(
                    [Contender(c.name, c.phase, c.run) for c in contenders], 0, 2, calls=1
                )
        for phase in dict.fromkeys(contender.phase for contender in contenders):
            same_pass = [contender for contender in contenders if contender.phase == phase]
            self.rows += [
                Result(shape, phase, contender.name, _figures(contender, same_pass[0]) | turn)
                for contender in same_pass
            ]
        return self.rows[first:]

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def __enter__(self) -> "Report":
        return self

    def __exit__(
        self, _: type[BaseException] | None, error: BaseException | None, __: TracebackType | None
    ) -> None:
        if self.rows and jax.process_index() == 0:
            self._show()
        if isinstance(error, WrongResult):
            print(f"error: {error}; run charm-jax doctor", file=sys.stderr)
            raise typer.Exit(1)
        if error is None and (self.faults or not self.rows):
            what = f"{self.faults} contender(s) failed" if self.faults else "nothing was timed"
            print(f"error: {what}; run charm-jax doctor", file=sys.stderr)
            raise typer.Exit(1)

    def _show(self) -> None:
        turns = {"warmup": self.warmup, "iterations": self.iterations}
        rows = [result.row() for result in self.rows]
        if self.as_json:
            output.print_json(
                {"hardware": self.hardware, **turns, "notes": self.notes, "rows": rows}
            )
        else:
            method = f"Medians of {self.iterations} turns; the spread is the interquartile range."
            output.print_table(rows, self.hardware, "\n".join([method, *self.notes]))
        if self.plot is not None:
            with usage_errors():
                _draw(self.rows, self.hardware, self.plot)


def _figures(contender: Contender, baseline: Contender) -> dict[str, float]:
    low, high = np.percentile(contender.seconds, [25, 75]).tolist()
    row: dict[str, float] = {
        "ms": 1e3 * contender.median,
        "spread_ms": 1e3 * (high - low),
        "speedup": baseline.median / contender.median,
    }
    if contender.flops:
        row["TFLOP/s"] = contender.flops / contender.median / 1e12
    if contender.flops and contender.peak_rate:
        row["MFU_%"] = 100 * contender.flops / contender.median / contender.peak_rate
    if contender.bytes_moved:
        row["GB/s"] = contender.bytes_moved / contender.median / 1e9
    if (emulated := cluster.current()) and contender.uplink_bytes:
        row["uplink_MB"] = contender.uplink_bytes / 1e6
        row["over_limit"] = contender.median * emulated.bytes_per_second / contender.uplink_bytes
    return row | contender.stats


def _draw(rows: list[Result], title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    groups: dict[str, list[Result]] = {}
    for row in rows:
        groups.setdefault(f"{row.shape}: {row.phase}", []).append(row)
    heights = [len(group) + 2 for group in groups.values()]
    figure = Figure(figsize=(10, 0.8 + 0.3 * sum(heights)), layout="constrained")
    panels = figure.subplots(len(groups), squeeze=False, height_ratios=heights)[:, 0]
    for panel, (name, group) in zip(panels, groups.items(), strict=True):
        names, times = [row.contender for row in group], [row.figures["ms"] for row in group]
        bars = panel.barh(names, times, xerr=[row.figures["spread_ms"] / 2 for row in group])
        panel.bar_label(bars, [f"{row.figures['speedup']:.2f}×" for row in group], padding=4)
        panel.set_title(name, loc="left", fontsize=10)
        panel.invert_yaxis()
        panel.margins(x=0.1)
    panels[-1].set_xlabel("ms")
    figure.suptitle(title, fontsize=10)
    figure.savefig(path, dpi=120)
