"""Decides when each request of the emulation reaches its port, by a model of thread-block timing.

This all runs in NumPy while JAX traces, so the order never depends on the arrays' values.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from cais_jax.switch import coordination, rules
from cais_jax.switch.coordination import HEADER_BYTES, HOP_SECONDS, LINK_RATE, SMS, Coordination
from cais_jax.switch.launches import Launch
from cais_jax.switch.operands import Operand
from cais_jax.switch.rules import Event
from cais_jax.switch.settings import Switch

NANOSECOND = 1e-9
# The kernel counts nanoseconds in an int32, which must also hold a timeout after the last request.
MAX_SECONDS = 2**29 * NANOSECOND
# Assumed: a block's set-up, which precedes its loads, and its arithmetic, which follows them.
WORK_BEFORE = {Event.LOAD: 0.5e-6, Event.REDUCE: 10e-6}
# To the switch and back, and for a load to its home and back as well.
ROUND_TRIP = {Event.LOAD: 4 * HOP_SECONDS, Event.REDUCE: 2 * HOP_SECONDS}

Region = tuple[int, int]  # An array's first address, and the one after its last.


class Requests(NamedTuple):
    """The requests to one home device, as parallel arrays in any order.

    Attributes:
        time: When it reaches the port, in whole nanoseconds.
        event: `Event.LOAD` or `Event.REDUCE`.
        source: The device that sent it.
        address: The line, numbered through all the remote arrays at this home.
        returns: When the line would be back from its home, if this request had to fetch it.
        term: For a reduction, the index of its data among the lines that its source sends here.
    """

    time: np.ndarray
    event: np.ndarray
    source: np.ndarray
    address: np.ndarray
    returns: np.ndarray
    term: np.ndarray


def queued(requests: Requests, switches: int) -> tuple[np.ndarray, np.ndarray]:
    """Sorts requests by switch and then by time. Returns them as rows, and each switch's end."""
    switch = rules.switch_of(requests.address, switches)
    rows = np.stack(requests, axis=1)[np.lexsort((requests.time, switch))]
    return rows.astype(np.int32), np.bincount(switch, minlength=switches).cumsum().astype(np.int32)


def regions(launches: Sequence[Launch], line_bytes: int) -> dict[Operand, Region]:
    """The range of line addresses of each remote array, which is the same at every home."""
    found, start = {}, 0
    for operand in (operand for launch in launches for operand in launch.remote):
        stop = start + math.prod(operand.block_counts) * operand.block_lines(line_bytes)
        found[operand], start = (start, stop), stop
    return found


