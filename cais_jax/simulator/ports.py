"""A port of the CAIS switch: a merge unit, connected to the simulated links."""

from collections.abc import Callable

from cais_jax.simulator.engine import Link, ticks
from cais_jax.simulator.machine import Machine, Packet
from cais_jax.switch.counters import Counters
from cais_jax.switch.merge_unit import Firing, MergeUnit
from cais_jax.switch.rules import Event

LOAD, REDUCE = Event.LOAD, Event.REDUCE


class Port:
    """A home GPU's merge unit on one switch. Each of its entries holds one ``packet``.

    It calls ``summed(address, terms)`` when a sum of that many terms reaches the home, and
    ``loaded(gpu, address)`` when a load's data reaches a GPU.
    """

    def __init__(
        self,
        machine: Machine,
        home: int,
        switch: int,
        packet: Packet,
        entries: int,
        summed: Callable[[int, int], None],
        loaded: Callable[[int, int], None],
    ) -> None:
        self.clock, self.hop = machine.clock, machine.hop
        self.up: list[Link] = machine.up[switch]
        self.down: list[Link] = machine.down[switch]
        self.home, self.packet = home, packet
        self.summed, self.loaded = summed, loaded
        self.unit = MergeUnit(machine.gpus, entries, ticks(machine.config.switch.timeout))
        self.timer: int | None = None

    def request(self, event: Event, source: int, address: int) -> None:
        now = self.clock.now
        if self.timer is not None and self.timer <= now:
            self._act(self.unit.expire(now))
        self._act(self.unit.request(now, event, source, address))

    def counters(self, line_bytes: int) -> Counters:
        """The unit's counters, converted from packets to lines, in which the emulation counts."""
        lines = self.packet.lines
        return Counters(**{k: n * lines for k, n in vars(self.unit.counters(line_bytes)).items()})

    def _act(self, firings: list[Firing]) -> None:
        """Sends the packets that the fired rules ask for, and sets the next timeout."""
        packet = self.packet
        for rule, (address, _), sources in firings:
            if rule.write:
                arguments = (address, len(sources))
                self.down[self.home].send(REDUCE, packet.data, packet.tail, self.summed, arguments)
            elif rule.fetch:
                fetch = (address, sources if rule.answer else None)
                self.down[self.home].send(LOAD, packet.request, self.hop, self._read, fetch)
            elif rule.answer:
                self._answer(address, sources)
        if self.timer is None and self.unit.idle:
            self.timer = self.unit.next_timeout()
            self.clock.at(self.timer or 0, self._time_out)

    def _read(self, *fetch: object) -> None:
        # One tick early, to go ahead of any request that arrives at the same time as the data.
        self.up[self.home].send(LOAD, self.packet.data, self.packet.head - 1, self._nearly, fetch)

    def _nearly(self, *fetch: object) -> None:
        self.clock.first_at(self.clock.now + 1, self._returned, fetch)

    def _returned(self, address: int, bypassing: list[int] | None) -> None:
        if bypassing is None:
            self._act([self.unit.data(self.clock.now, address)])
        else:
            self._answer(address, bypassing)

    def _answer(self, address: int, sources: list[int]) -> None:
        packet = self.packet
        for gpu in sources:
            self.down[gpu].send(LOAD, packet.data, packet.tail, self.loaded, (gpu, address))

    def _time_out(self) -> None:
        self.timer = None
        self._act(self.unit.expire(self.clock.now))
