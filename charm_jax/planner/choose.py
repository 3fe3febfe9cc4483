"""Estimates schedules, and picks the fastest. It times nothing, so every process picks the same."""

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from charm_jax import layouts
from charm_jax.cluster.topology import Grouping, Topology
from charm_jax.masks.static_mask import NOTHING_HIDDEN
from charm_jax.planner import cost, density
from charm_jax.planner.candidates import EXHAUSTIVE_DEVICES, candidates
from charm_jax.planner.cost import Cost
from charm_jax.planner.documents import DocumentMix
from charm_jax.planner.links import Links
from charm_jax.planner.plans import backward_plan, forward_plan
from charm_jax.planner.problem import Problem
from charm_jax.schedules import Schedule

TIME_TOLERANCE = 1.01  # The model can't tell times apart that are nearer than this.


@dataclass(frozen=True)
class Estimate:
    """The modelled cost of one attention call. Pass ``schedule`` to the call to pin it."""

    schedule: Schedule
    forward: Cost
    backward: Cost

    @property
    def forward_seconds(self) -> float:
        return self.forward.seconds

    @property
    def backward_seconds(self) -> float:
        return self.backward.seconds

    @property
    def seconds(self) -> float:
        return self.forward.seconds + self.backward.seconds

    @property
    def peak_bytes(self) -> int:
        return max(self.forward.peak_bytes, self.backward.peak_bytes)


def after_rebalancing(problem: Problem, schedule: Schedule) -> Problem:
    """The problem that the schedule's plans solve: the call's own, or, if the schedule rebalances,
    the same in the new layout."""
    if not schedule.rebalance:
        return problem
    if not problem.may_rebalance:
        raise ValueError(
            f"schedule {str(schedule)!r} rebalances, which needs the contiguous layout and several"
            " shards, each of even length or no shorter than their number, not"
            f" {problem.devices} {problem.layout} shards of"
            f" {problem.query_tokens} queries and {problem.key_tokens} keys; drop the rebalancing"
        )
    layout = schedule.rebalance if isinstance(schedule.rebalance, str) else "zigzag"
    if "/" in layout:
        layout = layouts.SpreadSnake(layout)
        if problem.devices % layout.team:
            raise ValueError(
                f"schedule {str(schedule)!r} has teams that do not divide {problem.devices}"
                " devices; use a divisor, or plain snake"
            )
    return replace(problem.padded_to_even(), layout=layout)


def evaluate(
    schedule: Schedule,
    problem: Problem,
    topology: Topology,
    links: Links | None = None,
    kernel_seconds: cost.KernelSeconds | None = None,
) -> Estimate:
    """The modelled cost of both passes of one schedule."""
    links = links or Links(Grouping(topology, problem.devices))
    problem = after_rebalancing(problem, schedule)
    forward = forward_plan(schedule.forward, problem, topology)
    backward = backward_plan(schedule.backward, problem, topology)
    simulate = functools.partial(
        cost.simulate, rebalance=bool(schedule.rebalance), kernel_seconds=kernel_seconds
    )
    return Estimate(
        schedule,
        simulate(forward, problem, links, backward=False),
        simulate(backward, problem, links, backward=True),
    )


def estimate_candidates(problem: Problem, topology: Topology) -> Iterator[Estimate]:
    """An estimate of each candidate schedule, with rebalancing too where that may pay."""
    links = Links(Grouping(topology, problem.devices))
    names = candidates(problem, topology, _best_inside(problem, topology))
    if targets := _layouts_to_try(problem, topology):
        rebalanced = [
            evaluate(Schedule(name, name, target), problem, topology, links)
            for target in targets
            for name in names
        ]
        yield from rebalanced
        if problem.devices > EXHAUSTIVE_DEVICES:
            names = [min(rebalanced, key=lambda estimate: estimate.seconds).schedule.forward]
    yield from (evaluate(Schedule(name, name), problem, topology, links) for name in names)


