"""Plays one plan: each step's transfers fly, in one launch, behind its tiles."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from charm_jax._base import overlap, packing, performance
from charm_jax.executor import buffers, tokens
from charm_jax.executor.buffers import Index, Tree, Window
from charm_jax.executor.dense import Dense
from charm_jax.executor.job import Context, Job, Operands
from charm_jax.executor.outlook import Outlook, Store, is_view, store_of, whole_store
from charm_jax.executor.views import join_views
from charm_jax.kernels.interface import Cotangent, Rules, TileArrays
from charm_jax.plans.plan import (
    NOBODY,
    Piece,
    Plan,
    Side,
    Step,
    Tile,
    Transfer,
    pairs,
    route,
)

Results = TypeVar("Results")  # What a piece gathers: a partial output, or gradients.


class Data(NamedTuple):
    """What a fetch carries."""

    arrays: tuple[Array, ...]  # (query,) or (key, value)
    mask_data: tuple[Array, ...]
    cotangent: Cotangent | None = None


class Message(NamedTuple):
    payload: object
    sender: np.ndarray
    deliver: Callable[[Any], None]


class Taken(NamedTuple, Generic[Results]):
    """What a kernel is given for one side of its tile."""

    carry: Results | None
    arrival: Results | None
    last: bool


class Run(ABC, Generic[Results]):
    """The buffers of one pass. Subclasses say what a tile gives and how results add up."""

    merged_by_kernels: ClassVar[Side]  # The side whose arrivals wait for a kernel to read them.

    def __init__(
        self, job: Job, plan: Plan, operands: Operands, context: Context, queries: Data
    ) -> None:
        self.job, self.plan, self.operands, self.context = job, plan, operands, context
        self.device: Index = lax.axis_index(job.axis_name) if plan.devices > 1 else 0
        in_order = job.shards == 1 and context.offset is None
        self.rules = replace(job.rules, in_order=in_order, runs=tokens.short_runs(job))
        self.scales = None
        if operands.scale is not None:
            # The scale's own gradient is read from dQ, which a factor of zero would erase.
            self.scales = jnp.stack(
                [operands.scale, jnp.where(operands.scale == 0, 1, operands.scale)]
            )
        arrays = {"bias": operands.bias, "mask": context.mask}
        self.dense = {
            name: Dense(x, job.sizes, self.device) for name, x in arrays.items() if x is not None
        }
        # Each of these is keyed on a piece, or on its side for the shard at home.
        self.data: dict[Store, Data] = {
            Side.QUERY: queries,
            Side.KEY: Data((operands.key, operands.value), context.visibility.key_data),
        }
        self.results: dict[Store, Results] = {}
        self.of_views: dict[Piece, Results] = {}  # Results of views of the shards at home.
        self.waiting: dict[Store, Results] = {}  # Results that have arrived, for the next kernel.
        self.outlook = Outlook(plan)
        self.leaving: dict[Piece, Results] = {}  # Results whose return has begun.
        self.arrived: dict[Hashable, list[Any]] = {}  # Parts of unfinished transfers; dense strips.
        self.unsharded: dict[str, Any] = {}  # Sums that belong to no piece, by their operand.
        self.mail: list[Message] = []  # For the next launch.

    @abstractmethod
    def compute(self, tile: Tile, arrays: TileArrays, rules: Rules, queries: Data) -> None:
        """Runs the kernel, and stores its results with `give`."""

    @abstractmethod
    def combine(self, total: Results | None, results: Results) -> Results:
        """Adds results, which may be in the inputs' dtype, to a float32 total."""

    @abstractmethod
    def nothing(self, side: Side) -> Results:
        """A home shard's results before any tile."""

    def received(self, results: Results, transfer: Transfer) -> Results:
        return results

    def play(self) -> None:
        if reason := self.job.why_exposed(self.plan):
            performance.warn(reason)
        steps = [*self.plan.steps, Step()]  # A dense gradient may need one more.
        last_read = {store_of(piece): 0 for piece in self.plan.last_read}
        for piece, index in self.plan.last_read.items():
            last_read[store_of(piece)] = max(last_read[store_of(piece)], index)
        for index, step in enumerate(steps):
            with jax.named_scope(f"step_{index}"):
                self._post(index, step, steps[index + 1].tiles if index + 1 < len(steps) else ())
                self._step(step, [key for key, last in last_read.items() if last == index])

    def _step(self, step: Step, spent: list[Store]) -> None:
        mail, self.mail = self.mail, []
        if mail:
            live, put_back = self._live([message.payload for message in mail])
            payloads = put_back(overlap.fence(live))
            routes = [pairs(message.sender) for message in mail]
            arrive = packing.start_permutes(payloads, routes, self.job.axis_name)
        for tile in step.tiles:
            self._tile(tile)
        for key in spent:
            del self.data[key]
        if mail:
            live, put_back = self._live([])
            payloads, live = arrive(live)
            put_back(live)
            for message, payload in zip(mail, payloads, strict=True):
                message.deliver(payload)

    def _live(self, payloads: list[Any]) -> tuple[list[Array], Callable[[list[Array]], list[Any]]]:
        """Every live buffer, once, for a fence: otherwise XLA runs ahead, and memory grows with
        it. The function stores the fenced buffers in their place, and gives the payloads."""
        stores: list[dict[Any, Any]] = [self.data, self.results, self.of_views, self.waiting]
        stores += [self.leaving, self.arrived, self.unsharded]
        leaves, tree = jax.tree.flatten((payloads, [list(store.values()) for store in stores]))
        distinct = {id(leaf): leaf for leaf in leaves}

        def put_back(arrays: list[Array]) -> list[Any]:
            fenced = dict(zip(distinct, arrays, strict=True))
            payloads, contents = jax.tree.unflatten(tree, [fenced[id(leaf)] for leaf in leaves])
            for store, values in zip(stores, contents, strict=True):
                store.update(zip(list(store), values, strict=True))
            return payloads

        return list(distinct.values()), put_back

    def _post(self, index: int, step: Step, next_tiles: tuple[Tile, ...]) -> None:
        for transfer in step.fetches:
            self._send(transfer, self._read(transfer.source), self._fetched)
        for transfer in step.returns:
            if transfer.part.start == 0:
                self.leaving[transfer.source] = self._for_travel(transfer)
            self._send(transfer, self.leaving[transfer.source], partial(self._returned, index))
            if transfer.part.stop == transfer.part.of:
                del self.leaving[transfer.source]
        for tile in next_tiles:
            for name, dense in self.dense.items():
                for strip in dense.strips(tile):
                    if strip.piece is not None:
                        deliver = partial(self._collect, (name, tile))
                        self.mail.append(
                            Message(strip.read(dense.array), strip.piece.owner, deliver)
                        )

    def _for_travel(self, transfer: Transfer) -> Results:
        results = self.results.pop(transfer.source)
        return results if transfer.running else self._rounded(results)

    def _rounded(self, results: Results) -> Results:
        dtype = self.operands.query.dtype
        return jax.tree.map(lambda x: x.astype(dtype) if x.ndim == 4 else x, results)

    def _send(
        self, transfer: Transfer, whole: Tree, finish: Callable[[Transfer, Tree], None]
    ) -> None:
        size = buffers.tokens(whole)
        start, stop = transfer.part.bounds(size)
        if start == stop:
            return
        key = transfer.source, transfer.target

        def deliver(part: Tree) -> None:
            self._collect(key, part)
            if stop == size:
                finish(transfer, buffers.join(self.arrived.pop(key)))

        sender = transfer.sender
        if not overlap.is_mesh_axis(self.job.axis_name):  # vmap takes only whole permutations.
            sender = route(transfer.source, transfer.target)
        self.mail.append(Message(buffers.part(whole, transfer.part), sender, deliver))

    def _collect(self, key: Hashable, part: object) -> None:
        self.arrived.setdefault(key, []).append(part)

    def _fetched(self, transfer: Transfer, data: Data) -> None:
        self.data[transfer.target] = data

    def _returned(self, index: int, transfer: Transfer, results: Results) -> None:
        piece, results = transfer.target, self.received(results, transfer)
        may_wait = piece.side is self.merged_by_kernels and store_of(piece) not in self.waiting
        if may_wait and self.outlook.has_tile_soon(piece, index):
            self.waiting[store_of(piece)] = results
        else:
            self._add(piece, results)

    def _tile(self, tile: Tile) -> None:
        window = self.window(tile.queries[0])
        queries, keys = (buffers.join([self._read(p) for p in tile.pieces(side)]) for side in Side)
        rows, columns = (
            tokens.describe(self.job, self.context, pieces, data.mask_data, window, self.device)
            for pieces, data in ((tile.queries, queries), (tile.keys, keys))
        )
        (query,), (key, value), slopes = queries.arrays, keys.arrays, self.operands.slopes
        slopes = None if slopes is None else window.take(slopes, heads=0)
        dense: dict[str, Any] = {name: self._dense_block(name, tile) for name in self.dense}
        mask, bias, heads = self.context.visibility, self.operands.bias_function, self.context.heads
        arrays = TileArrays(query, key, value, rows, columns, slopes, **dense)._replace(
            scales=self.scales,
            row_data=tuple(window.take(x, batch=0) for x in mask.row_data),
            tables=mask.tables,
            heads=None if heads is None else window.take(heads, heads=0),
            bias_tables=() if bias is None else bias.tables,
        )
        rules = self.rules
        if self.job.choice.row.needs_placings:
            rules = replace(rules, placings=partial(tokens.placings, self.job, tile))
            if self.job.shards > 1:
                arrays = arrays._replace(placing=lax.axis_index(self.job.axis_name))
        self.compute(tile, arrays, rules, queries)

    def _dense_block(self, name: str, tile: Tile) -> Array:
        dense, arrived = self.dense[name], iter(self.arrived.pop((name, tile), ()))
        strips = dense.strips(tile)
        return jnp.concatenate(
            [next(arrived) if strip.piece else strip.read(dense.array) for strip in strips], axis=2
        )

    def window(self, piece: Piece) -> Window:
        return Window.of(piece.cut, piece.slice, self.device, self.job.sizes.batch)

    def _read(self, piece: Piece) -> Data:
        data = self.data[store_of(piece)]
        return self.window(piece).read(data) if is_view(piece) else data

    def total(self, side: Side) -> Results:
        """The home shard's results, once the plan has been played."""
        whole = self.results.get(side)
        views = {view: found for view, found in self.of_views.items() if view.side is side}
        if not views:
            return self.nothing(side) if whole is None else whole
        if whole is None:  # Nothing is left to add, so they are joined in the smaller dtype.
            views = {view: self._rounded(found) for view, found in views.items()}
        joined = join_views(views, self.nothing(side), self.device)
        return joined if whole is None else self.combine(whole, joined)

    def _add(self, piece: Piece, results: Results) -> None:
        if not is_view(piece):
            key = store_of(piece)
            self.results[key] = self.combine(self.results.get(key), results)
        elif piece in self.of_views:
            self.of_views[piece] = self.combine(self.of_views[piece], results)
        else:
            self.of_views[piece] = results

    def take(self, tile: Tile, side: Side) -> Taken[Results]:
        """The running total, where the kernel can add to it in place. `give` puts it back."""
        store = whole_store(tile.pieces(side))
        if store is None:
            return Taken(None, None, last=False)
        rounds = self.operands.query.dtype.itemsize == 2 and self.outlook.finishes(tile, side)
        return Taken(self.results.pop(store, None), self.waiting.pop(store, None), rounds)

    def give(self, tile: Tile, side: Side, results: Results) -> None:
        pieces = tile.pieces(side)
        if (store := whole_store(pieces)) is not None:
            self.results[store] = results
            return
        whole = self.job.sizes.tokens(side)
        parts = buffers.split(results, [piece.cut.chunk.size(whole) for piece in pieces])
        for piece, part in zip(pieces, parts, strict=True):
            self._add(piece, part)

    def is_receiver(self, transfer: Transfer) -> Index:
        return buffers.pick(transfer.sender != NOBODY, self.device)
