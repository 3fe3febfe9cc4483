"""Recognises row-wise operations, and runs them on one band of the rows.

An operation is row-wise if each row of its results depends only on the same row of its inputs, as
in a norm, a bias or a residual add. `analyse` tracks which axis of each array holds the rows.
`RowOps.run` then evaluates the same equations on arrays that have fewer rows.
"""

import dataclasses
import math
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from cais_jax.graph.program import Node, NotFusible, Program, Value, equations_within
from charm_jax._base.compat import equations
from charm_jax._base.compat.equations import AnyJaxpr

# The axis of an array that holds the rows; None for one without rows, which serves every band.
Axis = int | None
# (an array with all the rows, their axis) -> the band that is being computed
TakeBand = Callable[[Array, int], Array]
_Pair = tuple[list[Array], list[Array]]

_ELEMENTWISE = """abs acos acosh add add_any and asin asinh atan atan2 atanh cbrt ceil clamp
    convert_element_type copy cos cosh digamma div eq erf erf_inv erfc exp exp2 expm1 floor ge gt
    integer_pow is_finite le lgamma log log1p logistic lt max min mul name ne neg nextafter not or
    pow psum psum_invariant pvary reduce_precision rem round rsqrt select_n sign sin sinh sqrt
    square stop_gradient sub tan tanh xor"""
ELEMENTWISE = frozenset(_ELEMENTWISE.split())
# The parameter that lists the axes which an operation removes, or along which it works.
REMOVES = {"squeeze": "dimensions", "argmax": "axes", "argmin": "axes"} | {
    f"reduce_{kind}": "axes" for kind in ("sum", "max", "min", "prod", "and", "or")
}
ALONG = {"concatenate": "dimension", "split": "axis", "rev": "dimensions", "cumsum": "axis"}
# The parameter that spells out a shape, and so the number of rows.
SHAPES = {"broadcast_in_dim": "shape", "reshape": "new_sizes", "slice": "limit_indices"}
CALLS = {"custom_jvp_call": "call_jaxpr", "remat2": "jaxpr", "checkpoint": "jaxpr"}
KNOWN = ELEMENTWISE.union(REMOVES, ALONG, SHAPES, CALLS, ("transpose", "dot_general", "jit"))


class Operation(NamedTuple):
    """A node, with the row axis of each input and output, and its body if it is a call."""

    node: Node
    inputs: tuple[Axis, ...]
    outputs: tuple[Axis, ...]
    body: "CallBody | None" = None


@dataclasses.dataclass(frozen=True)
class RowOps:
    """A sequence of row-wise operations, in the order in which they run."""

    operations: tuple[Operation, ...]
    axes: Mapping[Value, int]  # The row axis of each value that is computed band by band.

    def run(self, values: MutableMapping[Value, Array], take_band: TakeBand) -> None:
        """Adds each operation's results to ``values``."""
        for operation in self.operations:
            node = operation.node
            operands = [
                values[x] if axis is None or x in self.axes else take_band(values[x], axis)
                for x, axis in zip(node.inputs, operation.inputs, strict=True)
            ]
            values.update(zip(node.outputs, _apply(operation, operands, take_band), strict=True))


class CallBody(NamedTuple):
    """The row-wise body of a ``custom_jvp`` or a ``checkpoint``."""

    program: Program
    rows: RowOps

    @property
    def outputs(self) -> tuple[Axis, ...]:
        return tuple(map(self.rows.axes.get, self.program.outputs))

    def __call__(self, take_band: TakeBand, *operands: Array) -> list[Array]:
        values = self.program.constants | dict(zip(self.program.inputs, operands, strict=True))
        self.rows.run(values, take_band)
        return [values[x] for x in self.program.outputs]


def analyse(nodes: Sequence[Node], given: Mapping[Value, int]) -> RowOps:
    """Propagates the ``given`` row axes through ``nodes``, or raises `NotFusible`."""
    axes, operations = dict(given), []
    for node in nodes:
        inputs = tuple(map(axes.get, node.inputs))
        if all(axis is None for axis in inputs):
            operation = Operation(node, inputs, (None,) * len(node.outputs))
        elif node.name in CALLS and not equations.has_side_effects(node.equation):
            body = _body(node.params[CALLS[node.name]], inputs)
            operation = Operation(node, inputs, body.outputs, body)
        elif found := _propagate_row_axis(node, inputs):
            operation = Operation(node, found[0], (found[1],) * len(node.outputs))
        else:
            raise NotFusible(f"{node} is not known to keep the rows apart")
        operations.append(operation)
        pairs = zip(node.outputs, operation.outputs, strict=True)
        axes.update((value, axis) for value, axis in pairs if axis is not None)
    return RowOps(tuple(operations), axes)


def may_be_row_wise(jaxpr: AnyJaxpr) -> bool:
    return all(equation.primitive.name in KNOWN for equation in equations_within(jaxpr))


def _body(jaxpr: AnyJaxpr, inputs: Sequence[Axis]) -> CallBody:
    program = Program(jaxpr, may_be_row_wise)
    given = {x: axis for x, axis in zip(program.inputs, inputs, strict=True) if axis is not None}
    return CallBody(program, analyse(program.nodes, given))


