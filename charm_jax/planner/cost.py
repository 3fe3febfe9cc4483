"""The cost model: simulates a plan on a topology. Nothing here knows which schedule made the plan.

Devices move in lockstep. A step takes as long as the slower of its tiles and its transfers, plus
the share of the faster that overlap fails to hide, plus the copies that slicing and merging cost.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from charm_jax import layouts
from charm_jax.layouts.routes import routes
from charm_jax.planner import density, memory
from charm_jax.planner.links import Links
from charm_jax.planner.problem import Problem
from charm_jax.plans.joins import Joined, Joins, Message
from charm_jax.plans.plan import NOBODY, Piece, Plan, Side, Tile, invert

# The time of a tile of a problem, forward or backward, on a kernel that the topology's rates of
# arithmetic don't describe.
KernelSeconds = Callable[[Tile, Problem, bool], float]


class StepTime(NamedTuple):
    """The timeline of one step, in seconds.

    ``start`` and ``end`` are times since the pass began, and the rest are durations. The ``tiles``,
    the transfers ``inside`` groups and those ``between`` groups start together, and the ``copies``
    come after them.
    """

    start: float
    tiles: float
    inside: float
    between: float
    copies: float
    end: float


@dataclass(frozen=True)
class Cost:
    """The modelled time, traffic and memory of one pass, forward or backward."""

    steps: tuple[StepTime, ...] = field(repr=False)
    uplink_bytes: int  # On the busiest uplink, in its busier direction.
    inside_bytes: int  # On the busiest link inside a group.
    peak_bytes: int  # On one device, inputs and results included.
    _traffic: tuple[tuple[np.ndarray, int], ...] = field(repr=False, compare=False)
    _devices: int = field(repr=False)

    @property
    def seconds(self) -> float:
        return self.steps[-1].end if self.steps else 0.0

    @property
    def compute_seconds(self) -> float:
        return sum(step.tiles + step.copies for step in self.steps)

    @property
    def exposed_seconds(self) -> float:
        """Communication that no compute hides."""
        return max(self.seconds - self.compute_seconds, 0.0)

    @functools.cached_property
    def link_bytes(self) -> np.ndarray:
        """The bytes that each device sends to each other one in the pass, ``[sender,
        receiver]``."""
        total = np.zeros((self._devices,) * 2, np.int64)
        for sender, size in self._traffic:
            (receivers,) = np.nonzero(sender != NOBODY)
            total[sender[receivers], receivers] += size
        np.fill_diagonal(total, 0)
        return total


class StepDemand(NamedTuple):
    """What a step asks of the hardware, before any of it is overlapped."""

    tile_seconds: float
    traffic: list[tuple[np.ndarray, int]]
    copy_seconds: float


def simulate(
    plan: Plan,
    problem: Problem,
    links: Links,
    backward: bool,
    rebalance: bool,
    kernel_seconds: KernelSeconds | None = None,
) -> Cost:
    """The cost of a plan. With ``rebalance``, the change of layout is a step before the plan, and
    the change back a step after it."""
    model = CostModel(problem, links, backward, density.of(problem), kernel_seconds)
    demands = model.steps(plan)
    if rebalance:
        before, after = model.rebalancing()
        demands = [before, *demands, after]
    reordered = sum(size for _, size in demands[0].traffic) if rebalance else 0
    return timeline(demands, links, memory.peak_bytes(plan, problem, backward) + reordered)


def timeline(demands: Sequence[StepDemand], links: Links, peak_bytes: int) -> Cost:
    """The cost of steps that run one after another."""
    steps, clock, total = [], 0.0, links.load(())
    for tiles, traffic, copies in demands:
        load = links.load(traffic)
        total += load
        inside, between = links.seconds(load)
        faster, slower = sorted((tiles, max(inside, between)))
        end = clock + slower + links.topology.interference * faster + copies
        steps.append(StepTime(clock, tiles, inside, between, copies, end))
        clock = end
    return Cost(
        tuple(steps),
        int(total[links.between].max()),
        int(total[links.inside].max()),
        peak_bytes,
        tuple(item for each in demands for item in each.traffic),
        links.devices,
    )


class CostModel:
    """Turns the steps of one pass into seconds of compute and bytes of traffic."""

    def __init__(
        self,
        problem: Problem,
        links: Links,
        backward: bool,
        work: density.TileDensity | None,
        kernel_seconds: KernelSeconds | None = None,
    ) -> None:
        self.problem, self.topology, self.backward = problem, links.topology, backward
        self.density, self.kernel_seconds = work, kernel_seconds
        head, value = problem.head_dim, problem.value_dim
        # Two matmuls forward, and five backward.
        flops = 6 * head + 4 * value if backward else 2 * (head + value)
        rate = self.topology.backward_flops if backward else self.topology.forward_flops
        self.pair_seconds = problem.batch * problem.heads * flops / rate

    def steps(self, plan: Plan) -> list[StepDemand]:
        joins, demands = Joins(plan), []
        made = set(joins.fetched_whole)  # The joined buffers that cost no further copy.
        for step, fetches, returns in zip(plan.steps, joins.fetches, joins.returns, strict=True):
            tiles = 0.0
            for tile in step.tiles:
                buffers = {side: joins.buffer(tile.pieces(side)) for side in Side}
                joining = [s for s, x in buffers.items() if not (isinstance(x, Piece) or x in made)]
                tiles += self._tile(tile, joining)
                made.update(x for x in buffers.values() if isinstance(x, Joined))
            demands.append(StepDemand(tiles, *self._transfers(fetches, returns)))
        return demands

    def _transfers(
        self, fetches: list[Message], returns: list[Message]
    ) -> tuple[list[tuple[np.ndarray, int]], float]:
        """A step's traffic, and the seconds of the copies that go with it."""
        traffic, copies = [], 0.0
        # One launch cuts all of a shard's views, and one splits the results that go back to them.
        of_views: dict[tuple[Side, bool], float] = defaultdict(float)
        for is_return, messages in ((False, fetches), (True, returns)):
            for source, _, transfer in messages:
                size = sum(
                    self.problem.transfer_bytes(each, self.backward, is_return)
                    for piece in (source.pieces if isinstance(source, Joined) else (source,))
                    for each in [transfer._replace(source=piece)]
                )
                traffic.append((transfer.sender, size))
                home = transfer.target if is_return else transfer.source
                if home.is_view and isinstance(source, Piece):
                    # Results are also stacked at home, and put in order.
                    of_views[source.side, is_return] += (6 if is_return else 2) * size
                elif is_return:
                    # A running sum is only added. Any other is cast from float32 first.
                    wide = size * 4 / self.problem.itemsize
                    moved = 3 * size if transfer.is_running_sum else 2 * size + 3 * wide
                    copies += self._launch(moved)
                elif transfer.part.stop - transfer.part.start < transfer.part.of:
                    copies += self._launch(2 * size)
        return traffic, copies + sum(map(self._launch, of_views.values()))

    def rebalancing(self) -> Iterator[StepDemand]:
        """Two steps: the reordering of the inputs to the problem's layout, and that of the results
        back from it."""
        problem = self.problem
        data = {side: problem.data_bytes(side, False) for side in Side}
        output = {Side.QUERY: problem.batch * problem.heads * problem.value_dim * problem.itemsize}
        gradients = {
            side: problem.result_bytes(side, True, itemsize=problem.itemsize) for side in Side
        }
        there, back = (output, gradients) if self.backward else (data, output)
        for token_bytes, turn in ((there, np.asarray), (back, invert)):
            traffic = []
            for side, size in token_bytes.items():
                run = layouts.run_length(problem.layout, problem.tokens(side))
                found = routes(problem.layout, problem.devices, problem.tokens(side) // run)
                for sender, count in zip(found.senders, found.counts, strict=True):
                    traffic.append((turn(sender), count * run * size))
            yield StepDemand(0.0, traffic, self._launch(4 * sum(size for _, size in traffic)))

    def _launch(self, moved_bytes: float) -> float:
        """The seconds of a kernel that only moves that many bytes through memory."""
        return self.topology.launch_seconds + moved_bytes / self.topology.memory_rate

    def _tile(self, tile: Tile, joining: list[Side]) -> float:
        """The seconds of a tile. A small one runs below the peak rate, since its memory traffic and
        its launch don't shrink as fast as its arithmetic. The pieces on the ``joining`` sides are
        first copied into one buffer."""
        problem, moved, area = self.problem, 0, 1.0
        for side in Side:
            pieces = tile.pieces(side)
            tokens, slices = sum(map(problem.size, pieces)), pieces[0].cut.slices
            reads = problem.data_bytes(side, self.backward, slices) * (3 if side in joining else 1)
            moved += tokens * (reads + 2 * problem.result_bytes(side, self.backward, slices))
            area *= tokens
        if self.kernel_seconds is not None:
            return self._launch(moved) + self.kernel_seconds(tile, problem, self.backward)
        pairs = area if self.density is None else self.density.busiest_pairs(tile)
        return self._launch(moved) + pairs * (self.pair_seconds / tile.queries[0].cut.slices)
