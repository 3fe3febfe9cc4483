"""Joins the matched patterns of a program into chains, and runs a chain as a pipeline."""

import collections
import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from cais_jax.graph import patterns, row_ops
from cais_jax.graph.ordering import Ordering
from cais_jax.graph.patterns import GatherPattern, Pattern, ScatterPattern
from cais_jax.graph.program import Group, Node, NotFusible, Program, Value
from cais_jax.graph.row_ops import RowOps
from cais_jax.matmuls import arguments, pipeline
from cais_jax.matmuls.modes.table import Mode
from cais_jax.matmuls.options import Arrays, MatmulOptions
from cais_jax.matmuls.step import StepOptions, run_step
from cais_jax.switch.settings import Switch

# How many gathers one scatter is tried with. Each attempt walks all the operations between the two.
MAX_JOIN_ATTEMPTS = 4


class FuseOptions(NamedTuple):
    mode: Mode
    switch: Switch | None
    tiles: int | None
    partial_dtype: jnp.dtype | None


@dataclasses.dataclass(frozen=True)
class Chain:
    """Operations that run as one: a scatter, a gather, or both with row-wise ones in the middle."""

    scatter: ScatterPattern | None = None
    gather: GatherPattern | None = None
    middle: RowOps | None = None
    why_separate: str | None = None  # Why a gather is not joined to the scatter before it.

    @property
    def patterns(self) -> list[Pattern]:
        return [pattern for pattern in (self.scatter, self.gather) if pattern]

    @property
    def nodes(self) -> Group:
        between = (each.node for each in self.middle.operations) if self.middle else ()
        return (*(node for pattern in self.patterns for node in pattern.nodes), *between)

    def tiles(self, settings: FuseOptions) -> int:
        """The number of bands into which its rows are cut."""
        if not (self.scatter and self.middle):
            return 1
        count = self.scatter.output.aval.shape[self.middle.axes[self.scatter.output]]
        return arguments.tile_count(settings.tiles, settings.mode, count)


def find(program: Program) -> tuple[list[Chain | Node], dict[Node, str]]:
    """Groups a program's operations into chains.

    Returns the chains and the remaining operations, in an order in which they can run; and the
    reason for each collective that is in no chain.
    """
    search, left = _Search(program), {}
    # A matmul can fuse with only one collective. Scatters claim theirs first, then gathers of
    # activations, and then gathers of weights.
    scatters = [node for node in program.nodes if node.name == "reduce_scatter"]
    gathers = [node for node in program.nodes if node.name == "all_gather"]
    gathers.sort(key=lambda each: _activations_first(program, each))
    for node in scatters + gathers:
        try:
            if node.name == "reduce_scatter":
                search.add(Chain(scatter=patterns.match_scatter(program, node)))
            else:
                search.add(Chain(gather=patterns.match_gather(program, node, search.chain_of)))
        except NotFusible as reason:
            left[node] = str(reason)
    latest = _latest_scatters(program, {node for node in scatters if node not in left})
    for node in gathers:
        if node not in left and node in latest:
            search.join(node, latest)
    return [search.chain_of.get(unit[0], unit[0]) for unit in search.ordering.units()], left


class _Search:
    """The chains found so far."""

    def __init__(self, program: Program) -> None:
        self.program, self.ordering = program, Ordering(program)
        self.chain_of: dict[Node, Chain] = {}
        self.tries: collections.Counter[Node] = collections.Counter()

    def add(self, chain: Chain) -> None:
        """Records a chain. It runs as one operation, so none of its inputs may depend on it."""
        dots = (dot for pattern in chain.patterns for dot in pattern.dots)
        weights = {self.program.producer.get(dot.weight) for dot in dots}
        if not (weights.isdisjoint(chain.nodes) and self.ordering.merge(chain.nodes)):
            raise NotFusible("one of its weights or side inputs depends on its own result")
        self.chain_of.update(dict.fromkeys(chain.nodes, chain))

    def join(self, gather: Node, latest: dict[Node, Node]) -> None:
        """Joins a gather's chain to that of the latest scatter before it, or records why not."""
        scatter = latest[gather]
        first, last = self.chain_of[scatter], self.chain_of[gather]
        if first.gather:
            return
        assert first.scatter is not None and last.gather is not None
        try:
            self.tries[scatter] += 1
            if self.tries[scatter] > MAX_JOIN_ATTEMPTS:
                raise NotFusible(
                    f"{MAX_JOIN_ATTEMPTS} other gathers could not be joined to that sum"
                )
            between = self.program.ancestors(
                gather.inputs,
                within=lambda node: node is not scatter and latest.get(node) is scatter,
            )
            nodes = sorted(between, key=self.program.position.__getitem__)
            middle = _middle(nodes, first.scatter, last.gather)
            if any(node in self.chain_of for node in nodes):
                raise NotFusible("what lies between them belongs to another chain")
            self.add(Chain(first.scatter, last.gather, middle))
        except NotFusible as reason:
            separate = dataclasses.replace(last, why_separate=str(reason))
            self.chain_of.update(dict.fromkeys(last.nodes, separate))


