"""Matches the two fusible patterns: matmuls into a ``psum_scatter``, and out of an ``all_gather``.

Casts, and reshapes of the leading axes, may stand between a matmul and its collective.
"""

import dataclasses
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from cais_jax.graph.program import Group, Node, NotFusible, Program, Value
from cais_jax.matmuls.contraction import Contraction
from cais_jax.matmuls.local import ScatterOperands
from cais_jax.matmuls.options import Arrays, DTypes
from charm_jax._base import compat
from charm_jax._base.compat import equations
from charm_jax._base.overlap import axis_tuple, is_mesh_axis

Values = Mapping[Value, Array]
CASTS = ("convert_element_type", "pvary")


class Dot(NamedTuple):
    """A matched ``dot_general``, whose operands are told apart as activations (rows) and weight."""

    node: Node
    contraction: Contraction
    # Whether reshapes of the leading axes stand between it and the collective.
    reshaped: bool

    @property
    def rows(self) -> Value:
        return self.node.inputs[not self.contraction.rows_first]

    @property
    def weight(self) -> Value:
        return self.node.inputs[self.contraction.rows_first]


@dataclasses.dataclass(frozen=True)
class Pattern:
    """A collective with the matmuls that it is fused with.

    Attributes:
        nodes: Every operation that the fused matmul replaces, casts and reshapes included.
        axis: The gathered or scattered axis, once the activations are reshaped to ``[..., K]``.
        varying: The mesh axes over which the results vary, for ``check_vma``.
    """

    collective: Node
    dots: tuple[Dot, ...]
    nodes: Group
    axis: int
    varying: frozenset[str]

    @property
    def axis_name(self) -> tuple[str, ...]:
        return axis_tuple(self.collective.params["axis_name"])

    @property
    def precision(self) -> lax.PrecisionLike:
        return self.dots[0].node.params["precision"]

    def weights(self, values: Values) -> Arrays:
        ws = tuple(dot.contraction.matrix(values[dot.weight]) for dot in self.dots)
        return compat.vary(ws, self.varying)


@dataclasses.dataclass(frozen=True)
class ScatterPattern(Pattern):
    """``psum_scatter`` of a matmul, or of a sum of them."""

    @property
    def output(self) -> Value:
        return self.collective.outputs[0]

    @property
    def cotangent_dtype(self) -> jnp.dtype:
        """The dtype in which to gather the cotangent: the matmuls' own, if it is the narrower."""
        first, *others = {dot.node.outputs[0].aval.dtype for dot in self.dots}
        own = self.output.aval.dtype
        return first if not others and _widens(first, own) else own

    def operands(self, values: Values) -> ScatterOperands:
        xs = [dot.contraction.rows(values[dot.rows]) for dot in self.dots]
        if self.dots[0].reshaped:
            leading = self.collective.inputs[0].aval.shape[:-1]
            xs = [x.reshape(*leading, x.shape[-1]) for x in xs]
        return ScatterOperands(compat.vary(tuple(xs), self.varying), self.weights(values))

    def result(self, total: Array) -> Array:
        dot = self.dots[0]
        return dot.contraction.result(total, dot.weight.aval.shape)


@dataclasses.dataclass(frozen=True)
class GatherPattern(Pattern):
    """``all_gather``, and the matmuls that read it."""

    roundings: DTypes  # Lossy casts between the gather and the matmuls, to do before the gather.

    @property
    def input(self) -> Value:
        return self.collective.inputs[0]

    @property
    def dtype(self) -> jnp.dtype:
        return (self.input.aval.dtype, *self.roundings)[-1]

    @property
    def product_dtypes(self) -> DTypes:
        return tuple(dot.node.outputs[0].aval.dtype for dot in self.dots)

    def shard(self, x: Array) -> Array:
        for dtype in self.roundings:
            x = x.astype(dtype)
        dot = self.dots[0]
        return compat.vary(x if dot.reshaped else dot.contraction.rows(x), self.varying)

    def results(self, products: Arrays) -> Iterator[tuple[Value, Array]]:
        for dot, product in zip(self.dots, products, strict=True):
            (output,) = dot.node.outputs
            result = dot.contraction.result(product, dot.weight.aval.shape)
            yield output, result.reshape(output.aval.shape)


