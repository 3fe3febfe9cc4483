"""The GPUs and links on which a system runs its kernels."""

import dataclasses
import heapq
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from cais_jax.simulator.engine import TICK, Clock, Link, SmPool, Span, VirtualChannelLink, ticks
from cais_jax.simulator.hardware import Hardware
from cais_jax.switch import rules
from cais_jax.switch.coordination import Coordination
from cais_jax.switch.counters import Counters
from cais_jax.switch.settings import Switch

# Of a kernel that runs alone, only the last waves are simulated block by block, since they decide
# when it ends. The earlier ones run at their mean rate.
EXACT_WAVES = 8


class ThreadBlocks(NamedTuple):
    """The thread blocks of one kernel launch.

    Attributes:
        number: Seeds the blocks' jitter, so that each kernel has its own.
        total: How many blocks there are.
        seconds: One block's time, before jitter.
    """

    name: str
    number: int
    total: int
    seconds: float


@dataclasses.dataclass(frozen=True, kw_only=True)
class MachineConfig:
    """The hardware, and how the data that crosses its links is cut up.

    The data is cut into pieces of ``piece_lines`` lines, and piece ``p`` has its home on GPU
    ``p % gpus``. With ``packet_lines``, every switch is simulated, with packets of that many lines.
    With None, one switch stands for all, and a piece's lines on it are one packet.
    """

    hardware: Hardware
    switch: Switch
    gpus: int
    pieces_per_gpu: int
    piece_lines: int
    packet_lines: int | None = None
    record: bool = False

    @property
    def pieces(self) -> int:
        return self.pieces_per_gpu * self.gpus


class Packet(NamedTuple):
    """Consecutive lines that travel together. A switch forwards the first before the last is in.

    Attributes:
        data, request: Its ticks on a link, with payload and as headers alone.
        head, tail: The ticks from its start until its first and its last line have crossed.
    """

    lines: int
    data: int
    request: int
    head: int
    tail: int


@dataclasses.dataclass
class RunResult:
    """The result of simulating one sub-layer or kernel. Times are in seconds.

    Attributes:
        compute: The time if every SM were always busy.
        up, down: A link's mean busy time, towards the switch and away from it.
        wasted: The part of ``up + down`` that missed merges caused.
        gap: The mean time from a line's first request to its last.
        spans: If recorded, what the GPUs did.
        transfers: If recorded, each packet's start and duration in ticks, up and then down.
        links: The simulated links in each direction.
    """

    seconds: float
    compute: float
    up: float
    down: float
    wasted: float = 0.0
    counters: Counters | None = None
    gap: float | None = None
    spans: Sequence[Span] = ()
    transfers: Sequence[Sequence[tuple[int, int]]] = ((), ())
    links: int = 1


class Machine:
    """The clock and the links, which a system's stages share.

    ``ready[gpu]`` is the tick at which a GPU may start its next stage. ``up[switch][gpu]`` is the
    link towards a switch, and ``down[switch][gpu]`` the link back.
    """

    def __init__(
        self, config: MachineConfig, channels: bool = False, has_groups: bool = True
    ) -> None:
        hardware, switch = config.hardware, config.switch
        self.config = config
        self.gpus = config.gpus
        self.clock = Clock()
        self.coordination = Coordination.of(switch, has_groups)
        self.hop = ticks(hardware.hop_seconds)
        self.launch_ticks = ticks(hardware.launch_seconds)
        self.ready = [ticks(delay) for delay in self.coordination.start_delays(self.gpus)]
        self.compute = 0.0
        self.spans: list[Span] = []
        self.switches = switch.switches if config.packet_lines else 1
        link = VirtualChannelLink if channels else Link
        self.up, self.down = (
            [[link(self.clock, config.record) for _ in self.ready] for _ in range(self.switches)]
            for _ in range(2)
        )
        lines = config.packet_lines or config.piece_lines // switch.switches
        count = config.piece_lines // lines if config.packet_lines else 1
        self.packets = [self.packet(lines)] * count

    def packet(self, lines: int) -> Packet:
        hardware, switch = self.config.hardware, self.config.switch
        rate = hardware.link_rate / switch.switches
        line = (switch.line_bytes + hardware.header_bytes) / rate
        data = ticks(lines * line)
        request = ticks(lines * hardware.header_bytes / rate)
        return Packet(lines, data, request, self.hop + ticks(line), self.hop + data)

    def routes(self) -> list[int]:
        """The switch that serves each packet. Packets are numbered piece after piece."""
        addresses = np.arange(self.config.pieces * len(self.packets))
        return rules.switch_of(addresses, self.switches).tolist()

    def sms(self, reserved: int = 0) -> list[SmPool]:
        count = self.config.hardware.sms - reserved
        return [
            SmPool(self.clock, gpu, count, self.spans if self.config.record and not gpu else None)
            for gpu in range(self.gpus)
        ]

    def block_times(self, blocks: ThreadBlocks, draw: int = 0) -> list[list[int]]:
        """``[gpu][block]``: each block's ticks, with jitter. Adds the work to ``compute``."""
        self.compute += blocks.total * blocks.seconds / self.config.hardware.sms
        return self._jittered(blocks, blocks.seconds, draw)

    def issue_times(self, blocks: ThreadBlocks) -> list[list[int]]:
        return self._jittered(blocks, self.config.hardware.issue_seconds, 0)

    def _jittered(self, blocks: ThreadBlocks, seconds: float, draw: int) -> list[list[int]]:
        jitter_factors = self.coordination.jitter_factors(
            self.gpus, blocks.total, blocks.number + 3 * draw
        )
        return np.rint(jitter_factors * seconds / TICK).astype(np.int64).tolist()

    def run_alone(self, blocks: ThreadBlocks, reserved: int = 0, draw: int = 0) -> None:
        """Runs a kernel that communicates nothing as a stage, on all but ``reserved`` SMs.

        ``draw`` picks other jitter for a repeat of the same kernel.
        """
        sms = self.config.hardware.sms - reserved
        early = max(0, blocks.total // sms - EXACT_WAVES)
        self.compute += early * sms * blocks.seconds / self.config.hardware.sms
        last_waves = self.block_times(blocks._replace(total=blocks.total - early * sms), draw)
        ends = []
        for start, times in zip(self.ready, last_waves, strict=True):
            free = [start + self.launch_ticks + ticks(early * blocks.seconds)] * sms
            for time in times:
                heapq.heapreplace(free, free[0] + time)
            ends.append(max(free))
        self.finish(blocks.name, ends)

    def finish(self, name: str, ends: Sequence[int]) -> None:
        """Ends the stage ``name`` at these ticks, one for each GPU."""
        if self.config.record:
            for gpu, (start, end) in enumerate(zip(self.ready, ends, strict=True)):
                self.spans.append(Span(gpu, "kernels", name, start, end - start))
        self.ready = list(ends)

    def outcome(self) -> RunResult:
        up, down = ([link for row in side for link in row] for side in (self.up, self.down))
        return RunResult(
            seconds=max(self.ready) * TICK,
            compute=self.compute,
            up=sum(link.busy for link in up) * TICK / len(up),
            down=sum(link.busy for link in down) * TICK / len(down),
            spans=self.spans,
            transfers=[[sent for link in side for sent in link.log or ()] for side in (up, down)],
            links=len(up),
        )
