"""Which schedules ``"auto"`` considers. With many devices the list is shorter, since large plans
take long to simulate."""

import math
from collections.abc import Sequence

from charm_jax.cluster.topology import Topology
from charm_jax.planner.problem import Problem
from charm_jax.plans.plan import Side
from charm_jax.schedules import NAMED

EXHAUSTIVE_DEVICES = 32  # Up to this many devices, every named schedule is tried.
TASP_DEVICES = 8  # TASP's own limit, since its plan grows with the square of the device count.
# Compositions that have a name of their own.
ALIASES = {"keys/ring": "double_ring", "queries/remerge": "charm", "slices/slices": "all_to_all"}


def candidates(problem: Problem, topology: Topology, inside_moves: Sequence[str]) -> list[str]:
    """The names of the schedules to estimate. Of two that cost the same, the earlier is chosen.

    ``inside_moves`` are the second halves to try in compositions, as the ``ring`` of
    ``"keys/ring"``.
    """
    devices, inside = problem.devices, topology.group_size
    groups, slices = devices // inside, problem.batch * problem.kv_heads
    names = ["charm", "all_to_all", "all_gather"]
    if devices <= EXHAUSTIVE_DEVICES:
        preferred = ["ring", "double_ring", "remerge", "merge"]
        names += [*preferred, *(n for n in NAMED if n != "tasp" or devices <= TASP_DEVICES)]
    # Only a window makes the transfers of "halo", which nothing hides, small.
    names = ["halo"] * (problem.window is not None) + [name for name in names if name != "halo"]
    names += [f"{between}/{move}" for between in ("keys", "queries") for move in inside_moves]
    if math.gcd(groups, slices) > 1:
        names += [f"slices/{move}" for move in inside_moves]
    if math.gcd(inside, slices) > 1:
        names += ["keys/slices", "queries/slices"]
    return list(dict.fromkeys(ALIASES.get(name, name) for name in names + _blocks(problem, inside)))


def _blocks(problem: Problem, inside: int) -> list[str]:
    """The names of two Mesh-Attention blocks, such as ``"4q8k"``: the one that sends least in all,
    and the one that sends least between groups of ``inside`` devices."""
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
