"""A jaxpr as a graph of operations, which can be searched, grouped and run."""

import collections
import dataclasses
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from typing import Any

from jax.extend import core

from charm_jax._base.compat import equations
from charm_jax._base.compat.equations import AnyJaxpr


class NotFusible(Exception):
    """Part of a program can't be fused. The message is the reason, for the report."""


@dataclasses.dataclass(frozen=True, eq=False)
class Value:
    """An array in the graph. It compares by identity."""

    aval: Any


@dataclasses.dataclass(frozen=True, eq=False)
class Node:
    """One equation of the jaxpr, with its operands and results."""

    equation: core.JaxprEqn
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]

    @property
    def name(self) -> str:
        return self.equation.primitive.name

    @property
    def params(self) -> dict[str, Any]:
        return self.equation.params

    def __str__(self) -> str:
        return str(self.params["name"]) if self.name == "jit" else self.name


Group = tuple[Node, ...]


class Program:
    """A jaxpr's dataflow graph: its ``nodes`` in order, and each value's producer and readers.

    Calls of ``jit`` are inlined where ``inline`` says so. Dead operations are dropped, and equal
    gathers of one array become one.
    """

    def __init__(self, jaxpr: AnyJaxpr, inline: Callable[[AnyJaxpr], bool]) -> None:
        self.constants: dict[Value, Any] = {}
        self.producer: dict[Value, Node] = {}
        self.nodes: list[Node] = []
        self._inline = inline
        self._gathers: dict[object, tuple[Value, ...]] = {}
        self.inputs = tuple(Value(x.aval) for x in equations.opened(jaxpr)[0].invars)
        self.outputs = self._read(jaxpr, self.inputs, None)
        self._returned = frozenset(self.outputs)
        live = self.ancestors(self.outputs, also=filter(_has_side_effects, self.nodes))
        self.nodes = [node for node in self.nodes if node in live]
        self.position = {node: i for i, node in enumerate(self.nodes)}
        self.readers: dict[Value, list[Node]] = collections.defaultdict(list)
        for node in self.nodes:
            for value in node.inputs:
                self.readers[value].append(node)

    def ancestors(
        self,
        values: Iterable[Value],
        also: Iterable[Node] = (),
        within: Callable[[Node], bool] = lambda node: True,
    ) -> set[Node]:
        """The nodes of ``also``, and all that they or ``values`` depend on.

        The search stops at any node for which ``within`` is false.
        """
        found: set[Node] = set()
        pending = [*also, *(self.producer[value] for value in values if value in self.producer)]
        while pending:
            if (node := pending.pop()) not in found and within(node):
                found.add(node)
                pending += (self.producer[x] for x in node.inputs if x in self.producer)
        return found

    def is_output(self, value: Value) -> bool:
        return value in self._returned

    def escapes(self, value: Value, group: Container[Node]) -> bool:
        """Whether anything outside ``group`` reads ``value``."""
        return self.is_output(value) or any(node not in group for node in self.readers[value])

    def _read(
        self, jaxpr: AnyJaxpr, inputs: Sequence[Value], call: core.JaxprEqn | None
    ) -> tuple[Value, ...]:
        jaxpr, constants = equations.opened(jaxpr)
        values = dict(zip(jaxpr.invars, inputs, strict=True))
        for variable, constant in zip(jaxpr.constvars, constants, strict=True):
            values[variable] = self._constant(variable.aval, constant)

        def read(atom: Any) -> Value:
            literal = isinstance(atom, core.Literal)
            return self._constant(atom.aval, atom.val) if literal else values[atom]

        for equation in jaxpr.eqns:
            equation = equation if call is None else equations.inlined(equation, call)
            operands = tuple(map(read, equation.invars))
            if equation.primitive.name == "jit" and self._inline(equation.params["jaxpr"]):
                results = self._read(equation.params["jaxpr"], operands, equation)
            else:
                results = self._add(equation, operands)
            values.update(zip(equation.outvars, results, strict=True))
        return tuple(map(read, jaxpr.outvars))

    def _constant(self, aval: Any, constant: Any) -> Value:
        value = Value(aval)
        self.constants[value] = constant
        return value

    def _add(self, equation: core.JaxprEqn, operands: tuple[Value, ...]) -> tuple[Value, ...]:
        node = Node(equation, operands, tuple(Value(x.aval) for x in equation.outvars))
        if node.name == "all_gather":
            key = self._origin(operands[0]), repr(sorted(node.params.items()))
            if key in self._gathers:
                return self._gathers[key]
            self._gathers[key] = node.outputs
        self.nodes.append(node)
        self.producer.update(dict.fromkeys(node.outputs, node))
        return node.outputs

    def _origin(self, value: Value) -> object:
        """A key that is the same for equal casts of one value, such as Q, K and V each make."""
        node = self.producer.get(value)
        if node is None or node.name not in ("convert_element_type", "pvary"):
            return value
        return self._origin(node.inputs[0]), value.aval


def equations_within(jaxpr: AnyJaxpr) -> Iterator[core.JaxprEqn]:
    """Every equation of ``jaxpr``, and of the jaxprs nested in it."""
    for equation in jaxpr.eqns:
        yield equation
        for inner in core.jaxprs_in_params(equation.params):
            yield from equations_within(inner)


def _has_side_effects(node: Node) -> bool:
    return equations.has_side_effects(node.equation)
