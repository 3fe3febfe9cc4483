"""The merge unit's state machine, as a table that the emulation and the simulator both follow.

An entry tracks one line. The first load of a line fetches it from its home, and later loads are
answered from the entry. Reductions add into the entry, and the last one writes the sum home. With n
devices a line expects n-1 requests, and its entry is freed after them.

Data that returns, or a timeout that falls due, at or before a request's time is handled before the
request. A request that misses takes a free entry. Failing that it evicts the least recently
requested entry, unless that one is waiting for data: then the request bypasses the table.
"""

import enum
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from cais_jax.switch.counters import Counters


class Event(enum.IntEnum):
    LOAD = 0
    REDUCE = 1
    DATA = 2
    EVICT = 3
    TIMEOUT = 4


class State(enum.IntEnum):
    FREE = 0
    LOAD_WAIT = 1
    LOAD_READY = 2
    REDUCTION = 3
    BLOCKED = 4  # Never stored: what a request finds when it must bypass the table.


class Rule(NamedTuple):
    """What ``event`` does to an entry in ``state``.

    ``last`` says whether the entry has now had n-1 requests, from whichever devices; None matches
    either.
    """

    event: Event
    state: State
    last: bool | None
    becomes: State
    fetch: bool = False  # Ask the home device for the line.
    answer: bool = False  # Send the line to whoever has asked and not had it.
    write: bool = False  # Send the sum home.


_E, _S = Event, State
RULES = (
    Rule(_E.LOAD, _S.FREE, None, _S.LOAD_WAIT, fetch=True),
    Rule(_E.LOAD, _S.LOAD_WAIT, None, _S.LOAD_WAIT),
    Rule(_E.DATA, _S.LOAD_WAIT, False, _S.LOAD_READY, answer=True),
    Rule(_E.DATA, _S.LOAD_WAIT, True, _S.FREE, answer=True),
    Rule(_E.LOAD, _S.LOAD_READY, False, _S.LOAD_READY, answer=True),
    Rule(_E.LOAD, _S.LOAD_READY, True, _S.FREE, answer=True),
    Rule(_E.REDUCE, _S.FREE, False, _S.REDUCTION),
    Rule(_E.REDUCE, _S.FREE, True, _S.FREE, write=True),
    Rule(_E.REDUCE, _S.REDUCTION, False, _S.REDUCTION),
    Rule(_E.REDUCE, _S.REDUCTION, True, _S.FREE, write=True),
    Rule(_E.EVICT, _S.REDUCTION, None, _S.FREE, write=True),
    Rule(_E.EVICT, _S.LOAD_READY, None, _S.FREE),
    Rule(_E.LOAD, _S.BLOCKED, None, _S.FREE, fetch=True, answer=True),
    Rule(_E.REDUCE, _S.BLOCKED, None, _S.FREE, write=True),
    Rule(_E.TIMEOUT, _S.REDUCTION, None, _S.FREE, write=True),
    Rule(_E.TIMEOUT, _S.LOAD_READY, None, _S.FREE),
)


def rule_numbers() -> np.ndarray:
    """The index into `RULES` for each ``[event, state, last]``, or -1 where that can't happen."""
    numbers = np.full((len(Event), len(State), 2), -1, np.int32)
    for number, rule in enumerate(RULES):
        numbers[rule.event, rule.state, slice(2) if rule.last is None else int(rule.last)] = number
    return numbers


def switch_of(address: np.ndarray, switches: int) -> np.ndarray:
    """The switch that serves a line, whichever device asks.

    Each aligned run of ``switches`` lines covers every switch, starting from a multiplicative hash
    of the run's number, so that neither dense nor strided accesses favour one.
    """
    run, place = np.divmod(np.asarray(address, np.int64), switches)
    return (place + (run * 0x9E3779B1 % 2**32 * switches >> 32)) % switches


def tally(fired: Sequence[int], peak_entries: int, line_bytes: int) -> Counters:
    """The counters, given how often each of `RULES` fired."""

    def count(**wanted: Sequence[object]) -> int:
        return sum(
            int(times)
            for rule, times in zip(RULES, fired, strict=True)
            if all(getattr(rule, field) in values for field, values in wanted.items())
        )

    loads, reductions = count(event=[_E.LOAD]), count(event=[_E.REDUCE])
    reads, writes = count(fetch=[True]), count(write=[True])
    return Counters(
        requests=loads + reductions,
        loads=loads,
        reductions=reductions,
        merges=count(event=[_E.LOAD, _E.REDUCE], state=[_S.LOAD_WAIT, _S.LOAD_READY, _S.REDUCTION]),
        evictions=count(event=[_E.EVICT]),
        timeouts=count(event=[_E.TIMEOUT]),
        bypasses=count(state=[_S.BLOCKED]),
        home_reads=reads,
        home_writes=writes,
        peak_entries=int(peak_entries),
        peak_bytes=int(peak_entries) * line_bytes,
        bytes_to_switch=(reductions + reads) * line_bytes,
        bytes_from_switch=(loads + writes) * line_bytes,
    )
