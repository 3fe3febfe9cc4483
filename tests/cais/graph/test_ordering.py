"""The incremental order against a topological sort from scratch, on random graphs."""

import graphlib
import random
from types import SimpleNamespace

from cais_jax.graph.ordering import Ordering
from cais_jax.graph.program import Node, Value


def random_program(pick, size):
    program = SimpleNamespace(nodes=[], producer={})
    for place in range(size):
        inputs = pick.sample(list(program.producer), min(place, pick.randrange(3)))
        node = Node(SimpleNamespace(effects=()), tuple(inputs), (Value(None),))
        program.nodes.append(node)
        program.producer[node.outputs[0]] = node
    return program


def needs(program, unit_of):
    found = {unit: set() for unit in unit_of.values()}
    for node, unit in unit_of.items():
        found[unit] |= {unit_of[program.producer[x]] for x in node.inputs} - {unit}
    return found


def test_a_merge_is_refused_exactly_if_it_makes_a_cycle():
    outcomes = set()
    for pick in map(random.Random, range(100)):
        program = random_program(pick, 24)
        ordering, unit_of = Ordering(program), {node: (node,) for node in program.nodes}
        for _ in range(20):
            group = sum(dict.fromkeys(unit_of[x] for x in pick.sample(program.nodes, 2)), ())
            merged = unit_of | dict.fromkeys(group, group)
            try:
                graphlib.TopologicalSorter(needs(program, merged)).prepare()
                unit_of = merged
            except graphlib.CycleError:
                pass
            outcomes.add(unit_of is merged)
            assert ordering.merge(group) == (unit_of is merged)
        order, graph = ordering.units(), needs(program, unit_of)
        assert len(order) == len(graph)
        assert all(graph[unit] <= set(order[:place]) for place, unit in enumerate(order))
    assert outcomes == {False, True}
