"""TASP: several rings at once, each of which carries its own chunk of the keys.

One ring uses only one of the links out of each device. These rings are Hamiltonian cycles that
share no arc (no directed link), so together they use them all.
"""

import functools
import random
from itertools import pairwise

import numpy as np

from charm_jax.plans.plan import Cut, Pieces, Span, Step, Tile, fetch
from charm_jax.schedules.grid import Level, Stage

# A step has a transfer for each cycle, so the program grows with cycles × devices.
MOST_CYCLES = 31

Cycle = list[int]


def tasp(level: Level, key_tokens: int) -> Stage:
    """Cuts each key shard into a chunk for each cycle, and sends every chunk round its own.

    This must be the outermost stage, since only a shard at home can be cut.
    """
    routes = []
    for cycle in cycles(level.size)[:key_tokens]:
        previous = np.empty(level.size, int)
        previous[cycle] = np.roll(cycle, 1)
        routes.append(level.senders(previous))

    def stage(queries: Pieces, keys: Pieces) -> list[Step]:
        (shard,) = keys
        chunks = tuple(shard.view(Cut(Span(i, i + 1, len(routes)))) for i in range(len(routes)))
        steps = []
        for _ in range(level.size - 1):
            chunks = tuple(
                chunk.fetched_from(route, relayed=True)
                for chunk, route in zip(chunks, routes, strict=True)
            )
            steps.append(Step((Tile(queries, keys),), fetch(chunks)))
            keys = chunks
        return [*steps, Step((Tile(queries, keys),))]

    return stage


@functools.cache
def cycles(size: int) -> list[Cycle]:
    """Directed Hamiltonian cycles that share no arc: ``size - 1`` of them, up to `MOST_CYCLES`.

    Sizes 4 and 6 have no such set, and get one fewer.
    """
    if size <= 2:
        return [list(range(size))]
    if size % 2:
        return _walecki(size)[:MOST_CYCLES]
    # Splice the last vertex into each cycle of the others, at arcs that share no end.
    smaller, last = _walecki(size - 1), size - 1
    if size in (4, 6) or size - 1 > MOST_CYCLES:
        middle = (size - 1) // 2
        both_ways = [[*cycle[: middle + 1], last, *cycle[middle + 1 :]] for cycle in smaller[::2]]
        return [way for cycle in both_ways for way in (cycle, cycle[::-1])][:MOST_CYCLES]
    # If those arcs form a path, it closes through the last vertex into one more cycle.
    cycle_of = {arc: i for i, cycle in enumerate(smaller) for arc in pairwise([*cycle, cycle[0]])}
    path = _path_through_every_cycle(cycle_of, last)
    for tail, head in pairwise(path):
        cycle = smaller[cycle_of[tail, head]]
        cycle.insert(cycle.index(tail) + 1, last)
    return [*smaller, [*path, last]]


def _walecki(size: int) -> list[Cycle]:
    """Walecki's cycles, for an odd size. One vertex is a hub, and the rest lie on a circle. A cycle
    leaves the hub and zigzags across the circle; the others are its rotations and their reverses.
    """
    rim = size - 1
    zigzag = [(i + 1) // 2 * (1 if i % 2 else -1) for i in range(rim)]
    rotated = [[rim] + [(vertex + turn) % rim for vertex in zigzag] for turn in range(rim // 2)]
    return [way for cycle in rotated for way in (cycle, cycle[::-1])]


def _path_through_every_cycle(cycle_of: dict[tuple[int, int], int], vertices: int) -> list[int]:
    """A Hamiltonian path with one arc from each cycle, by a seeded local search."""
    draw = random.Random(0).random  # The one method whose stream Python keeps across versions.

    def cycles_met(path: list[int]) -> int:
        return len({cycle_of[arc] for arc in pairwise(path)})

    path = list(range(vertices))
    met = cycles_met(path)
    while met < vertices - 1:
        a, b, c = sorted(int(draw() * (vertices + 1)) for _ in range(3))
        candidate = path[:a] + path[b:c] + path[a:b] + path[c:]
        candidate_met = cycles_met(candidate)
        if candidate_met >= met or draw() < 0.002 ** (met - candidate_met):
            path, met = candidate, candidate_met
    return path
