"""The cost of a call in which every device has one side whole, and when that beats a schedule.

Each device then computes a single tile, and the other side stays put:

- With the *queries* whole, as in decoding, the partial outputs are summed over the devices.
- With the *keys* whole, as in cross-attention to a short text, only their gradients are.
"""

import functools
import math
from dataclasses import dataclass, replace

import numpy as np

from charm_jax.cluster.topology import Grouping, Topology
from charm_jax.planner import cost, density, memory
from charm_jax.planner.choose import choose, evaluate
from charm_jax.planner.cost import Cost, StepDemand
from charm_jax.planner.links import Links
from charm_jax.planner.problem import Problem
from charm_jax.plans.plan import Plan, Side, Step, Tile, home_shard
from charm_jax.schedules.grid import Grid


@dataclass(frozen=True)
class Replicated:
    """Which side every device has whole."""

    side: Side
    gathered: bool = False  # Whether it may come sharded, and so is all-gathered for the call.


@functools.lru_cache(maxsize=256)
def is_fastest(replicated: Replicated, tile: Problem, shards: int, topology: Topology) -> bool:
    """Whether to replicate that side rather than run the best schedule. ``tile`` is as in
    `simulate`.

    The forward pass decides, since a call can't see whether it will be differentiated, and one
    against a cache seldom is. Latencies are only assumed, so where the difference is within those
    of this call's collectives, the fewer bytes decide.
    """
    problem = _sharded(tile, replicated.side, shards)
    planned = evaluate(choose(problem, topology), problem, topology).forward
    seconds = planned.seconds
    if replicated.side is Side.QUERY and not replicated.gathered:
        # A schedule would leave the output sharded, and the caller has it whole.
        links = Links(Grouping(topology, shards))
        seconds += cost.timeline(_collective(_output_bytes(tile), links), links, 0).seconds
    own = simulate(replicated, tile, shards, topology, backward=False)
    if own.link_bytes.sum() < planned.link_bytes.sum():
        latency = topology.inside_latency + topology.between_latency * (
            shards > topology.group_size
        )
        seconds += 2 * latency + topology.launch_seconds
    fits = own.peak_bytes <= max(topology.memory_limit, planned.peak_bytes)
    return fits and own.seconds <= seconds


def simulate(
    replicated: Replicated,
    tile: Problem,
    shards: int,
    topology: Topology,
    backward: bool,
    kernel_seconds: cost.KernelSeconds | None = None,
) -> Cost:
    """The cost of one pass. ``tile`` is a problem of one device, with all of the replicated side's
    tokens and one of the ``shards`` shards of the other's."""
    side, links = replicated.side, Links(Grouping(topology, shards))
    queries, keys = ((home_shard(each, 1),) for each in Side)
    plan = Plan(1, (Step((Tile(queries, keys),)),))
    work = _busiest_tile(tile, side, shards)
    model = cost.CostModel(tile, links, backward, work, kernel_seconds)

    # Forward it is the inputs that are gathered, and backward the output's gradient.
    gathered = tile.tokens(side) * tile.data_bytes(side, backward=False)
    if backward:
        gathered = _output_bytes(tile) if side is Side.QUERY else 0
    summed = tile.tokens(side) * tile.result_bytes(side, backward)
    demands = [
        *_collective(gathered * replicated.gathered, links),
        *model.steps(plan),
        *_collective(2 * summed, links),  # An all-reduce is a reduce-scatter and an all-gather.
    ]
    if summed:  # The results are weighed or widened before the sum, and rounded after it.
        seconds = topology.launch_seconds + 3.5 * summed / topology.memory_rate
        demands.append(StepDemand(0.0, [], seconds))
    return cost.timeline(demands, links, memory.peak_bytes(plan, tile, backward))


def _output_bytes(tile: Problem) -> int:
    return tile.batch * tile.query_tokens * tile.heads * tile.value_dim * tile.itemsize


def _sharded(tile: Problem, side: Side, shards: int) -> Problem:
    """The same call with both sides sharded, and so padded."""
    tokens = math.ceil(tile.tokens(side) / shards)
    if side is Side.QUERY:
        return replace(tile, devices=shards, query_tokens=tokens)
    return replace(tile, devices=shards, key_tokens=tokens)


def _busiest_tile(tile: Problem, side: Side, shards: int) -> density.TileDensity | None:
    """The share of its tile that the mask leaves to the device with the most work."""
    problem = _sharded(tile, side, shards)
    if problem.layout != "contiguous":  # A single query is too few for the layout.
        problem = problem.padded_to_even()
    if (found := density.of(problem)) is None:
        return None
    by_device = found.fractions.mean(1 if side is Side.QUERY else 2)
    return density.TileDensity(tile, by_device.max(1)[:, None, None])


def _collective(size: int, links: Links) -> list[StepDemand]:
    """An all-gather of an array of ``size`` bytes, as NCCL's hierarchical one loads the links:
    each byte enters a group once, and then goes round inside it."""
    order = Grouping(links.topology, links.devices).order
    grid = Grid(tuple(order.tolist()), links.topology.group_size)
    inside, between = grid.inside, grid.between
    traffic: list[tuple[np.ndarray, int]] = [
        (between.rotation(1), size * (between.size - 1) // grid.devices),
        (inside.rotation(1), size * (inside.size - 1) // inside.size),
    ]
    return [StepDemand(0.0, [each], 0.0) for each in traffic if each[1]]
