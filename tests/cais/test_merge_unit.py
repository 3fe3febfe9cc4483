"""Hand-worked request sequences pin the event table, in the Pallas kernel and in plain Python."""

import dataclasses
import functools

import jax
import numpy as np
import pytest
from cais.helpers import replay
from hypothesis import given
from hypothesis import settings as hypothesis_settings
from hypothesis import strategies as st

from cais_jax import Counters
from cais_jax.switch import arrivals, merge_kernel, merge_unit, rules
from cais_jax.switch.rules import Event

LD, RED = Event.LOAD, Event.REDUCE
DEVICES, LINES, WIDTH, LATENCY = 4, 12, 4, 10
# Device 0 is the home. Every term is a distinct power of two times its line's number.
TERMS = np.einsum("s,l,w->slw", 2.0 ** np.arange(DEVICES), np.arange(1, LINES + 1), np.ones(WIDTH))
MEMORY = np.arange(1.0, LINES * WIDTH + 1).reshape(LINES, WIDTH)


@functools.cache
def kernel(entries):
    """One compilation for each size: the queue is padded, and the timeout is always 100."""
    return jax.jit(merge_kernel.MergeKernel(DEVICES, entries, timeout=100))


def serve(queue, ends, entries):
    """The counters, once both units agree on them and the kernel has moved the right data."""
    padded = np.zeros((2 * LINES * DEVICES, 6), np.int32)
    padded[: len(queue)] = queue
    whole, ends_of_two = (0, LINES), np.pad(ends, (0, 2 - len(ends)), "edge")
    served = kernel(entries)(padded, ends_of_two, {whole: TERMS}, {whole: MEMORY})
    sums, answers = np.zeros((LINES, WIDTH)), np.zeros((LINES, DEVICES, WIDTH))
    for _, event, source, line, _, _ in queue:
        if event == RED:
            sums[line] += TERMS[source, line]
        else:
            answers[line, source] = MEMORY[line]
    np.testing.assert_array_equal(served.sums[whole], sums)
    np.testing.assert_array_equal(served.answers[whole], answers)
    counters = Counters()
    for rows in np.split(queue, ends[:-1]):
        unit = merge_unit.MergeUnit(DEVICES, entries, timeout=100)
        replay(unit, rows.tolist())
        counters += unit.counters(16)
    assert rules.tally(served.fired, served.peak, 16) == counters
    return counters


def serve_by_hand(requests, entries, switches=1):
    time, event, source, line = np.array(requests).T
    requests = arrivals.Requests(time, event, source, line, time + LATENCY, line)
    return serve(*arrivals.queued(requests, switches), entries)


