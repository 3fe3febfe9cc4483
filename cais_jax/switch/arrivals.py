"""The order in which requests reach each port in the emulation, from a model of block timing."""

import functools
from typing import NamedTuple

import numpy as np

from cais_jax.switch import coordination, rules
from cais_jax.switch.coordination import BLOCK_BYTES, HEADER_BYTES, HOP_SECONDS, LINK_RATE, SMS
from cais_jax.switch.rules import Event
from cais_jax.switch.settings import Switch

NANOSECOND = 1e-9
# The kernel counts nanoseconds in an int32, which must also hold a timeout after the last request.
MAX_SECONDS = 2**29 * NANOSECOND
# Assumed: a block's GEMM, which follows its loads or precedes its reductions, and its set-up.
BLOCK_SECONDS = 10e-6
SETUP_SECONDS = 0.5e-6


class Requests(NamedTuple):
    """Requests to one home device, in any order. Times are whole nanoseconds.

    ``returns`` is when the line would be back from its home if this request had to fetch it.
    """

    time: np.ndarray
    event: np.ndarray
    source: np.ndarray
    address: np.ndarray
    returns: np.ndarray


def queued(requests: Requests, switches: int) -> tuple[np.ndarray, np.ndarray]:
    """The requests as rows, by switch and then by time, and where each switch's rows end."""
    switch = rules.switch_of(requests.address, switches)
    rows = np.stack(requests, axis=1)[np.lexsort((requests.time, switch))]
    return rows.astype(np.int32), np.bincount(switch, minlength=switches).cumsum().astype(np.int32)


@functools.lru_cache(maxsize=8)
def port_queues(
    switch: Switch, devices: int, reduced_lines: int, loaded_lines: int
) -> tuple[np.ndarray, np.ndarray]:
    """`queued` for every home, when all the others reduce into and load that many of its lines."""
    kernels = [(Event.REDUCE, reduced_lines), (Event.LOAD, loaded_lines)]
    kernels = [(event, lines) for event, lines in kernels if lines]
    paired = len(kernels) == 2
    times = {event: _line_times(switch, devices, event, n, paired) for event, n in kernels}
    latest = max(t.max() for t in times.values())
    if latest >= MAX_SECONDS:
        raise ValueError(
            f"this transfer would last {latest:.2f} s and the emulation's clock stops at "
            f"{MAX_SECONDS:.2f} s; lower the switch's skew or use smaller tensors"
        )
    queues = [queued(_requests_to(home, times), switch.switches) for home in range(devices)]
    return np.stack([rows for rows, _ in queues]), np.stack([ends for _, ends in queues])


def _requests_to(home: int, times: dict[Event, np.ndarray]) -> Requests:
    columns = []
    for event, seconds in times.items():
        source, address = np.indices(seconds[:, home].shape)
        time = np.rint(seconds[:, home] / NANOSECOND).astype(np.int64)
        returns = time + round(2 * HOP_SECONDS / NANOSECOND)
        fields = np.stack([time, np.full_like(time, event), source, address, returns])
        columns.append(fields[:, source != home])
    return Requests(*np.concatenate(columns, axis=1))


def _line_times(switch: Switch, devices: int, event: Event, lines: int, paired: bool) -> np.ndarray:
    """``[source, home, line]``: the second at which each request reaches the switch."""
    per_block = min(lines, max(1, BLOCK_BYTES // switch.line_bytes))
    blocks = -(-lines // per_block) * devices
    # A load's request is short, but can't be issued faster than its answers come back.
    gap = (switch.line_bytes + HEADER_BYTES) / LINK_RATE
    sms = SMS // 2 if paired else SMS
    window = coordination.window(switch, per_block * switch.line_bytes, event, paired)
    sent = _send_times(switch, devices, event, blocks, sms, window, per_block * gap)
    by_home = sent.reshape(devices, -1, devices).transpose(0, 2, 1)
    block, place = np.divmod(np.arange(lines), per_block)
    return by_home[:, :, block] + place * gap + HOP_SECONDS


def _send_times(
    switch: Switch, devices: int, event: Event, blocks: int, sms: int, window: int, burst: float
) -> np.ndarray:
    """``[device, block]``: when each block starts its ``burst`` seconds of requests.

    Blocks take the SMs in turn, and a device's link serves them in the order of their launch.
    """
    model = coordination.Coordination.of(switch)
    order = model.launch_order(devices, blocks, sms, event)
    stretches = model.stretches(devices, blocks, event)
    before, after = (
        (BLOCK_SECONDS, 0.0) if event == Event.REDUCE else (SETUP_SECONDS, BLOCK_SECONDS)
    )
    # To the switch and back, and for a load to its home and back as well.
    round_trip = (2 if event == Event.REDUCE else 4) * HOP_SECONDS
    everyone = np.arange(devices)
    sm_free = np.tile(model.start_delays(devices), (sms, 1))
    link_free = np.zeros(devices)
    sent = np.zeros((devices, blocks))

    def synced(times: np.ndarray, on: bool) -> np.ndarray:
        return np.full(devices, coordination.release(times.max(), HOP_SECONDS)) if on else times

    for turn in range(blocks):
        block = order[:, turn]
        stretch = stretches[everyone, block]
        launch = synced(sm_free[turn % sms], model.launch_sync)
        ready = synced(launch + before * stretch, model.access_sync)
        start = np.maximum(ready + coordination.ISSUE_SECONDS * stretch, link_free)
        if (gate := model.gate(turn, devices, window)) is not None:
            start = np.maximum(start, sent[:, gate].max() + burst + round_trip)
        sent[everyone, block] = start
        link_free = np.where(block % devices == everyone, link_free, start + burst)
        sm_free[turn % sms] = start + burst + after * stretch
    return sent
