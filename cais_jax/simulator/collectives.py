"""Today's collectives, packet by packet: rings through the switch, and NVLink SHARP (NVLS).

The caller calls ``offer(gpu, packet)`` when a GPU has its input for a packet. The collective calls
``deliver(gpu, packet)`` when a GPU has the result.
"""

from collections import deque
from collections.abc import Callable

from cais_jax.simulator.machine import Machine

OnResult = Callable[[int, int], None]


class Collective:
    def __init__(self, machine: Machine, deliver: OnResult) -> None:
        self.machine = machine
        self.gpus = machine.gpus
        self.deliver = deliver
        self.packet = machine.packets[0]
        self.per_piece = len(machine.packets)
        self.routes = machine.routes()

    def offer(self, gpu: int, packet: int) -> None:
        raise NotImplementedError

    def home(self, packet: int) -> int:
        return packet // self.per_piece % self.gpus

    def _up(self, gpu: int, packet: int, action: OnResult) -> None:
        link = self.machine.up[self.routes[packet]][gpu]
        link.send(0, self.packet.data, self.packet.head, action, (gpu, packet))

    def _down(self, gpu: int, packet: int, action: OnResult) -> None:
        link = self.machine.down[self.routes[packet]][gpu]
        link.send(0, self.packet.data, self.packet.tail, action, (gpu, packet))


class RingReduce(Collective):
    """A ring reduce-scatter. A packet's sum starts on the GPU after its home, and goes round."""

    def __init__(self, machine: Machine, deliver: OnResult) -> None:
        super().__init__(machine, deliver)
        self.halves: set[tuple[int, int]] = set()

    def offer(self, gpu: int, packet: int) -> None:
        """Called for the GPU's own term and for the arriving sum; sends once it has both."""
        home = self.home(packet)
        if gpu != (home + 1) % self.gpus and (gpu, packet) not in self.halves:
            self.halves.add((gpu, packet))
        elif gpu == home:
            self.deliver(gpu, packet)
        else:
            self._up(gpu, packet, self._forward)

    def _forward(self, gpu: int, packet: int) -> None:
        self._down((gpu + 1) % self.gpus, packet, self.offer)


class RingGather(Collective):
    """A packet is relayed from its home round the ring."""

    def offer(self, gpu: int, packet: int) -> None:
        self.deliver(gpu, packet)
        if (gpu + 1) % self.gpus != self.home(packet):
            self._up(gpu, packet, self._forward)

    def _forward(self, gpu: int, packet: int) -> None:
        self._down((gpu + 1) % self.gpus, packet, self.offer)


class NvlsReduce(Collective):
    """``multimem.ld_reduce``: the home pulls, every GPU answers, and the switch sums."""

    def __init__(self, machine: Machine, deliver: OnResult) -> None:
        super().__init__(machine, deliver)
        self.offered = [0] * len(self.routes)
        self.answered = [0] * len(self.routes)
        # Pulling everything at once would queue the whole all-gather behind the reductions.
        pieces = max(2, machine.config.hardware.nvls_pieces // self.gpus)
        self.credits = [pieces * self.per_piece] * self.gpus
        self.queues: list[deque[int]] = [deque() for _ in range(self.gpus)]

    def offer(self, gpu: int, packet: int) -> None:
        self.offered[packet] += 1
        if self.offered[packet] == self.gpus:
            clock = self.machine.clock
            clock.at(clock.now + 2 * self.machine.hop, self._flagged, (packet,))

    def _flagged(self, packet: int) -> None:
        self.queues[self.home(packet)].append(packet)
        self._pull(self.home(packet))

    def _pull(self, home: int) -> None:
        if self.credits[home] and self.queues[home]:
            self.credits[home] -= 1
            packet = self.queues[home].popleft()
            link = self.machine.up[self.routes[packet]][home]
            link.send(0, self.packet.request, self.machine.hop, self._ask, (packet,))

    def _ask(self, packet: int) -> None:
        for gpu, link in enumerate(self.machine.down[self.routes[packet]]):
            link.send(0, self.packet.request, self.machine.hop, self._up, (gpu, packet, self._add))

    def _add(self, _: int, packet: int) -> None:
        self.answered[packet] += 1
        if self.answered[packet] == self.gpus:
            self._down(self.home(packet), packet, self._summed)

    def _summed(self, home: int, packet: int) -> None:
        self.deliver(home, packet)
        self.credits[home] += 1
        self._pull(home)


class NvlsGather(Collective):
    """``multimem.st``: the home pushes once, and the switch copies to the others."""

    def offer(self, gpu: int, packet: int) -> None:
        self.deliver(gpu, packet)
        self._up(gpu, packet, self._copy)

    def _copy(self, home: int, packet: int) -> None:
        for gpu in range(self.gpus):
            if gpu != home:
                self._down(gpu, packet, self.deliver)
