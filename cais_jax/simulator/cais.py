"""A sub-layer under CAIS: GEMMs whose thread blocks issue ``red.cais`` and ``ld.cais``.

The first GEMM (the producer), the norm and the second GEMM (the consumer) share the SMs, and their
tiles run in the dataflow optimiser's order.
"""

from collections import defaultdict, deque

from cais_jax import dataflow
from cais_jax.dataflow import OperatorTile
from cais_jax.simulator.engine import TICK
from cais_jax.simulator.machine import Machine, RunResult, ThreadBlocks
from cais_jax.simulator.problem import Problem
from cais_jax.simulator.streams import Callback, Fabric, LoadStream, ReductionStream, sync
from cais_jax.switch import coordination

PRODUCER, NORM, CONSUMER = range(3)


def run(problem: Problem, channels: bool) -> RunResult:
    """Simulates a sub-layer. ``channels`` gives loads and reductions separate virtual channels."""
    return Pipeline(problem, channels).run()


def packets_per_piece(problem: Problem) -> int:
    """The packets that are simulated for each piece, which `simulate`'s budget counts."""
    if problem.packet_lines:
        return problem.piece_lines // problem.packet_lines
    return 1 + (problem.switch.entries < problem.piece_lines // problem.switch.switches)


class Pipeline:
    """Tracks the dependencies of a sub-layer's tiles, and starts each when its inputs exist."""

    def __init__(self, problem: Problem, channels: bool) -> None:
        self.problem = problem
        self.machine = machine = Machine(problem, channels)
        self.order = dataflow.optimise(dataflow.sublayer(problem.tiles))
        self.sms = machine.sms()
        self.ends = list(machine.ready)
        self.step = {
            tile: number
            for number, step in enumerate(self.order.steps)
            for tile in (step.reduce, step.load, *step.local)
        }
        self.rows = [
            range(*dataflow.band_rows(band, problem.tiles, problem.pieces_per_gpu))
            for band in range(problem.tiles)
        ]
        self.bands = [band for band, rows in enumerate(self.rows) for _ in rows for _ in self.sms]
        self.unfinished = [
            {tile: len(self.rows[tile.band]) for tile in self.order.needs} for _ in self.sms
        ]
        self.readers = defaultdict(list)
        for tile, needs in self.order.needs.items():
            for need in needs:
                self.readers[need].append(tile)
        self.norm_times = machine.block_times(
            problem.thread_blocks(problem.norm, problem.pieces_per_gpu)
        )
        self.fabric = Fabric(machine, self._summed)
        self.producer: _Producer = _Producer(self)
        self.consumer: _Consumer = _Consumer(self)
        self.producer.pair_with(self.consumer)
        self.consumer.pair_with(self.producer)

    def _summed(self, address: int, terms: int) -> None:
        self.producer.add(address // self.fabric.per_piece, terms)

    def run(self) -> RunResult:
        machine, kernels = self.machine, (self.producer, self.consumer)
        for gpu, ready in enumerate(machine.ready):
            for kernel in kernels:
                machine.clock.at(ready + machine.launch_ticks, kernel.start, (gpu,))
        machine.clock.run()
        if any(any(kernel.queues) or any(kernel.resident) for kernel in kernels):
            raise RuntimeError("the simulation stalled, which is a bug")
        machine.finish("gemm-rs + norm + ag-gemm", self.ends)
        outcome = machine.outcome()
        outcome.counters = self.fabric.counters()
        outcome.gap = (self.producer.stream.mean_gap() + self.consumer.stream.mean_gap()) / 2
        # With nothing missed, a group's data crosses n links, and so do a load's requests.
        data = sum(packet.data for packet in machine.packets)
        requests = sum(packet.request for packet in machine.packets)
        needed = data * self.problem.pieces + (data + requests) * len(self.consumer.stream.gates)
        outcome.wasted = max(0.0, outcome.up + outcome.down - needed / machine.switches * TICK)
        return outcome

    def finished(self, home: int, tile: OperatorTile) -> None:
        """Counts one piece of ``tile`` as done on ``home``, and starts what is now ready."""
        unfinished = self.unfinished[home]
        unfinished[tile] -= 1
        if not unfinished[tile]:
            for reader in self.readers[tile]:
                if not any(unfinished[need] for need in self.order.needs[reader]):
                    self._begin(home, reader)

    def rank(self, tile: OperatorTile) -> int:
        """A tile's priority on the SMs, lowest first.

        Within a step the producer's short blocks go first, or the consumer's long ones would starve
        them.
        """
        return 2 * self.step[tile] + (tile.operator == CONSUMER)

    def _begin(self, home: int, tile: OperatorTile) -> None:
        machine = self.machine
        # With a single band the three are separate kernels, as they are without the optimiser.
        delay = machine.launch_ticks if self.problem.tiles == 1 else 0
        if tile.operator == NORM:
            machine.clock.at(machine.clock.now + delay, self._normalise, (home, tile))
        else:
            flagged = machine.clock.now + delay + 2 * machine.hop
            machine.clock.at(flagged, self.consumer.unlock, (home, self.rows[tile.band]))

    def _normalise(self, home: int, tile: OperatorTile) -> None:
        for row in self.rows[tile.band]:
            time, name = self.norm_times[home][row], self.problem.norm.name
            self.sms[home].run(self.rank(tile), name, time, self.finished, (home, tile))


class _Gemm:
    """Launches one GEMM's thread blocks on every GPU, as their inputs and the SMs' slots allow."""

    def __init__(self, pipeline: Pipeline, blocks: ThreadBlocks, tiles: list[OperatorTile]) -> None:
        machine, hardware = pipeline.machine, pipeline.problem.hardware
        self.pipeline, self.machine, self.clock = pipeline, machine, machine.clock
        self.blocks, self.tiles = blocks, tiles
        self.gpus, self.coordination = machine.gpus, machine.coordination
        self.ranks = [pipeline.rank(tile) for tile in tiles]
        self.times = machine.block_times(blocks)
        self.issue_times = machine.issue_times(blocks)
        order = self.coordination.launch_order(self.gpus, blocks.total, hardware.sms, blocks.number)
        self.queues = [deque(row) for row in order.tolist()]
        self.started = [False] * self.gpus
        self.unlocked = [not pipeline.order.needs[tile] for tile in tiles]
        self.resident = [0] * self.gpus
        self.slots = hardware.sms * hardware.resident_blocks

    def pair_with(self, other: "_Gemm") -> None:
        """Where the order pairs the two GEMMs, they split the SMs in proportion to their work."""
        self.other = other
        mine, theirs = (gemm.blocks.total * gemm.blocks.seconds for gemm in (self, other))
        share = max(1, round(self.slots * mine / (mine + theirs)))
        steps = (self.pipeline.order.steps[self.pipeline.step[tile]] for tile in self.tiles)
        self.limits = [share if step.reduce and step.load else self.slots for step in steps]

    def gates(self, pieces: list[int], loads: bool) -> list[int | None]:
        problem = self.pipeline.problem
        size = problem.piece_lines * problem.switch.line_bytes
        paired, most = problem.tiles > 1, problem.hardware.throttle_window
        window = coordination.window(problem.switch, size, loads, paired, most)
        return self.coordination.gates([piece % self.gpus for piece in pieces], self.gpus, window)

    def start(self, gpu: int) -> None:
        self.started[gpu] = True
        self.dispatch(gpu)

    def dispatch(self, gpu: int) -> None:
        queue, resident = self.queues[gpu], self.resident
        while queue and self.unlocked[queue[0]]:
            if resident[gpu] >= self.limits[queue[0]] and not self._may_borrow(gpu):
                return
            resident[gpu] += 1
            self.launch(gpu, queue.popleft())

    def _may_borrow(self, gpu: int) -> bool:
        """Whether there is a free slot that the other GEMM has no block to fill."""
        other = self.other
        wanted = other.queues[gpu] and other.unlocked[other.queues[gpu][0]]
        return not wanted and self.resident[gpu] + other.resident[gpu] < self.slots

    def retire(self, gpu: int) -> None:
        self.resident[gpu] -= 1
        self.pipeline.ends[gpu] = self.clock.now
        self.dispatch(gpu)
        if not self.queues[gpu] or not self.unlocked[self.queues[gpu][0]]:
            self.other.dispatch(gpu)

    def compute(self, gpu: int, block: int, then: Callback) -> None:
        sms = self.pipeline.sms[gpu]
        sms.run(self.ranks[block], self.blocks.name, self.times[gpu][block], then, (gpu, block))

    def launch(self, gpu: int, block: int) -> None:
        raise NotImplementedError


class _Producer(_Gemm):
    """The first GEMM. A block computes a partial sum of one piece, sends it with ``red.cais``, and
    retires once it has left."""

    def __init__(self, pipeline: Pipeline) -> None:
        problem, fabric = pipeline.problem, pipeline.fabric
        tiles = [OperatorTile(PRODUCER, band) for band in pipeline.bands]
        super().__init__(pipeline, problem.thread_blocks(problem.producer), tiles)
        pieces = list(range(problem.pieces))
        addresses = [[fabric.addresses(piece) for piece in pieces]] * self.gpus
        self.stream = ReductionStream(fabric, addresses, self.gates(pieces, False), self._sent)
        self.missing = [(self.gpus - 1) * fabric.per_piece + 1] * len(pieces)
        self.begin = sync(self.machine, self.coordination.launch_sync, self._compute)
        self.access = sync(self.machine, self.coordination.access_sync, self._issue)

    def launch(self, gpu: int, block: int) -> None:
        self.begin(gpu, block)

    def _compute(self, gpu: int, piece: int) -> None:
        self.compute(gpu, piece, self.access)

    def _issue(self, gpu: int, piece: int) -> None:
        issued = self.clock.now + self.issue_times[gpu][piece]
        self.clock.at(issued, self.stream.start, (gpu, piece))

    def _sent(self, gpu: int, piece: int) -> None:
        self.retire(gpu)
        if piece % self.gpus == gpu:
            self.add(piece, 1)

    def add(self, piece: int, terms: int) -> None:
        self.missing[piece] -= terms
        if not self.missing[piece]:
            self.pipeline.finished(piece % self.gpus, self.tiles[piece])


class _Consumer(_Gemm):
    """The second GEMM. A block computes its tile while its strip of rows streams in by ``ld.cais``.

    The blocks that share one load of a strip are a *cluster*, whose first block issues it. A block
    may take an SM once the first piece is in, and ends no sooner than one piece's arithmetic after
    the last.
    """

    def __init__(self, pipeline: Pipeline) -> None:
        problem, fabric = pipeline.problem, pipeline.fabric
        strips = problem.strips()
        self.columns = columns = problem.columns_for(len(strips))
        tiles = [
            OperatorTile(CONSUMER, pipeline.bands[s[0]]) for s in strips for _ in range(columns)
        ]
        super().__init__(pipeline, problem.consumer_blocks(len(strips)), tiles)
        self.strip_of = {piece: number for number, strip in enumerate(strips) for piece in strip}
        self.locked = [len(strip) for strip in strips]
        loads = problem.loads_for(columns)
        self.cluster_of = [block * loads // columns for block in range(len(tiles))]
        clusters = [strip for strip in strips for _ in range(loads)]
        self.readers = [number for number, cluster in enumerate(clusters) for _ in cluster]
        self.accesses: list[list[int]] = [[] for _ in clusters]
        for access, cluster in enumerate(self.readers):
            self.accesses[cluster].append(access)
        pieces = [piece for cluster in clusters for piece in cluster]
        addresses = [[fabric.addresses(piece) for piece in pieces]] * self.gpus
        self.stream = LoadStream(fabric, addresses, self.gates(pieces, True), self._arrived)
        # For each GPU and cluster: the pieces still to come, and the blocks that wait for the first
        # or for the last of them.
        self.missing = [[len(cluster) for cluster in clusters] for _ in self.queues]
        self.early: list[dict[int, list[int]]] = [{} for _ in self.queues]
        self.late: list[dict[int, list[int]]] = [defaultdict(list) for _ in self.queues]
        access_sync = sync(self.machine, self.coordination.access_sync, self._issue)
        self.begin = sync(self.machine, self.coordination.launch_sync, access_sync)

    def unlock(self, home: int, rows: range) -> None:
        for row in rows:
            strip = self.strip_of[row * self.gpus + home]
            self.locked[strip] -= 1
            if not self.locked[strip]:
                first = strip * self.columns
                self.unlocked[first : first + self.columns] = [True] * self.columns
        for gpu in range(self.gpus):
            if self.started[gpu]:
                self.dispatch(gpu)

    def launch(self, gpu: int, block: int) -> None:
        cluster = self.cluster_of[block]
        if self.missing[gpu][cluster] < len(self.accesses[cluster]):
            self.compute(gpu, block, self._computed)
        elif cluster in self.early[gpu]:
            self.early[gpu][cluster].append(block)
        else:
            self.early[gpu][cluster] = [block]
            self.begin(gpu, cluster)

    def _issue(self, gpu: int, cluster: int) -> None:
        issued = self.clock.now + self.issue_times[gpu][self.early[gpu][cluster][0]]
        self.clock.at(issued, self._load, (gpu, cluster))

    def _load(self, gpu: int, cluster: int) -> None:
        for access in self.accesses[cluster]:
            self.stream.start(gpu, access)

    def _arrived(self, gpu: int, access: int) -> None:
        cluster = self.readers[access]
        self.missing[gpu][cluster] -= 1
        for block in self.early[gpu].pop(cluster, ()):
            self.compute(gpu, block, self._computed)
        if not self.missing[gpu][cluster]:
            for block in self.late[gpu].pop(cluster, ()):
                rest = self.times[gpu][block] // len(self.accesses[cluster])
                self.clock.at(self.clock.now + rest, self.retire, (gpu,))

    def _computed(self, gpu: int, block: int) -> None:
        cluster = self.cluster_of[block]
        if self.missing[gpu][cluster]:
            self.late[gpu][cluster].append(block)
        else:
            self.retire(gpu)
