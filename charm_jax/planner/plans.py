"""From a schedule's name to the plans that run: built, pruned by the mask, and given returns."""

import functools
from dataclasses import dataclass

from charm_jax import schedules
from charm_jax.cluster.topology import Grouping, Topology
from charm_jax.planner.problem import Problem
from charm_jax.plans.halo import cut_to_halos
from charm_jax.plans.plan import Plan
from charm_jax.plans.prune import prune
from charm_jax.plans.transpose import transpose, with_outputs
from charm_jax.schedules import Schedule
from charm_jax.schedules.grid import Grid

# Two devices that send to each other between groups stay on one rail of the network. Schedules
# route around such swaps only where `Topology.swap_slowdown` is above this.
SLOW_SWAP = 1.2


@functools.lru_cache(maxsize=2)  # For the two passes; a large cluster's plans are large.
def _fetches_and_tiles(name: str, problem: Problem, topology: Topology) -> Plan:
    order, mask = Grouping(topology, problem.devices).order, problem.safe_mask
    grid = Grid(
        tuple(order.tolist()),
        topology.group_size,
        slices=problem.batch * problem.kv_heads,
        key_tokens=problem.key_tokens,
        may_swap=(mask.left is None and mask.is_window) or problem.layout != "contiguous",
        slow_swaps=topology.swap_slowdown > SLOW_SWAP,
        group_heads=problem.heads // problem.kv_heads,
    )
    plan = schedules.build(name, grid)
    if mask.hides:
        plan = prune(plan, problem.visible_pairs(mask) > 0)
    return plan if (window := problem.window) is None else cut_to_halos(plan, window)


def forward_plan(name: str, problem: Problem, topology: Topology) -> Plan:
    return with_outputs(_fetches_and_tiles(name, problem, topology))


def backward_plan(name: str, problem: Problem, topology: Topology) -> Plan:
    return transpose(_fetches_and_tiles(name, problem, topology))


@dataclass(frozen=True)
class CallPlans:
    """The forward and backward plans of a call, each built when it is asked for. If the schedule
    rebalances, ``problem`` is in the new layout."""

    schedule: Schedule
    problem: Problem
    topology: Topology

    def forward(self) -> Plan:
        return forward_plan(self.schedule.forward, self.problem, self.topology)

    def backward(self) -> Plan:
        return backward_plan(self.schedule.backward, self.problem, self.topology)
