"""Which schedules ``"auto"`` considers. The list shortens as plans grow costly to play."""

import math
from collections.abc import Sequence

from charm_jax.cluster.topology import Topology
from charm_jax.planner.problem import Problem
from charm_jax.plans.plan import Side

EXHAUSTIVE_DEVICES = 32  # Up to here, every named schedule is tried,
TASP_DEVICES = 8  # but for TASP, whose plan grows with the square of the device count.
ALIASES = {"keys/ring": "double_ring", "queries/remerge": "charm", "slices/slices": "all_to_all"}


def candidates(problem: Problem, topology: Topology, inside_moves: Sequence[str]) -> list[str]:
    """In order of preference among equals."""
    devices, inside = problem.devices, topology.group_size
    groups, slices = devices // inside, problem.batch * problem.kv_heads
    names = ["charm", "all_to_all", "all_gather"]
    if devices <= EXHAUSTIVE_DEVICES:
        names += ["ring", "double_ring", "remerge", "merge"]
    if devices <= TASP_DEVICES:
        names += ["tasp"]
    names += [f"{between}/{move}" for between in ("keys", "queries") for move in inside_moves]
    if math.gcd(groups, slices) > 1:
        names += [f"slices/{move}" for move in inside_moves]
    if math.gcd(inside, slices) > 1:
        names += ["keys/slices", "queries/slices"]
    return list(dict.fromkeys(ALIASES.get(name, name) for name in names + _blocks(problem, inside)))


def _blocks(problem: Problem, inside: int) -> list[str]:
    """The block that sends least in all, and the one that sends least between groups."""
    query, key = (problem.tokens(side) * problem.data_bytes(side, False) for side in Side)
    devices, sides = problem.devices, {"q": 2 * query, "k": key}
    traffic = {}
    for near in (size for size in range(2, devices) if devices % size == 0):
        far = devices // near
        for a, b in ("qk", "kq"):
            everywhere = (far - 1) * sides[a] + (near - 1) * sides[b]
            within = (max(inside // near, 1) - 1) * sides[a] + (min(near, inside) - 1) * sides[b]
            traffic[f"{far}{a}{near}{b}"] = everywhere, everywhere - within
    least = min(traffic, key=traffic.__getitem__, default=None)
    least_between = min(traffic, key=lambda name: traffic[name][::-1], default=None)
    return [name for name in (least, least_between) if name]
