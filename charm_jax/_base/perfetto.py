"""Writes timelines in the Trace Event format, which Perfetto and chrome://tracing open."""

import json
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple


class Slice(NamedTuple):
    """Work on one lane of a process. Times are in seconds."""

    process: int
    lane: str
    name: str
    start: float
    seconds: float
    category: str = ""


class Reading(NamedTuple):
    """A process's named counters at one time."""

    process: int
    name: str
    time: float
    values: Mapping[str, float]


def write(
    path: str | os.PathLike[str],
    processes: Sequence[str],
    slices: Iterable[Slice],
    readings: Iterable[Reading] = (),
    *,
    ticks_a_second: float = 1e9,
    **notes: float,
) -> None:
    """Writes a trace file. A slice's or a reading's ``process`` is an index into ``processes``,
    their names. ``notes`` become keys of the file beside its events."""
    events: list[dict[str, object]] = [
        {"ph": "M", "name": "process_name", "pid": pid, "args": {"name": name}}
        for pid, name in enumerate(processes, 1)  # Perfetto takes 0 for the idle process.
    ]
    threads: dict[tuple[int, str], int] = {}
    for process, lane, name, start, seconds, category in slices:
        is_new = (process, lane) not in threads
        tid = threads.setdefault((process, lane), len(processes) + len(threads) + 1)
        place = {"pid": process + 1, "tid": tid}
        if is_new:
            events.append({"ph": "M", "name": "thread_name", **place, "args": {"name": lane}})
        # Both ends fall on whole ticks, so that rounding can't make neighbours overlap.
        begin, end = (round(ticks_a_second * time) for time in (start, start + seconds))
        times = {"ts": 1e6 * begin / ticks_a_second, "dur": 1e6 * (end - begin) / ticks_a_second}
        events.append({"ph": "X", "name": name, "cat": category, **place, **times})
    for process, name, time, values in readings:
        when = {"pid": process + 1, "ts": 1e6 * time}
        events.append({"ph": "C", "name": name, **when, "args": dict(values)})
    Path(path).write_text(json.dumps({"traceEvents": events, "displayTimeUnit": "ms", **notes}))
