"""What a simulation gives: totals, and when recorded, a timeline."""

import dataclasses
import os
from collections.abc import Iterator

import numpy as np

from cais_jax.simulator.engine import TICK
from cais_jax.simulator.machine import RunResult
from cais_jax.switch.counters import Counters
from charm_jax._base import perfetto


@dataclasses.dataclass(frozen=True)
class Simulation:
    """Modelled, never measured. Times and bytes cover all of the workload's layers.

    Attributes:
        seconds: From the first GPU's start to the last one's end.
        compute_seconds: The time if every SM were always busy: a lower bound.
        link_seconds: The busy time of a GPU's busier direction: another lower bound.
        link_utilisation: The share of the sub-layers' time in which a link carries bytes that the
            system needs, averaged over both directions.
        link_occupancy: The same with the repeats that missed merges cause.
        bytes_to_switch, bytes_from_switch: Over all GPUs, headers included.
        counters: The merge units' counters, or None in a system without them.
        request_gap: The mean seconds between the first and last request for a line, or None.
        parts: The seconds of each sub-layer, and of each kernel that communicates nothing.
        sampled: The share of the tokens that was simulated; below 1, the rest is extrapolated.
    """

    seconds: float
    compute_seconds: float
    link_seconds: float
    link_utilisation: float
    link_occupancy: float
    bytes_to_switch: int
    bytes_from_switch: int
    counters: Counters | None
    request_gap: float | None
    parts: dict[str, float]
    sampled: float
    _timeline: list[tuple[str, RunResult]] | None = dataclasses.field(repr=False, compare=False)

    def link_trace(self, bins: int = 100) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The links' occupancy over time: the edges of ``bins`` bins in seconds, and the busy share
        of each bin towards the switch and away from it."""
        timeline = list(self._placed())
        edges = np.linspace(0, sum(outcome.seconds for _, _, outcome in timeline), bins + 1)
        busy = np.zeros((2, bins + 1))
        for start, _, outcome in timeline:
            for side, transfers in enumerate(outcome.transfers):
                begin, duration = np.array(transfers, float).reshape(-1, 2).T * TICK
                so_far = _ramps(edges - start, begin) - _ramps(edges - start, begin + duration)
                busy[side] += so_far / outcome.links
        up, down = (np.diff(busy) / np.diff(edges)).clip(0, 1)
        return edges, up, down

    def write_trace(self, path: str | os.PathLike[str]) -> None:
        """Writes one layer for Perfetto: every GPU's kernels, GPU 0's SMs, and the links."""
        slices = list(self._slices())
        gpus = [f"GPU {gpu}" for gpu in range(max(each.process for each in slices))]
        edges, up, down = self.link_trace(500)
        readings = (
            perfetto.Reading(0, "links", time, {"to switch": towards, "from switch": away})
            for time, towards, away in zip(edges[:-1], up, down, strict=True)
        )
        perfetto.write(
            path, ["layer", *gpus], slices, readings, ticks_a_second=1 / TICK, sampled=self.sampled
        )

    def _placed(self) -> Iterator[tuple[float, str, RunResult]]:
        if self._timeline is None:
            raise ValueError("this simulation kept no timeline; run it with record=True")
        start = 0.0
        for name, outcome in self._timeline:
            yield start, name, outcome
            start += outcome.seconds

    def _slices(self) -> Iterator[perfetto.Slice]:
        """Process 0 is the layer, and the GPUs follow it."""
        for start, name, outcome in self._placed():
            yield perfetto.Slice(0, "parts", name, start, outcome.seconds)
            for s in outcome.spans:
                begin, seconds = start + s.start * TICK, s.duration * TICK
                yield perfetto.Slice(s.gpu + 1, s.lane, s.name, begin, seconds)


def summarise(
    parts: dict[str, RunResult],
    total_rate: float,
    sampled: float,
    timeline: list[tuple[str, RunResult]] | None,
) -> Simulation:
    outcomes = parts.values()
    sublayers = [o for o in outcomes if o.up or o.down] or outcomes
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


def _ramps(times: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """For each of ``times``, the sum over ``starts`` of the time that has passed since."""
    starts = np.sort(starts)
    passed = np.searchsorted(starts, times)
    return passed * times - np.concatenate([[0], starts.cumsum()])[passed]