# Name: entries, requests as (time, event, source, line), and the counters that aren't zero.
CASES = {
    "a load misses, fetches, and its entry times out": (
        1,
        [(0, LD, 1, 5)],
        {"home_reads": 1, "timeouts": 1},
    ),
    "loads wait together, and the returning data answers them and frees the entry": (
        1,
        [(0, LD, 1, 5), (1, LD, 2, 5), (9, LD, 3, 5), (10, RED, 1, 0)],
        {"merges": 2, "home_reads": 1, "home_writes": 1, "timeouts": 1},
    ),
    "Load-Ready answers latecomers, and is freed by the last": (
        1,
        [(0, LD, 1, 5), (20, LD, 2, 5), (30, LD, 3, 5)],
        {"merges": 2, "home_reads": 1},
    ),
    "a device that asks twice counts twice, and is answered": (
        1,
        [(0, LD, 1, 5), (1, LD, 1, 5), (2, LD, 2, 5), (3, LD, 3, 5)],
        {"merges": 3, "home_reads": 1},
    ),
    "a complete sum goes home once": (
        1,
        [(0, RED, 3, 5), (1, RED, 1, 5), (2, RED, 2, 5)],
        {"merges": 2, "home_writes": 1},
    ),
    "a load and a reduction of one address are separate entries": (
        2,
        [(0, RED, 1, 5), (1, LD, 1, 5)],
        {"home_reads": 1, "home_writes": 1, "timeouts": 2, "peak_entries": 2},
    ),
    "an evicted reduction sends its partial sum home": (
        1,
        [(0, RED, 1, 5), (1, RED, 2, 5), (2, RED, 1, 6), (3, RED, 3, 5)],
        {"merges": 1, "evictions": 2, "timeouts": 1, "home_writes": 3},
    ),
    "the victim is the least recently used, not the oldest": (
        2,
        [(0, RED, 1, 5), (1, RED, 1, 6), (2, RED, 2, 5), (3, RED, 1, 7), (4, RED, 3, 5)],
        {"merges": 2, "evictions": 1, "timeouts": 1, "home_writes": 3, "peak_entries": 2},
    ),
    "an evicted Load-Ready is dropped, and fetched again": (
        1,
        [(0, LD, 1, 5), (10, LD, 1, 6), (20, LD, 2, 5)],
        {"evictions": 2, "timeouts": 1, "home_reads": 3},
    ),
    "Load-Wait is kept, and loads and reductions bypass it": (
        1,
        [(0, LD, 1, 5), (1, LD, 1, 6), (2, RED, 1, 7), (3, LD, 2, 5), (4, LD, 3, 5)],
        {"merges": 2, "bypasses": 2, "home_reads": 2, "home_writes": 1},
    ),
    "each request restarts the idle timer": (
        1,
        [(0, RED, 1, 5), (99, RED, 2, 5), (198, RED, 3, 5)],
        {"merges": 2, "home_writes": 1},
    ),
    "an idle reduction times out and goes home": (
        1,
        [(0, RED, 1, 5), (100, RED, 2, 5), (101, RED, 3, 5)],
        {"merges": 1, "timeouts": 2, "home_writes": 2},
    ),
    "Load-Ready idles from the data's return": (
        1,
        [(0, LD, 1, 5), (109, LD, 2, 5), (209, LD, 3, 5)],
        {"merges": 1, "timeouts": 2, "home_reads": 2},
    ),
}


@pytest.mark.parametrize(("entries", "requests", "expected"), CASES.values(), ids=CASES)
def test_event_table(entries, requests, expected):
    loads = sum(event == LD for _, event, _, _ in requests)
    expected = Counters(
        requests=len(requests),
        loads=loads,
        reductions=len(requests) - loads,
        **{"peak_entries": 1, **expected},
    )
    assert serve_by_hand(requests, entries) == dataclasses.replace(
        expected,
        peak_bytes=16 * expected.peak_entries,
        bytes_to_switch=16 * (expected.reductions + expected.home_reads),
        bytes_from_switch=16 * (expected.loads + expected.home_writes),
    )


def test_each_switch_has_its_own_table():
    requests = [(2 * source + line, RED, source, line) for source in (1, 2, 3) for line in (0, 1)]
    assert serve_by_hand(requests, entries=1, switches=1).merges == 0
    assert serve_by_hand(requests, entries=1, switches=2).merges == 4


@pytest.mark.parametrize("stride", [1, 4, 64])
def test_the_hash_spreads_strided_addresses(stride):
    shares = np.bincount(rules.switch_of(np.arange(4000) * stride, 4)) / 4000
    np.testing.assert_allclose(shares, [0.25] * 4, atol=0.02)


@hypothesis_settings(max_examples=150, deadline=None, derandomize=True)
@given(
    entries=st.sampled_from([1, 2, 5, 24]),
    seed=st.integers(0, 2**32),
    spread=st.integers(1, 1000),
    switches=st.integers(1, 2),
)
def test_any_order_of_arrival_moves_the_right_data(entries, seed, spread, switches):
    random = np.random.default_rng(seed)
    event, source, line = np.indices((2, DEVICES - 1, LINES)).reshape(3, -1)
    time, latency = random.integers(0, spread, (2, len(line)))
    requests = arrivals.Requests(time, event, source + 1, line, time + 1 + latency // 4, line)
    counters = serve(*arrivals.queued(requests, switches), entries)
    assert counters.peak_entries <= entries
    assert counters.requests == counters.merges + counters.home_reads + counters.home_writes
