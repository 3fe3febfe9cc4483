"""Finds the chains of a program, and runs one."""

import collections
import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from cais_jax.graph import ends, rows
from cais_jax.graph.ends import End, Gather, Scatter
from cais_jax.graph.ordering import Ordering
from cais_jax.graph.program import Group, Node, Program, Unfit, Value
from cais_jax.graph.rows import RowWise
from cais_jax.matmuls import arguments, pipeline
from cais_jax.matmuls.modes.table import Mode
from cais_jax.matmuls.options import Arrays, MatmulOptions
from cais_jax.matmuls.step import StepOptions, run_step
from cais_jax.switch.settings import Switch

# The gathers that a scatter is tried with. Each try reads all that lies between the two.
MOST_TRIES = 4


class Settings(NamedTuple):
    mode: Mode
    switch: Switch | None
    tiles: int | None
    partial_dtype: jnp.dtype | None


@dataclasses.dataclass(frozen=True)
class Chain:
    """Both ends with what lies between them, or one end alone."""

    scatter: Scatter | None = None
    gather: Gather | None = None
    middle: RowWise | None = None
    apart: str | None = None  # Why a gather is not joined to the scatter before it.

    @property
    def ends(self) -> list[End]:
        return [end for end in (self.scatter, self.gather) if end]

    @property
    def nodes(self) -> Group:
        between = (each.node for each in self.middle.operations) if self.middle else ()
        return (*(node for end in self.ends for node in end.nodes), *between)

    def tiles(self, settings: Settings) -> int:
        if not (self.scatter and self.middle):
            return 1
        count = self.scatter.output.aval.shape[self.middle.axes[self.scatter.output]]
        return arguments.tile_count(settings.tiles, settings.mode, count)


def find(program: Program) -> tuple[list[Chain | Node], dict[Node, str]]:
    """The chains and the other operations in an order to run them, and for each collective that is
    in no chain, why."""
    search, left = _Search(program), {}
    # A matmul between two collectives goes to the scatter, or else to the gather of activations.
    scatters = [node for node in program.nodes if node.name == "reduce_scatter"]
    gathers = [node for node in program.nodes if node.name == "all_gather"]
    gathers.sort(key=lambda each: _is_weight(program, each))
    for node in scatters + gathers:
        try:
            if node.name == "reduce_scatter":
                search.add(Chain(scatter=ends.scatter_at(program, node)))
            else:
                search.add(Chain(gather=ends.gather_at(program, node, search.chain_of)))
        except Unfit as reason:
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
        """A chain runs as one operation, so all that it reads has to exist before it starts."""
        weights = {self.program.producer.get(dot.weight) for end in chain.ends for dot in end.dots}
        if not (weights.isdisjoint(chain.nodes) and self.ordering.merge(chain.nodes)):
            raise Unfit("one of its weights or side inputs depends on its own result")
        self.chain_of.update(dict.fromkeys(chain.nodes, chain))

    def join(self, gather: Node, latest: dict[Node, Node]) -> None:
        """Joins a gather to the latest scatter that it depends on, if it can."""
        scatter = latest[gather]
        first, last = self.chain_of[scatter], self.chain_of[gather]
        if first.gather:
            return
        assert first.scatter is not None and last.gather is not None
        try:
            self.tries[scatter] += 1
            if self.tries[scatter] > MOST_TRIES:
                raise Unfit(f"{MOST_TRIES} other gathers could not be joined to that sum")
            between = self.program.ancestors(
                gather.inputs,
                within=lambda node: node is not scatter and latest.get(node) is scatter,
            )
            nodes = sorted(between, key=self.program.place.__getitem__)
            middle = _middle(nodes, first.scatter, last.gather)
            if any(node in self.chain_of for node in nodes):
                raise Unfit("what lies between them belongs to another chain")
            self.add(Chain(first.scatter, last.gather, middle))
        except Unfit as reason:
            apart = dataclasses.replace(last, apart=str(reason))
            self.chain_of.update(dict.fromkeys(last.nodes, apart))


def _latest_scatters(program: Program, scatters: set[Node]) -> dict[Node, Node]:
    """For each operation that is or depends on one of ``scatters``, the last of those."""
    latest: dict[Node, Node] = {}
    for node in program.nodes:
        sources = (program.producer[x] for x in node.inputs if x in program.producer)
        found = [node] if node in scatters else [latest[x] for x in sources if x in latest]
        if found:
            latest[node] = max(found, key=program.place.__getitem__)
    return latest


def _is_weight(program: Program, gather: Node) -> tuple[int, bool]:
    """Sorts activations first: they have more axes than weights do, or stand on the left."""
    (gathered,) = gather.outputs
    on_left = all(reader.inputs[0] is gathered for reader in program.readers[gathered])
    return -gathered.aval.ndim, not on_left


def _middle(nodes: list[Node], scatter: Scatter, gather: Gather) -> RowWise:
    middle = rows.analyse(nodes, {scatter.output: scatter.collective.params["scatter_dimension"]})
    if middle.axes.get(gather.input) != gather.collective.params["all_gather_dimension"]:
        raise Unfit("the gather is not along the rows that were scattered")
    if (
        len({(end.axis_name, end.axis, end.varying, end.precision) for end in (scatter, gather)})
        > 1
    ):
        raise Unfit("the two differ in their axes or precision")
    return middle


def run(program: Program, chain: Chain, settings: Settings, values: dict[Value, Array]) -> None:
    """Adds to ``values`` those of the chain's results that the rest of the program reads."""
    scatter, gather, middle = chain.scatter, chain.gather, chain.middle
    options = _options(chain, settings)
    terms, ws = scatter.terms(values) if scatter else None, gather.weights(values) if gather else ()
    if not (scatter and gather and middle and terms):
        shard = gather.shard(values[gather.input]) if gather else None
        total, products = run_step(options, terms, shard, ws)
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

    products, parts = pipeline.run(options, bands, terms, between, ws)
    values.update(gather.results(products))
    for value, each in zip(kept, parts, strict=True):
        values[value] = bands.join(each, middle.axes[value]) if value in middle.axes else each[0]


def _options(chain: Chain, settings: Settings) -> StepOptions:
    """Unless told, sums travel in the dtype in which the program or its transpose sends them."""
    scatter, gather, end = chain.scatter, chain.gather, chain.ends[0]

    def sending(dtype: jnp.dtype | None) -> MatmulOptions:
        mode, switch, _, told = settings
        dtype = dtype if told is None else told
        return MatmulOptions(end.axis_name, end.axis, mode, switch, end.precision, dtype)

    total = scatter.output.aval.dtype if scatter else None
    return StepOptions(
        forward=sending(total),
        backward=sending(gather.dtype if gather else None),
        total=total,
        total_cotangent=scatter.cotangent_dtype if scatter else None,
        products=gather.product_dtypes if gather else (),
    )