def match_scatter(program: Program, node: Node) -> ScatterPattern:
    """Walks back from a ``psum_scatter`` to the matmuls that it sums, or raises `NotFusible`."""
    _check_collective(node)
    nodes, found = [node], []
    wire = node.inputs[0].aval.dtype
    pending = [(node.inputs[0], False)]
    while pending:
        value, reshaped = pending.pop()
        source = program.producer.get(value)
        if source is None:
            raise NotFusible("it sums an argument of the function or loop around it, not a matmul")
        if source.name == "dot_general":
            found.append((source, reshaped))
        elif _commutes_with_collective(source) and _rounds_beyond(source, wire):
            raise NotFusible(
                f"it sums a product that is first rounded to {source.outputs[0].aval.dtype},"
                " which the fused sum would not do"
            )
        elif _commutes_with_collective(source) or _adds_like_shapes(source):
            pending += ((x, reshaped or source.name == "reshape") for x in source.inputs[::-1])
        else:
            raise NotFusible(
                f"it sums the result of {source}, not of a matmul; do that after the sum"
            )
        if len(program.readers[value]) > 1 or program.is_output(value):
            raise NotFusible("the unsummed product is used elsewhere too")
        nodes.append(source)
    dimension, dots, axes = node.params["scatter_dimension"], [], set()
    for source, reshaped in found:
        on_left = source.inputs[0].aval.ndim - len(source.params["dimension_numbers"][0][0])
        first = reshaped or dimension < on_left
        dots.append(_dot(source, first, reshaped))
        axes.add(dimension if first else dimension - on_left)
        if reshaped and dimension == node.inputs[0].aval.ndim - 1:
            raise NotFusible("it scatters the features of a reshaped product; scatter its rows")
    _check_alike(dots, [(d.reshaped, len(d.contraction.free_axes(d.rows.aval.ndim))) for d in dots])
    _check_alike(dots, [dot.contraction.rows_first for dot in dots])
    varying = equations.varying_axes_of(node.outputs[0].aval)
    return ScatterPattern(node, tuple(dots), tuple(nodes), axes.pop(), varying)


def match_gather(program: Program, node: Node, taken: Collection[Node]) -> GatherPattern:
    """Walks from an ``all_gather`` to the matmuls that read it, or raises `NotFusible`.

    ``taken`` has the operations that other patterns have claimed.
    """
    _check_collective(node)
    dimension, (gathered,) = node.params["all_gather_dimension"], node.outputs
    if dimension == gathered.aval.ndim - 1:
        raise NotFusible("it gathers the last axis, which holds features or a weight's columns")
    nodes, dots, paths = [node], [], []
    pending: list[tuple[Value, DTypes, bool]] = [(gathered, (gathered.aval.dtype,), False)]
    for value, dtypes, reshaped in pending:
        if program.is_output(value):
            raise NotFusible("the gathered rows leave the function or loop around it")
        for reader in program.readers[value]:
            if reader.name == "dot_general":
                dots.append(_dot(reader, reader.inputs[0] is value, reshaped))
                paths.append(dtypes[1:])
            elif _commutes_with_collective(reader):
                dtype = reader.outputs[0].aval.dtype
                rounded = dtypes if _widens(dtypes[-1], dtype) else (*dtypes, dtype)
                pending.append((reader.outputs[0], rounded, reshaped or reader.name == "reshape"))
            else:
                raise NotFusible(f"{reader} reads the gathered rows; apply it before the gather")
            nodes.append(reader)
    if any(not dot.reshaped and dimension in dot.contraction.of_rows for dot in dots):
        raise NotFusible("a matmul contracts the gathered axis, as it does a weight's under FSDP")
    if len(set(nodes)) < len(nodes):
        raise NotFusible("a matmul multiplies the gathered rows by themselves")
    if any(each in taken for each in nodes):
        raise NotFusible("its matmul is fused with another collective")
    rank = gathered.aval.ndim
    contracted = [(rank - 1,) if dot.reshaped else dot.contraction.of_rows for dot in dots]
    varying = [equations.varying_axes_of(dot.node.outputs[0].aval) for dot in dots]
    _check_alike(dots, list(zip(contracted, varying, paths, strict=True)))
    if paths[0] and paths[0][-1].itemsize > gathered.aval.dtype.itemsize:
        raise NotFusible(
            f"its rows pass through 8 bits, and would have to travel as {paths[0][-1]}"
        )
    axis = dimension - sum(each < dimension for each in contracted[0])
    return GatherPattern(node, tuple(dots), tuple(nodes), axis, varying[0], paths[0])