def port_queues(switch: Switch, launches: Sequence[Launch]) -> tuple[np.ndarray, np.ndarray]:
    """The sorted requests of every home, as `queued` gives them, padded and stacked.

    The ``launches`` run at the same time and split the SMs evenly.
    """
    paired = len({operand.event for launch in launches for operand in launch.remote}) == 2
    sent: dict[Operand, np.ndarray] = {}
    for number, launch in enumerate(launches):
        sent |= _send_times(switch, launch, number, SMS // len(launches), paired)
    if (latest := max(times.max() for times in sent.values())) >= MAX_SECONDS:
        raise ValueError(
            f"this kernel would last {latest:.2f} s and the emulation's clock stops at "
            f"{MAX_SECONDS:.2f} s; lower the switch's skew or use smaller tensors"
        )
    places, queues = regions(launches, switch.line_bytes), []
    for home in range(launches[0].devices):
        columns = [_requests(switch, each, home, places[each][0], sent[each]) for each in sent]
        queues.append(queued(Requests(*np.concatenate(columns, axis=1)), switch.switches))
    longest = max(len(rows) for rows, _ in queues)
    padded = [np.pad(rows, ((0, longest - len(rows)), (0, 0))) for rows, _ in queues]
    return np.stack(padded), np.stack([ends for _, ends in queues])


def _line_seconds(switch: Switch) -> float:
    """The time between a device's requests: a line's time on the link.

    A load's request is shorter than that, but can't be issued faster than its answers come back.
    """
    return (switch.line_bytes + HEADER_BYTES) / LINK_RATE


def _requests(
    switch: Switch, operand: Operand, home: int, start: int, sent: np.ndarray
) -> np.ndarray:
    """The columns of `Requests`, for one operand's lines at one home."""
    source, step = np.nonzero(operand.crosses_switch & (operand.homes == home))
    lines = operand.lines(switch.line_bytes)[source, step]
    source, step = source.repeat(lines), step.repeat(lines)
    line = np.arange(len(step)) - (lines.cumsum() - lines).repeat(lines)
    seconds = sent[source, step] + line * _line_seconds(switch) + HOP_SECONDS
    time = np.rint(seconds / NANOSECOND).astype(np.int64)
    per_block = operand.block_lines(switch.line_bytes)
    return np.stack(
        Requests(
            time=time,
            event=np.full_like(time, operand.event),
            source=source,
            address=start + operand.block_numbers[source, step] * per_block + line,
            returns=time + round(2 * HOP_SECONDS / NANOSECOND),
            term=operand.slots[source, step] * per_block + line,
        )
    )


def throttle_gates(
    switch: Switch, launch: Launch, paired: bool, most: int = coordination.WINDOW
) -> dict[Operand, list[int | None]]:
    """For each remote operand and grid step, the earlier step that the throttle makes it wait for.

    ``paired`` says that loads and reductions share the tables, and ``most`` caps the window.
    """
    gates = {}
    for operand in launch.remote:
        rivals = [each for each in launch.remote if each.event == operand.event]
        size = sum(each.block_lines(switch.line_bytes) for each in rivals) * switch.line_bytes
        window = coordination.window(switch, size, operand.event == Event.LOAD, paired, most)
        homes = np.where(operand.grouped, operand.homes[0], -1).tolist()
        gates[operand] = Coordination.of(switch).gates(homes, launch.devices, window)
    return gates


def _send_times(
    switch: Switch, launch: Launch, number: int, sms: int, paired: bool
) -> dict[Operand, np.ndarray]:
    """``[device, step]``: when each thread block starts its requests for each remote operand.

    Blocks take the SMs in turn, and a device's link serves them in the order of their launch.
    """
    devices, grouped, remote = launch.devices, launch.grouped, launch.remote
    model = Coordination.of(switch, bool(grouped.any()))
    order = model.launch_order(devices, launch.steps, sms, number)
    jitter_factors = model.jitter_factors(devices, launch.steps, number)
    gates = throttle_gates(switch, launch, paired)
    bursts = {each: each.lines(switch.line_bytes) * _line_seconds(switch) for each in remote}
    sent = {each: np.zeros((devices, launch.steps)) for each in remote}
    sm_free = np.tile(model.start_delays(devices), (sms, 1))
    link_free = {event: np.zeros(devices) for event in WORK_BEFORE}

    def synced(times: np.ndarray, on: bool) -> np.ndarray:
        return np.full(devices, coordination.release(times.max(), HOP_SECONDS)) if on else times

    # Wherever there are groups, every device launches in the grid's order: the turn is the step.
    for turn in range(launch.steps):
        block = np.arange(devices), order[:, turn]
        now = synced(sm_free[turn % sms], model.launch_sync and grouped[turn])
        for event, work in WORK_BEFORE.items():
            now = now + work * jitter_factors[block]
            for each in (each for each in remote if each.event == event):
                now = synced(now, model.access_sync and each.grouped[turn])
                now = now + coordination.ISSUE_SECONDS * jitter_factors[block]
                now = np.maximum(now, link_free[event])
                if (gate := gates[each][turn]) is not None:
                    left = (sent[each][:, gate] + bursts[each][:, gate]).max() + ROUND_TRIP[event]
                    now = np.maximum(now, left)
                sent[each][block] = now
                now = now + bursts[each][block]
                link_free[event] = np.where(each.crosses_switch[block], now, link_free[event])
        sm_free[turn % sms] = now
    return sent