def _latest_scatters(program: Program, scatters: set[Node]) -> dict[Node, Node]:
    """Maps each operation to the last of ``scatters`` that it depends on, or that it is."""
    latest: dict[Node, Node] = {}
    for node in program.nodes:
        sources = (program.producer[x] for x in node.inputs if x in program.producer)
        found = [node] if node in scatters else [latest[x] for x in sources if x in latest]
        if found:
            latest[node] = max(found, key=program.position.__getitem__)
    return latest


def _activations_first(program: Program, gather: Node) -> tuple[int, bool]:
    """A sort key for gathers. Activations have more axes than weights, or are left operands."""
    (gathered,) = gather.outputs
    on_left = all(reader.inputs[0] is gathered for reader in program.readers[gathered])
    return -gathered.aval.ndim, not on_left


def _middle(nodes: list[Node], scatter: ScatterPattern, gather: GatherPattern) -> RowOps:
    """Checks that ``nodes`` carry the scattered rows to the gather without mixing them."""
    middle = row_ops.analyse(
        nodes, {scatter.output: scatter.collective.params["scatter_dimension"]}
    )
    if middle.axes.get(gather.input) != gather.collective.params["all_gather_dimension"]:
        raise NotFusible("the gather is not along the rows that were scattered")
    if len({(x.axis_name, x.axis, x.varying, x.precision) for x in (scatter, gather)}) > 1:
        raise NotFusible("the two differ in their axes or precision")
    return middle


def run(program: Program, chain: Chain, settings: FuseOptions, values: dict[Value, Array]) -> None:
    """Runs a chain, and adds to ``values`` the results that the rest of the program reads."""
    scatter, gather, middle = chain.scatter, chain.gather, chain.middle
    options = _step_options(chain, settings)
    operands = scatter.operands(values) if scatter else None
    ws = gather.weights(values) if gather else ()
    if not (scatter and gather and middle and operands):
        shard = gather.shard(values[gather.input]) if gather else None
        total, products = run_step(options, operands, shard, ws)
        if scatter and total is not None:
            values[scatter.output] = scatter.result(total)
        values.update(gather.results(products) if gather else ())
        return

    bands, nodes = pipeline.Bands(chain.tiles(settings)), set(chain.nodes)
    made = [scatter.output, *(x for each in middle.operations for x in each.node.outputs)]
    kept = [value for value in made if program.escapes(value, nodes)]

    def between(band: int, total: Array) -> tuple[Array, Arrays]:
        own = collections.ChainMap({scatter.output: scatter.result(total)}, values)
        middle.run(own, lambda x, axis: bands.cut(x, axis)[band])
        return gather.shard(own[gather.input]), tuple(own[value] for value in kept)

    products, parts = pipeline.run(options, bands, operands, between, ws)
    values.update(gather.results(products))
    for value, each in zip(kept, parts, strict=True):
        values[value] = bands.join(each, middle.axes[value]) if value in middle.axes else each[0]


def _step_options(chain: Chain, settings: FuseOptions) -> StepOptions:
    """Without ``partial_dtype``, each pass sends its sums in the dtype that plain JAX would."""
    scatter, gather, pattern = chain.scatter, chain.gather, chain.patterns[0]

    def sending(dtype: jnp.dtype | None) -> MatmulOptions:
        mode, switch, _, told = settings
        dtype = dtype if told is None else told
        return MatmulOptions(
            pattern.axis_name, pattern.axis, mode, switch, pattern.precision, dtype
        )

    total = scatter.output.aval.dtype if scatter else None
    return StepOptions(
        forward=sending(total),
        backward=sending(gather.dtype if gather else None),
        total=total,
        total_cotangent=scatter.cotangent_dtype if scatter else None,
        products=gather.product_dtypes if gather else (),
    )
