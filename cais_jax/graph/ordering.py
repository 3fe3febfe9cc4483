"""Keeps a program's operations topologically sorted while groups of them merge into units."""

import collections
import dataclasses
import heapq
from collections.abc import Callable

from cais_jax.graph.program import Group, Node, Program
from charm_jax._base.compat import equations


@dataclasses.dataclass(eq=False)
class _Unit:
    """Operations that run as one. Every unit that it needs has a lower ``rank``."""

    nodes: Group
    written: int  # The place of its first operation in the program.
    rank: int


class Ordering:
    """At first every operation is a unit of its own.

    A merge looks only at the units ranked between its first member and its last, and ranks only
    those anew, as in Pearce and Kelly's dynamic topological sort. A chain within one layer thus
    costs the same however many layers there are.
    """

    def __init__(self, program: Program) -> None:
        self._unit = {node: _Unit((node,), i, i) for i, node in enumerate(program.nodes)}
        self._needs: dict[Node, list[Node]] = {}
        self._feeds: dict[Node, list[Node]] = {node: [] for node in program.nodes}
        last_effect: list[Node] = []
        for node in program.nodes:
            self._needs[node] = [program.producer[x] for x in node.inputs if x in program.producer]
            if equations.has_side_effects(node.equation):
                self._needs[node] += last_effect
                last_effect = [node]
            for needed in self._needs[node]:
                self._feeds[needed].append(node)

    def merge(self, group: Group) -> bool:
        """Merges ``group`` into one unit, or returns False if that would make a cycle."""
        members = {self._unit[node] for node in group}
        first, last = (extreme(unit.rank for unit in members) for extreme in (min, max))
        before = self._reached(members, self._needs, lambda unit: unit.rank > first)
        after = self._reached(members, self._feeds, lambda unit: unit.rank < last)
        if not before.isdisjoint(after):
            return False
        ranks = sorted(unit.rank for unit in (*before, *members, *after))
        merged = _Unit(group, min(unit.written for unit in members), ranks[len(before)])
        for units, free in ((before, ranks), (after, ranks[len(ranks) - len(after) :])):
            for unit, rank in zip(sorted(units, key=lambda unit: unit.rank), free, strict=False):
                unit.rank = rank
        self._unit.update(dict.fromkeys(group, merged))
        return True

    def units(self) -> list[Group]:
        """The units in topological order, as near to the program's written order as possible."""
        units = {unit.written: unit for unit in self._unit.values()}
        waits = collections.Counter(
            later for unit in units.values() for later in self._neighbours(unit, self._feeds)
        )
        ready = sorted(position for position, unit in units.items() if not waits[unit])
        ordered = []
        while ready:
            unit = units[heapq.heappop(ready)]
            ordered.append(unit.nodes)
            for later in self._neighbours(unit, self._feeds):
                waits[later] -= 1
                if not waits[later]:
                    heapq.heappush(ready, later.written)
        return ordered

    def _neighbours(self, unit: _Unit, edges: dict[Node, list[Node]]) -> set[_Unit]:
        return {self._unit[other] for node in unit.nodes for other in edges[node]} - {unit}

    def _reached(
        self, start: set[_Unit], edges: dict[Node, list[Node]], within: Callable[[_Unit], bool]
    ) -> set[_Unit]:
        """The other units that paths from ``start`` reach without leaving ``within``."""
        pending = list(start)
        found = set(pending)
        while pending:
            new = [
                x for x in self._neighbours(pending.pop(), edges) if x not in found and within(x)
            ]
            found.update(new)
            pending += new
        return found.difference(start)