def _check_collective(node: Node) -> None:
    if not is_mesh_axis(node.params["axis_name"]):
        raise NotFusible("its axis is a vmap's, not a shard_map's")
    if node.params["axis_index_groups"] is not None:
        raise NotFusible("it has axis_index_groups; give the groups a mesh axis of their own")
    if not node.params["tiled"]:
        raise NotFusible("it is not tiled; pass tiled=True")


def _dot(node: Node, rows_first: bool, reshaped: bool) -> Dot:
    (left, right), (batch, _) = node.params["dimension_numbers"]
    avals = [value.aval for value in (*node.inputs, *node.outputs)]
    if batch or not left:
        raise NotFusible("its matmul has batch axes, or contracts none")
    if not all(jnp.issubdtype(a.dtype, jnp.floating) and a.dtype.itemsize > 1 for a in avals):
        raise NotFusible("its matmul is not of floats of 16 bits or more")
    if unmapped := jax.tree.leaves([tuple(aval.sharding.spec) for aval in avals]):
        raise NotFusible(
            f"its matmul is sharded over {unmapped[0]!r}; map that axis in the shard_map"
        )
    if reshaped and not (rows_first and (*left, avals[1].ndim) == (avals[0].ndim - 1, 2)):
        raise NotFusible("a reshape stands between it and a matmul that is not [..., K] @ [K, F]")
    sides = (left, right) if rows_first else (right, left)
    return Dot(node, Contraction(tuple(sides[0]), tuple(sides[1]), rows_first), reshaped)


def _check_alike(dots: list[Dot], traits: list) -> None:
    precisions = [dot.node.params["precision"] for dot in dots]
    if len(set(zip(traits, precisions, strict=True))) > 1:
        raise NotFusible("its matmuls differ in their axes, dtypes or precision")


def _commutes_with_collective(node: Node) -> bool:
    """Whether ``node`` is a cast or a reshape that can move to the collective's other side."""
    if node.name not in (*CASTS, "reshape"):
        return False
    before, after = node.inputs[0].aval, node.outputs[0].aval
    if node.name == "reshape":
        return node.params["dimensions"] is None and before.shape[-1:] == after.shape[-1:]
    return all(jnp.issubdtype(aval.dtype, jnp.floating) for aval in (before, after))


def _rounds_beyond(node: Node, wire: jnp.dtype) -> bool:
    """Whether a cast loses more than a fused sum does, which rounds each term only to ``wire``."""
    before, after = node.inputs[0].aval.dtype, node.outputs[0].aval.dtype
    return not _widens(before, after) and (after.itemsize == 1 or not _widens(wire, after))


def _adds_like_shapes(node: Node) -> bool:
    return node.name in ("add", "add_any") and len({x.aval.shape for x in node.inputs}) == 1


def _widens(narrow: jnp.dtype, wide: jnp.dtype) -> bool:
    return narrow == wide or 1 < narrow.itemsize < wide.itemsize
