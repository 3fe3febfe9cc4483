"""The GPUs' side of CAIS: thread blocks sync as a group, wait for the throttle, and send requests.

An *access* is one thread block's load or reduction of one block of an array.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np

from cais_jax.simulator.engine import TICK
from cais_jax.simulator.machine import Machine
from cais_jax.simulator.ports import Port
from cais_jax.switch import coordination
from cais_jax.switch.counters import Counters
from cais_jax.switch.rules import Event

# Called with a GPU, and the number of a thread block or of an access.
Callback = Callable[[int, int], None]


def sync(machine: Machine, on: bool, then: Callback) -> Callback:
    """A barrier across the GPUs: a callback that calls ``then`` once all have reached one number.

    If not ``on``, it is ``then`` itself.
    """
    if not on:
        return then
    arrived: dict[int, int] = defaultdict(int)

    def release(number: int) -> None:
        for gpu in range(machine.gpus):
            then(gpu, number)

    def arrive(gpu: int, number: int) -> None:
        arrived[number] += 1
        if arrived[number] == machine.gpus:
            time = coordination.release(machine.clock.now, machine.hop)
            machine.clock.at(int(time), release, (number,))

    return arrive


class Fabric:
    """All the ports, and which one serves each address. An address is a packet's number.

    It calls ``summed(address, terms)`` when a sum of that many terms reaches its home.
    """

    def __init__(self, machine: Machine, summed: Callable[[int, int], None]) -> None:
        self.machine = machine
        config, lines = machine.config, machine.packets[0].lines
        entries = config.switch.entries
        if entries < lines:
            # The table is smaller than a packet. Each packet is split into the lines that fit,
            # which take the table's one entry, and the rest, which bypass it.
            machine.packets = [machine.packet(entries), machine.packet(lines - entries)]
            lanes = [(0, machine.packets[0], 1), (0, machine.packets[1], 0)]
            routes = [0, 1] * config.pieces
        else:
            packet, room = machine.packets[0], entries // lines
            lanes = [(switch, packet, room) for switch in range(machine.switches)]
            routes = machine.routes()
        ports = [
            [Port(machine, home, *lane, summed, self._loaded) for lane in lanes]
            for home in range(machine.gpus)
        ]
        self.per_piece = len(machine.packets)
        homes = (np.arange(len(routes)) // self.per_piece % machine.gpus).tolist()
        self.port_of = [ports[home][lane] for home, lane in zip(homes, routes, strict=True)]
        self.ports = [port for row in ports for port in row]
        # For each GPU: when it may next ask for a line, and who waits for each address.
        self.paced = [0] * machine.gpus
        self.waiting: list[dict[int, list[tuple[LoadStream, int]]]] = [{} for _ in self.paced]

    def addresses(self, piece: int) -> range:
        return range(piece * self.per_piece, (piece + 1) * self.per_piece)

    def counters(self) -> Counters:
        switch = self.machine.config.switch
        counted = [port.counters(switch.line_bytes) for port in self.ports]
        return sum(counted * (switch.switches // self.machine.switches), Counters())

    def _loaded(self, gpu: int, address: int) -> None:
        queue = self.waiting[gpu][address]
        loads, access = queue.pop(0)
        if not queue:
            del self.waiting[gpu][address]
        loads.receive(gpu, access)


class Stream:
    """A kernel's accesses to one array, on every GPU.

    Args:
        addresses: ``[gpu][access]``: the packets of each access, which all have one home.
        gates: For each access, the earlier one that the throttle makes it wait for, or None.
        done: Called when a GPU has a load's data, or when the switch has a reduction's term.
    """

    event: Event

    def __init__(
        self,
        fabric: Fabric,
        addresses: Sequence[Sequence[range]],
        gates: Sequence[int | None],
        done: Callback,
    ) -> None:
        self.fabric, self.machine, self.clock = fabric, fabric.machine, fabric.machine.clock
        self.addresses, self.gates, self.done = addresses, gates, done
        self.held: list[list[tuple[int, int]] | None] = [[] for _ in gates]
        self.missing = [[len(each) for each in row] for row in addresses]
        # These counts mean something only for an access that is a group.
        self.unseen = [(self.machine.gpus - 1) * packets for packets in self.missing[0]]
        self.unanswered = list(self.unseen)
        self.first_seen: dict[int, int] = {}
        self.gaps = 0

    def start(self, gpu: int, access: int) -> None:
        if self.fabric.port_of[self.addresses[gpu][access][0]].home == gpu:
            return self.done(gpu, access)
        gate = self.gates[access]
        held = None if gate is None else self.held[gate]
        if held is None:
            self.send(gpu, access)
        else:
            held.append((gpu, access))

    def open(self, gate: int) -> None:
        """Sends the accesses that waited for the group ``gate``, which has now left the table."""
        held, self.held[gate] = self.held[gate], None
        for gpu, access in held or ():
            self.send(gpu, access)

    def at_switch(self, gpu: int, access: int, address: int) -> None:
        now = self.clock.now
        self.fabric.port_of[address].request(self.event, gpu, address)
        if address == self.addresses[gpu][access][-1]:
            self.first_seen.setdefault(access, now)
        self.unseen[access] -= 1
        if not self.unseen[access]:
            self.gaps += now - self.first_seen.get(access, now)
            if self.event == Event.REDUCE:
                self.clock.at(now + self.machine.hop, self.open, (access,))

    def mean_gap(self) -> float:
        """Seconds from the first request for a group's last packet to the group's last request."""
        return self.gaps * TICK / len(self.gates)

    def send(self, gpu: int, access: int) -> None:
        raise NotImplementedError


class ReductionStream(Stream):
    """``red.cais``: pushes a term, and waits for no answer."""

    event = Event.REDUCE

    def send(self, gpu: int, access: int) -> None:
        for address in self.addresses[gpu][access]:
            port = self.fabric.port_of[address]
            packet, arguments = port.packet, (gpu, access, address)
            port.up[gpu].send(self.event, packet.data, packet.head, self._sent, arguments)

    def _sent(self, gpu: int, access: int, address: int) -> None:
        self.at_switch(gpu, access, address)
        self.missing[gpu][access] -= 1
        if not self.missing[gpu][access]:
            self.done(gpu, access)


class LoadStream(Stream):
    """``ld.cais``: pulls lines, no faster than their answers can return."""

    event = Event.LOAD

    def send(self, gpu: int, access: int) -> None:
        now, fabric = self.clock.now, self.fabric
        for address in self.addresses[gpu][access]:
            time = max(now, fabric.paced[gpu])
            fabric.paced[gpu] = time + fabric.port_of[address].packet.data // self.machine.switches
            if time == now:
                self._request(gpu, access, address)
            else:
                self.clock.at(time, self._request, (gpu, access, address))

    def _request(self, gpu: int, access: int, address: int) -> None:
        self.fabric.waiting[gpu].setdefault(address, []).append((self, access))
        port, arguments = self.fabric.port_of[address], (gpu, access, address)
        port.up[gpu].send(self.event, port.packet.request, port.hop, self.at_switch, arguments)

    def receive(self, gpu: int, access: int) -> None:
        self.missing[gpu][access] -= 1
        if not self.missing[gpu][access]:
            self.done(gpu, access)
        self.unanswered[access] -= 1
        if not self.unanswered[access]:
            self.open(access)
