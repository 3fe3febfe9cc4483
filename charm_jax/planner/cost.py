"""Plays a plan against a topology. Nothing here knows which schedule made the plan.

Devices move in lockstep. A step takes as long as the slower of its tiles and its transfers, plus
the share of the faster that overlap fails to hide, plus the copies that packing and merging cost.
"""

import functools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from charm_jax import layouts
from charm_jax.planner import memory
from charm_jax.planner.links import Links
from charm_jax.planner.problem import Problem
from charm_jax.plans.plan import NOBODY, UNCUT, WHOLE, Plan, Side, Step, Tile, invert

# Kernels skip whole blocks of 128 tokens, so on average they work half a block past a mask's edge.
MASK_MARGIN = 64
MOST_SAMPLED = 64


class StepTime(NamedTuple):
    """Seconds. Tiles and both tiers of links start together; ``copies`` come after them."""

    start: float
    tiles: float
    inside: float
    between: float
    copies: float
    end: float


@dataclass(frozen=True)
class Cost:
    """One pass, modelled."""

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
        """``[sender, receiver]``."""
        total = np.zeros((self._devices,) * 2, np.int64)
        for sender, size in self._traffic:
            (receivers,) = np.nonzero(sender != NOBODY)
            total[sender[receivers], receivers] += size
        np.fill_diagonal(total, 0)
        return total


class _Work(NamedTuple):
    tile_seconds: float
    traffic: list[tuple[np.ndarray, int]]
    copy_seconds: float


def play(plan: Plan, problem: Problem, links: Links, backward: bool, rebalance: bool) -> Cost:
    model = _Model(problem, links, backward)
    works = [model.step(step) for step in plan.steps]
    if rebalance:
        before, after = model.rebalancing()
        works = [before, *works, after]

    steps, clock, total = [], 0.0, links.load(())
    for tiles, traffic, copies in works:
        load = links.load(traffic)
        total += load
        inside, between = links.seconds(load)
        faster, slower = sorted((tiles, max(inside, between)))
        end = clock + slower + links.topology.interference * faster + copies
        steps.append(StepTime(clock, tiles, inside, between, copies, end))
        clock = end
    reordered = sum(size for _, size in works[0].traffic) if rebalance else 0
    return Cost(
        tuple(steps),
        int(total[links.between].max()),
        int(total[links.inside].max()),
        memory.peak_bytes(plan, problem, backward) + reordered,
        tuple(item for work in works for item in work.traffic),
        plan.devices,
    )


@functools.lru_cache(maxsize=2)
def _worked_share(problem: Problem) -> np.ndarray:
    """How much of each tile the kernel works on."""
    worked = np.where(problem.pairs() > 0, problem.pairs(MASK_MARGIN), 0)
    return worked / (problem.query_tokens * problem.key_tokens)


class _Model:
    def __init__(self, problem: Problem, links: Links, backward: bool) -> None:
        self.problem, self.topology, self.backward = problem, links.topology, backward
        self.share = _worked_share(problem) if problem.masked else None
        head, value = problem.head_dim, problem.value_dim
        # Two matmuls forward, and five backward.
        flops = 6 * head + 4 * value if backward else 2 * (head + value)
        rate = self.topology.backward_flops if backward else self.topology.forward_flops
        self.pair_seconds = problem.batch * problem.heads * flops / rate

    def step(self, step: Step) -> _Work:
        traffic, copies = [], 0.0
        for transfer in step.fetches:
            size = self.problem.transfer_bytes(transfer, self.backward, is_return=False)
            traffic.append((transfer.sender, size))
            is_view = transfer.source.at_home and transfer.source.cut is not UNCUT
            if transfer.part != WHOLE or is_view:
                copies += self._launch(2 * size)
        for transfer in step.returns:
            size = self.problem.transfer_bytes(transfer, self.backward, is_return=True)
            traffic.append((transfer.sender, size))
            # A running sum is only added. Any other is cast from float32 first.
            wide = size * 4 / self.problem.itemsize
            copies += self._launch(3 * size if transfer.running else 2 * size + 3 * wide)
        return _Work(sum(map(self._tile, step.tiles)), traffic, copies)

    def rebalancing(self) -> Iterator[_Work]:
        """To zigzag order before the plan, and back after it."""
        problem, routes = self.problem, layouts.zigzag_routes(self.problem.devices)
        data = sum(problem.tokens(side) * problem.data_bytes(side, False) for side in Side)
        output = problem.batch * problem.query_tokens * problem.heads * problem.value_dim
        gradients = sum(
            problem.tokens(side) * problem.result_bytes(side, True, itemsize=problem.itemsize)
            for side in Side
        )
        output *= problem.itemsize
        there, back = (output, gradients) if self.backward else (data, output)
        yield _Work(0.0, [(route, there // 2) for route in routes], self._launch(4 * there))
        yield _Work(0.0, [(invert(route), back // 2) for route in routes], self._launch(4 * back))

    def _launch(self, moved_bytes: float) -> float:
        return self.topology.launch_seconds + moved_bytes / self.topology.memory_rate

    def _tile(self, tile: Tile) -> float:
        """Seconds. A small tile runs below the peak rate: its memory traffic and
        its launch don't shrink as fast as its arithmetic."""
        problem, slices = self.problem, tile.queries[0].cut.slices
        moved, area = 0, 1.0
        for side in Side:
            pieces = tile.pieces(side)
            tokens = sum(map(problem.size, pieces))
            reads = problem.data_bytes(side, self.backward, slices) * (3 if len(pieces) > 1 else 1)
            moved += tokens * (reads + 2 * problem.result_bytes(side, self.backward, slices))
            area *= tokens
        pairs = area if self.share is None else self._masked_pairs(tile, self.share)
        return self._launch(moved) + pairs * (self.pair_seconds / slices)

    def _masked_pairs(self, tile: Tile, share: np.ndarray) -> float:
        """On the busiest device, of a sample that thins out as tiles and clusters grow."""
        devices, area = len(share), len(tile.queries) * len(tile.keys)
        sample = _sample(devices, max(2, min(MOST_SAMPLED, MOST_SAMPLED**2 // area)))
        size = self.problem.size
        if area == 1:
            (query,), (key,) = tile.queries, tile.keys
            busiest = share[query.owner[sample], key.owner[sample]].max()
            return size(query) * size(key) * float(busiest)
        rows, columns = (np.array([p.owner[sample] for p in tile.pieces(side)]) for side in Side)
        heights, widths = (np.array([size(p) for p in tile.pieces(side)], float) for side in Side)
        return float(np.einsum("q,k,qkd->d", heights, widths, share[rows[:, None], columns]).max())


@functools.lru_cache(maxsize=64)
def _sample(devices: int, most: int) -> np.ndarray:
    return np.linspace(0, devices - 1, min(devices, most)).astype(int)