def _layouts_to_try(problem: Problem, topology: Topology) -> list[str]:
    """The layouts that may be worth rebalancing to: none if the devices' work is nearly even."""
    if not problem.may_rebalance:
        return []
    if density.mix_of(problem) is None:
        pairs = (
            problem.visible_pairs(problem.likely_mask).sum(1)
            if problem.likely_mask.hides
            else np.ones(1)
        )
        return ["zigzag"] if pairs.max() > 1.2 * pairs.mean() else []
    tokens = problem.padded_to_even().query_tokens
    run = layouts.run_length("snake", tokens)
    if 2 * run == tokens:  # The two layouts are one.
        return ["zigzag"]
    team = math.gcd(topology.group_size, problem.batch * problem.kv_heads)
    spread = [f"snake/{team}"] * (1 < team < problem.devices)
    return ["snake", *spread] + ["zigzag"] * (run != layouts.SNAKE_RUN)


def _best_inside(problem: Problem, topology: Topology) -> list[str]:
    """The ways to work inside a group that compositions should try: the fastest for each pass,
    judged on one group alone with no mask."""
    size = topology.group_size
    group = replace(problem, devices=size, safe_mask=NOTHING_HIDDEN, likely_mask=NOTHING_HIDDEN)
    topology = replace(topology, groups=None)
    links = Links(Grouping(topology, group.devices))
    moves = ("keys", "queries", "ring")
    alone = {move: Schedule(f"keys/{move}", f"keys/{move}") for move in moves}
    found = {move: evaluate(alone[move], group, topology, links) for move in moves}
    forward = min(moves, key=lambda move: found[move].forward_seconds)
    backward = min(moves, key=lambda move: found[move].backward_seconds)
    return list(dict.fromkeys((forward, backward)))


@functools.lru_cache(maxsize=256)
def choose(problem: Problem, topology: Topology, memory_limit: float | None = None) -> Schedule:
    """The fastest forward schedule and the fastest backward one that fit in memory, and rebalance
    alike.

    If nothing fits a given ``memory_limit``, it raises. Without one the topology's limit applies,
    and if nothing fits that, the plan that needs least memory is chosen.
    """
    if problem.devices == 1:
        return Schedule("charm", "charm")
    options = [
        (e.schedule, [(c.seconds, c.peak_bytes) for c in (e.forward, e.backward)])
        for e in estimate_candidates(problem, topology)
    ]
    leanest = min(max(peak for _, peak in passes) for _, passes in options)
    if memory_limit is not None and memory_limit < leanest:
        raise ValueError(
            f"no schedule fits memory_limit={memory_limit:,.0f}; the leanest needs {leanest:,}"
            " bytes a device, so raise the limit or use more devices"
        )
    limit = memory_limit or max(topology.memory_limit, leanest)

    forwards, backwards = (
        [(passes[which][0], schedule) for schedule, passes in options if passes[which][1] <= limit]
        for which in range(2)
    )
    pairs = [
        (there + back, bool(a.rebalance), a, b)
        for there, a in forwards
        for back, b in backwards
        if a.rebalance == b.rebalance
    ]
    pairs.sort(key=lambda pair: pair[:2])
    ranked = (Schedule(a.forward, b.backward, a.rebalance) for *_, a, b in pairs)
    if density.mix_of(problem) is None or problem.documents is not None:
        return next(ranked)
    plain = choose(replace(problem, segmented=False), topology, memory_limit)
    return next(filter(_as_fast_on_one_document(plain, problem, topology), ranked), plain)


def _as_fast_on_one_document(
    plain: Schedule, problem: Problem, topology: Topology
) -> Callable[[Schedule], bool]:
    """A test of whether a schedule keeps up with ``plain`` on a sequence that is one document.

    A call with segment ids is planned for a typical mix of lengths, but may be given one long
    document. ``plain`` is what would be chosen without segment ids.
    """
    length = problem.devices * problem.key_tokens
    alone = replace(problem, documents=DocumentMix(np.array([length]), length))
    links = Links(Grouping(topology, problem.devices))

    @functools.cache
    def both(name: str, rebalance: bool | str) -> Estimate:
        return evaluate(Schedule(name, name, rebalance), alone, topology, links)

    def seconds(schedule: Schedule) -> float:
        forward, backward = (
            both(n, schedule.rebalance) for n in (schedule.forward, schedule.backward)
        )
        return forward.forward_seconds + backward.backward_seconds

    return lambda schedule: seconds(schedule) <= TIME_TOLERANCE * seconds(plain)