def _propagate_row_axis(
    node: Node, inputs: tuple[Axis, ...]
) -> tuple[tuple[Axis, ...], int] | None:
    """The row axis of each input of ``node``, and of its results. None if it is not row-wise."""
    name, params = node.name, node.params
    position, axis = next((i, axis) for i, axis in enumerate(inputs) if axis is not None)
    shape = node.inputs[position].aval.shape
    if set(inputs) - {None, axis}:
        return None
    elementwise = name in ELEMENTWISE and [x.aval.ndim for x in node.outputs] == [len(shape)]
    if elementwise or (name in ALONG and axis not in _listed(params[ALONG[name]])):
        # An input that is broadcast along the rows serves every band whole.
        full = (x.aval.shape[axis : axis + 1] == (shape[axis],) for x in node.inputs)
        return tuple(axis if each else None for each in full), axis
    if name in REMOVES and axis not in params[REMOVES[name]]:
        return inputs, axis - sum(other < axis for other in params[REMOVES[name]])
    if name == "broadcast_in_dim":
        return inputs, params["broadcast_dimensions"][axis]
    if name == "transpose":
        return inputs, params["permutation"].index(axis)
    if name == "slice" and node.outputs[0].aval.shape[axis] == shape[axis]:
        return inputs, axis
    if name == "reshape" and params["dimensions"] is None:
        new, wanted = params["new_sizes"], (math.prod(shape[:axis]), shape[axis])
        same = (i for i, size in enumerate(new) if (math.prod(new[:i]), size) == wanted)
        return next(((inputs, i) for i in same), None)
    if name == "dot_general" and inputs[1] is None:
        (contracted, _), (batch, _) = params["dimension_numbers"]
        if not batch and axis not in contracted:
            return inputs, axis - sum(other < axis for other in contracted)
    return None


def _listed(axes: int | Sequence[int]) -> Sequence[int]:
    return axes if isinstance(axes, Sequence) else (axes,)


def _apply(operation: Operation, operands: list[Array], take_band: TakeBand) -> Sequence[Array]:
    """Evaluates one operation on a band, correcting any shape that its parameters spell out."""
    node, body = operation.node, operation.body
    pairs = zip(node.inputs, operands, strict=True)
    if all(axis is None for axis in operation.inputs) or all(
        value.aval.shape == jnp.shape(x) for value, x in pairs
    ):
        return equations.bind(node.equation, operands)
    if body and node.name == "custom_jvp_call":
        return _with_custom_jvp(operation, body, take_band)(*operands)
    if body:
        # `prevent_cse` may have a flag for each operand, so those keep their number and order.
        options = {name: node.params[name] for name in ("prevent_cse", "policy")}
        return jax.checkpoint(lambda *xs: body(take_band, *xs), **options)(*operands)
    changes: dict[str, Any] = {}
    if node.name in SHAPES:
        shape, (before,), (after,) = list(node.params[SHAPES[node.name]]), *operation[1:3]
        assert before is not None and after is not None
        shape[after] = operands[0].shape[before]
        changes[SHAPES[node.name]] = tuple(shape)
    return equations.bind(node.equation, operands, **changes)


def _with_custom_jvp(
    operation: Operation, body: CallBody, take_band: TakeBand
) -> Callable[..., list[Array]]:
    """Rebuilds a ``custom_jvp`` for one band.

    Its rule may close over the full shapes, so it is traced for all the rows and then analysed and
    run on the band like any other row-wise code.
    """
    node = operation.node
    avals = [value.aval for value in node.inputs]
    first = node.params["num_consts"]
    moving = [i for i in range(first, len(avals)) if jnp.issubdtype(avals[i].dtype, jnp.inexact)]
    function = jax.custom_jvp(lambda *operands: body(take_band, *operands))

    def whole_rule(primals: list[Array], tangents: list[Array]) -> _Pair:
        def call(*moved: Array) -> list[Array]:
            changed = dict(enumerate(primals)) | dict(zip(moving, moved, strict=True))
            return equations.bind(node.equation, list(changed.values()))

        return jax.jvp(call, [primals[i] for i in moving], tangents)

    @function.defjvp
    def rule(primals: Sequence[Array], tangents: Sequence[Array]) -> _Pair:
        jaxpr = jax.make_jaxpr(whole_rule)(avals, [avals[i] for i in moving])
        try:
            banded = _body(jaxpr, (*operation.inputs, *(operation.inputs[i] for i in moving)))
            pairs = list(zip(banded.outputs, operation.outputs * 2, strict=True))
            if any(found not in (None, wanted) for found, wanted in pairs):
                raise NotFusible("it moves the rows")
        except NotFusible as reason:
            raise ValueError(
                f"the custom_jvp at {equations.source_line(node.equation)} has a rule that can't"
                f" run on a band of rows ({reason}); pass tiles=1"
            ) from None
        results = banded(take_band, *primals, *(tangents[i] for i in moving))
        results = [
            take_band(x, wanted) if found is None and wanted is not None else x
            for x, (found, wanted) in zip(results, pairs, strict=True)
        ]
        return results[: len(node.outputs)], results[len(node.outputs) :]

    return function
