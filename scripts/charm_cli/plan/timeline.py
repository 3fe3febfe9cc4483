"""Modelled timelines, as a picture and as a trace."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from charm_jax import Estimate
from charm_jax._base import perfetto

LANES = ("compute", "links inside", "links between")
COLOURS = {
    "forward": "#2a6fb0",
    "backward": "#7fb2dd",
    "idle": "#d9d9d9",
    "links inside": "#3a9a6b",
    "links between": "#d9622b",
}


class Bar(NamedTuple):
    lane: str
    kind: str
    name: str
    start: float
    seconds: float


def bars(found: Estimate) -> Iterator[Bar]:
    for which, origin in (("forward", 0.0), ("backward", found.forward_seconds)):
        for index, step in enumerate(getattr(found, which).steps):
            name, start, end = f"{which} step {index}", origin + step.start, origin + step.end
            idle = step.end - step.start - step.tiles - step.copies
            candidates = (
                Bar("compute", which, name, start, step.tiles),
                Bar("compute", "idle", "idle", start + step.tiles, idle),
                Bar("compute", which, f"{name} copies", end - step.copies, step.copies),
                Bar("links inside", "links inside", name, start, step.inside),
                Bar("links between", "links between", name, start, step.between),
            )
            yield from (bar for bar in candidates if bar.seconds > 1e-12)


def draw(ranked: Mapping[str, Estimate], title: str, path: Path) -> None:
    from matplotlib.figure import Figure
    from matplotlib.patches import Patch

    figure = Figure(figsize=(10, 1.2 + 1.2 * len(ranked)), layout="constrained")
    panels = figure.subplots(len(ranked), sharex=True, squeeze=False)[:, 0]
    for panel, (name, found) in zip(panels, ranked.items(), strict=True):
        drawn = list(bars(found))
        for row, lane in enumerate(LANES):
            here = [bar for bar in drawn if bar.lane == lane]
            panel.broken_barh(
                [(1e3 * bar.start, 1e3 * bar.seconds) for bar in here],
                (row - 0.4, 0.8),
                facecolors=[COLOURS[bar.kind] for bar in here],
                linewidth=0,
            )
        panel.set_yticks(range(len(LANES)), LANES)
        panel.set_ylim(len(LANES) - 0.5, -0.5)
        panel.set_title(f"{name}: {1e3 * found.seconds:.3g} ms", loc="left", fontsize=11)
        panel.spines[["top", "right"]].set_visible(False)
    panels[-1].set(xlabel="ms", xlim=(0, None))
    figure.suptitle(title)
    legend = [Patch(color=colour, label=kind) for kind, colour in COLOURS.items()]
    figure.legend(handles=legend, loc="outside lower center", ncols=len(legend), frameon=False)
    figure.savefig(path, dpi=120)


def write_trace(ranked: Mapping[str, Estimate], path: Path) -> None:
    """Writes a Perfetto trace in which each schedule is a process."""
    slices = (
        perfetto.Slice(process, bar.lane, bar.name, bar.start, bar.seconds, bar.kind)
        for process, found in enumerate(ranked.values())
        for bar in bars(found)
    )
    perfetto.write(path, list(ranked), slices)
