"""One port's merge unit in plain Python, without the data: what the simulator runs."""

import dataclasses
from collections import OrderedDict

from cais_jax.switch import rules
from cais_jax.switch.counters import Counters
from cais_jax.switch.rules import RULES, Event, Rule, State

_NUMBERS = rules.rule_numbers().tolist()

Key = tuple[int, int]  # The address, and Event.LOAD or Event.REDUCE.


@dataclasses.dataclass(slots=True)
class TableEntry:
    """One line's entry in the table.

    Attributes:
        sources: The devices that wait for the line, or whose terms are in the sum.
        count: The requests that it has had.
        touched: The time of its last event, from which its timeout runs.
    """

    key: Key
    state: State
    sources: list[int]
    count: int = 0
    touched: int = 0


# What the port must now do: the rule, the entry's key and the sources that it concerns.
Firing = tuple[Rule, Key, list[int]]


class MergeUnit:
    """A table that follows `rules.RULES`. Each method returns the rules that fired.

    It has no clock: the caller passes the time, and calls `expire` before each `request`.
    """

    def __init__(self, devices: int, entries: int, timeout: int) -> None:
        self.remote = devices - 1
        self.entries = entries
        self.timeout = timeout
        self.table: OrderedDict[Key, TableEntry] = OrderedDict()  # Least recently requested first.
        self.idle: OrderedDict[Key, TableEntry] = OrderedDict()  # Next to time out first.
        self.fired = [0] * len(RULES)
        self.peak = 0

    def request(self, time: int, event: Event, source: int, address: int) -> list[Firing]:
        key, firings = (address, event), []
        entry = self.table.get(key)
        if entry is not None:
            self.table.move_to_end(key)
        else:
            entry = TableEntry(key, State.FREE, [])
            if len(self.table) == self.entries:
                victim = next(iter(self.table.values()), None)
                if victim is None or victim.state == State.LOAD_WAIT:
                    entry.state = State.BLOCKED
                else:
                    firings.append(self._fire(time, Event.EVICT, victim))
        entry.count += 1
        entry.sources.append(source)
        firings.append(self._fire(time, event, entry))
        return firings

    def data(self, time: int, address: int) -> Firing:
        return self._fire(time, Event.DATA, self.table[address, Event.LOAD])

    def next_timeout(self) -> int | None:
        return next(iter(self.idle.values())).touched + self.timeout if self.idle else None

    def expire(self, time: float) -> list[Firing]:
        firings = []
        while (due := self.next_timeout()) is not None and due <= time:
            firings.append(self._fire(due, Event.TIMEOUT, next(iter(self.idle.values()))))
        return firings

    def counters(self, line_bytes: int) -> Counters:
        return rules.tally(self.fired, self.peak, line_bytes)

    def _fire(self, time: int, event: Event, entry: TableEntry) -> Firing:
        number = _NUMBERS[event][entry.state][entry.count >= self.remote]
        self.fired[number] += 1
        rule, key, sources = RULES[number], entry.key, entry.sources
        entry.state, entry.touched = rule.becomes, time
        if rule.answer:
            entry.sources = []
        self.idle.pop(key, None)
        if rule.becomes == State.FREE:
            self.table.pop(key, None)
        else:
            self.table[key] = entry
            self.peak = max(self.peak, len(self.table))
            if rule.becomes != State.LOAD_WAIT:
                self.idle[key] = entry
        return rule, key, sources
