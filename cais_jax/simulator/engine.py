"""The event loop, links and SMs. Time is in ticks of one picosecond, so that ties are exact."""

import gc
import itertools
from collections import deque
from collections.abc import Callable
from heapq import heappop, heappush
from typing import NamedTuple

TICK = 1e-12

Action = Callable[..., None]
Arguments = tuple[object, ...]


def ticks(seconds: float) -> int:
    return round(seconds / TICK)


class Span(NamedTuple):
    """One bar of a recorded timeline, on the row ``lane`` of ``gpu``."""

    gpu: int
    lane: str
    name: str
    start: int
    duration: int


class Clock:
    """The event loop. It runs actions in order of time, and ties in the order of their adding."""

    def __init__(self) -> None:
        self.now = 0
        self._heap: list[tuple[int, int, Action, Arguments]] = []
        self._order = itertools.count(1)

    def at(self, time: int, action: Action, arguments: Arguments = ()) -> None:
        heappush(self._heap, (time, next(self._order), action, arguments))

    def first_at(self, time: int, action: Action, arguments: Arguments = ()) -> None:
        """Like `at`, but runs before the other actions of the same time."""
        heappush(self._heap, (time, -next(self._order), action, arguments))

    def run(self) -> None:
        heap, collecting = self._heap, gc.isenabled()
        # Events leave no cycles behind, and the search for some would take a quarter of the time.
        gc.disable()
        try:
            while heap:
                self.now, _, action, arguments = heappop(heap)
                action(*arguments)
        finally:
            if collecting:
                gc.enable()


class Link:
    """One direction between a GPU and a switch, first come first served."""

    def __init__(self, clock: Clock, record: bool) -> None:
        self.clock = clock
        self.free = 0
        self.busy = 0
        self.log: list[tuple[int, int]] | None = [] if record else None

    def send(
        self, channel: int, duration: int, lag: int, action: Action, arguments: Arguments
    ) -> None:
        """Holds the link for ``duration``, and runs ``action`` ``lag`` after the packet starts."""
        start = max(self.clock.now, self.free)
        self.free = start + duration
        self.busy += duration
        if self.log is not None:
            self.log.append((start, duration))
        self.clock.at(start + lag, action, arguments)


class VirtualChannelLink(Link):
    """A link with two virtual channels, served in turn.

    Hardware takes turns flit by flit, so here the next packet comes from the channel that has had
    less of the link since both began to wait. Turns by packet would starve the short requests.
    """

    def __init__(self, clock: Clock, record: bool) -> None:
        super().__init__(clock, record)
        self.queues: tuple[deque[tuple[int, int, int, Action, Arguments]], ...] = (deque(), deque())
        self.waiting = 0
        self.lead = 0  # Channel 0's time on the link less channel 1's.

    def send(
        self, channel: int, duration: int, lag: int, action: Action, arguments: Arguments
    ) -> None:
        if not self.waiting:
            if self.clock.now >= self.free:
                return Link.send(self, channel, duration, lag, action, arguments)
            self.clock.at(self.free, self._serve)
        self.waiting += 1
        self.queues[channel].append((channel, duration, lag, action, arguments))

    def _serve(self) -> None:
        first, second = self.queues
        if first and second:
            packet = (second if self.lead > 0 else first).popleft()
            self.lead += -packet[1] if packet[0] else packet[1]
        else:
            packet, self.lead = (first or second).popleft(), 0
        Link.send(self, *packet)
        self.waiting -= 1
        if self.waiting:
            self.clock.at(self.free, self._serve)


class SmPool:
    """A GPU's SMs. Each does one block's arithmetic at a time, lowest ``rank`` first."""

    def __init__(self, clock: Clock, gpu: int, count: int, spans: list[Span] | None) -> None:
        self.clock = clock
        self.gpu = gpu
        self.idle = list(reversed(range(count)))
        self.spans = spans
        self._queue: list[tuple[int, int, str, int, Action, Arguments]] = []
        self._order = itertools.count()

    def run(
        self, rank: int, name: str, duration: int, action: Action, arguments: Arguments
    ) -> None:
        if self.idle:
            self._start(self.idle.pop(), name, duration, action, arguments)
        else:
            heappush(self._queue, (rank, next(self._order), name, duration, action, arguments))

    def _start(
        self, sm: int, name: str, duration: int, action: Action, arguments: Arguments
    ) -> None:
        now = self.clock.now
        if self.spans is not None:
            self.spans.append(Span(self.gpu, f"SM {sm:02}", name, now, duration))
        self.clock.at(now + duration, self._finish, (sm, action, arguments))

    def _finish(self, sm: int, action: Action, arguments: Arguments) -> None:
        if self._queue:
            self._start(sm, *heappop(self._queue)[2:])
        else:
            self.idle.append(sm)
        action(*arguments)
