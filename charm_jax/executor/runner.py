"""Runs one plan, for one pass. The plan's loop is unrolled at trace time, and each step is:

1. Queue the step's sends. A *fetch* sends a piece's inputs to the device that will need them, and a
   *return* sends a piece's results (a partial output, or gradients) back towards their owner.
2. Pass every live buffer through an optimization barrier, and start all those ``ppermute``s
   together.
3. Call the kernel on the step's tiles, which read only what arrived in earlier steps.
4. Wait for the permutes, behind a second such barrier, and file what
   came.

So the transfers overlap the tiles, and XLA can't run ahead and hold more buffers than the plan
counts.
"""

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
from charm_jax.executor.buffers import Index, ShardSlice, Tree
from charm_jax.executor.dense import DenseOperand
from charm_jax.executor.job import Context, Job, Operands
from charm_jax.executor.liveness import Liveness, Store, is_view, store_of
from charm_jax.executor.views import join_views
from charm_jax.kernels.interface import Cotangent, KernelConfig, TileArrays
from charm_jax.plans.joins import Buffer, Joined, Joins, Message
from charm_jax.plans.plan import (
    NOBODY,
    Piece,
    Pieces,
    Plan,
    Side,
    Step,
    Tile,
    Transfer,
    ppermute_pairs,
    route,
)

Results = TypeVar("Results")  # What tiles compute for a piece: a partial output, or gradients.


class PieceData(NamedTuple):
    """The inputs of a piece's tokens, which a fetch carries."""

    arrays: tuple[Array, ...]  # (query,) or (key, value)
    mask_data: tuple[Array, ...]  # what the mask reads of each token, such as its segment id
    cotangent: Cotangent | None = None  # with queries, in the backward pass


class Send(NamedTuple):
    """One queued ``ppermute``."""

    payload: object
    sender: np.ndarray  # device d receives from ``sender[d]``
    deliver: Callable[[Any], None]  # files what was received


class Accumulators(NamedTuple, Generic[Results]):
    """The earlier results that a kernel merges its own into, for one side of its tile."""

    carry: Results | None  # this device's running total, which the kernel updates in place
    arrival: Results | None  # another device's results, not merged yet
    last: bool  # Whether nothing will be added later, so that the kernel may round to 16 bits.


class PlanRunner(ABC, Generic[Results]):
    """Holds a pass's live buffers while it is traced. A subclass says how the kernel is called, and
    how results add up."""

    # The side whose returned results the next kernel merges as it runs, which saves XLA a pass.
    merged_by_kernels: ClassVar[Side]

    def __init__(
        self, job: Job, plan: Plan, operands: Operands, context: Context, queries: PieceData
    ) -> None:
        self.job, self.plan, self.operands, self.context = job, plan, operands, context
        self.device: Index = lax.axis_index(job.axis_name) if plan.devices > 1 else 0
        in_order = job.shards == 1 and context.offset is None  # Positions are then 0, 1, 2, ...
        self.config = replace(job.config, in_order=in_order, runs=tokens.short_runs(job))
        self.needs_static_positions = job.choice.entry.needs_static_positions
        self.scales = None
        if operands.scale is not None:
            # The scale's own gradient is read from dQ, which a factor of zero would erase.
            self.scales = jnp.stack(
                [operands.scale, jnp.where(operands.scale == 0, 1, operands.scale)]
            )
        arrays = {"bias": operands.bias, "mask": context.mask}
        self.dense = {
            name: DenseOperand(x, job.sizes, self.device)
            for name, x in arrays.items()
            if x is not None
        }
        # Buffers are keyed on their piece or pieces, and this device's own shards on their side.
        self.data: dict[Store, PieceData] = {
            Side.QUERY: queries,
            Side.KEY: PieceData((operands.key, operands.value), context.visibility.key_data),
        }
        self.results: dict[Store, Results] = {}  # Running totals.
        self.view_results: dict[Piece, Results] = {}  # Those of slices of this device's own shards.
        self.unmerged: dict[Store, Results] = {}  # Returned results, left for the next kernel.
        self.joins = Joins(plan)
        self.liveness = Liveness(plan, self.joins)
        self.leaving: dict[Buffer, Results] = {}  # Results that are being returned in parts.
        self.received_parts: dict[
            Hashable, list[Any]
        ] = {}  # Parts of unfinished transfers; dense strips.
        self.parameter_gradients: dict[str, Any] = {}  # Of a bias or ALiBi's slopes, by name.
        self.outbox: list[Send] = []  # What the next step will send.

    @abstractmethod
    def compute(
        self, tile: Tile, arrays: TileArrays, config: KernelConfig, queries: PieceData
    ) -> None:
        """Runs the kernel, and stores its results with `store_results`."""

    @abstractmethod
    def combine(self, total: Results | None, results: Results) -> Results:
        """Adds results, which may be in the inputs' dtype, to a float32 total."""

    @abstractmethod
    def empty_results(self, side: Side) -> Results:
        """The results of this device's own shard before any tile: no keys seen, or zero
        gradients."""

    def mend_unreceived(self, results: Results, transfer: Transfer) -> Results:
        """Mends returned results on the devices that nobody sent to, which get zeros."""
        return results

    def run(self) -> None:
        """Traces every step. `total` then has the results."""
        if reason := self.job.why_exposed(self.plan):
            performance.warn(reason)
        steps = [*self.plan.steps, Step()]  # A dense gradient may need one more.
        for index, step in enumerate(steps):
            with jax.named_scope(f"step_{index}"):
                if index < len(self.plan.steps):
                    self._queue_messages(index)
                self._queue_dense_rows(steps[index + 1].tiles if index + 1 < len(steps) else ())
                self._run_step(step, self.liveness.last_read_in(index))

    def _run_step(self, step: Step, dead: list[Store]) -> None:
        """``dead`` are the inputs that no later step reads."""
        outbox, self.outbox = self.outbox, []
        if outbox:
            live, put_back = self._live_buffers([send.payload for send in outbox])
            payloads = put_back(overlap.fence(live))
            routes = [ppermute_pairs(send.sender) for send in outbox]
            finish_permutes = packing.start_permutes(payloads, routes, self.job.axis_name)
        for tile in step.tiles:
            self._compute_tile(tile)
        for key in dead:
            del self.data[key]
        if outbox:
            live, put_back = self._live_buffers([])
            payloads, live = finish_permutes(live)
            put_back(live)
            for send, payload in zip(outbox, payloads, strict=True):
                send.deliver(payload)

    def _live_buffers(
        self, payloads: list[Any]
    ) -> tuple[list[Array], Callable[[list[Array]], list[Any]]]:
        """Lists every live array once, the ``payloads``' too, to be passed through a barrier. Also
        gives a function that takes the barrier's results, stores each in its array's place, and
        returns the payloads."""
        stores: list[dict[Any, Any]] = [self.data, self.results, self.view_results, self.unmerged]
        stores += [self.leaving, self.received_parts, self.parameter_gradients]
        leaves, tree = jax.tree.flatten((payloads, [list(store.values()) for store in stores]))
        distinct = {id(leaf): leaf for leaf in leaves}

        def put_back(arrays: list[Array]) -> list[Any]:
            fenced = dict(zip(distinct, arrays, strict=True))
            payloads, contents = jax.tree.unflatten(tree, [fenced[id(leaf)] for leaf in leaves])
            for store, values in zip(stores, contents, strict=True):
                store.update(zip(list(store), values, strict=True))
            return payloads

        return list(distinct.values()), put_back

    def _queue_messages(self, index: int) -> None:
        """The step's fetches and returns."""
        for message in self.joins.fetches[index]:
            self._send(message, self._read(message.source), self._on_fetch)
        for message in self.joins.returns[index]:
            source, part = message.source, message.transfer.part
            if part.start == 0:
                self.leaving[source] = self._results_to_return(message)
            self._send(message, self.leaving[source], partial(self._on_return, index))
            if part.stop == part.of:
                del self.leaving[source]

    def _queue_dense_rows(self, next_tiles: tuple[Tile, ...]) -> None:
        """The rows of a dense array that the next step needs."""
        for tile in next_tiles:
            for name, dense in self.dense.items():
                for strip in dense.strips(tile):
                    if strip.piece is not None:
                        deliver = partial(self._collect, (name, tile))
                        self.outbox.append(
                            Send(strip.read(dense.array), strip.piece.owner, deliver)
                        )

    def _results_to_return(self, message: Message) -> Results:
        if isinstance(message.source, Piece) and (joined := self.joins.of(message.source)):
            self._split_results(joined)
        results = self.results.pop(message.source)
        is_running_sum = message.transfer.is_running_sum
        return self.combine(None, results) if is_running_sum else self._rounded(results)

    def _split_results(self, joined: Joined) -> None:
        """Hands a joined buffer's results to its pieces, unless that has been done."""
        if (results := self.results.pop(joined, None)) is not None:
            is_final = self.joins.holds_whole_sums(joined)
            self._add_to_each(joined.pieces, self._rounded(results) if is_final else results)

    def _rounded(self, results: Results) -> Results:
        """Outputs and gradients go to the inputs' dtype. A log-sum-exp, of rank 3, stays
        float32."""
        dtype = self.operands.query.dtype
        return jax.tree.map(lambda x: x.astype(dtype) if x.ndim == 4 else x, results)

    def _send(self, message: Message, whole: Tree, finish: Callable[[Message, Tree], None]) -> None:
        """Queues the message's part of ``whole``. XLA can't keep a transfer in flight across
        steps, so a long one is cut into a part for each; ``finish`` is called on the whole once the
        last has arrived."""
        size, transfer = buffers.length(whole), message.transfer
        start, stop = transfer.part.bounds(size)
        if start == stop:
            return
        key = message.source, message.target

        def deliver(part: Tree) -> None:
            self._collect(key, part)
            if stop == size:
                finish(message, buffers.join(self.received_parts.pop(key)))

        sender = transfer.sender
        if not overlap.is_mesh_axis(self.job.axis_name):  # vmap takes only whole permutations.
            sender = route(transfer.source, transfer.target)
        self.outbox.append(Send(buffers.part(whole, transfer.part), sender, deliver))

    def _collect(self, key: Hashable, part: object) -> None:
        self.received_parts.setdefault(key, []).append(part)

    def _on_fetch(self, message: Message, data: PieceData) -> None:
        self.data[message.target] = data

    def _on_return(self, index: int, message: Message, results: Results) -> None:
        target, results = message.target, self.mend_unreceived(results, message.transfer)
        may_wait = target.side is self.merged_by_kernels and store_of(target) not in self.unmerged
        if may_wait and self.liveness.has_tile_soon(target, index):
            self.unmerged[store_of(target)] = results
        else:
            self._add(target, results)

    def _compute_tile(self, tile: Tile) -> None:
        """Joins the tile's pieces into the arrays that a kernel takes, and calls `compute`."""
        shard_slice = self.shard_slice(tile.queries[0])
        queries, keys = (self._read_all(tile.pieces(side)) for side in Side)
        rows, columns = (
            tokens.describe(
                self.job, self.context, pieces, data.mask_data, shard_slice, self.device
            )
            for pieces, data in ((tile.queries, queries), (tile.keys, keys))
        )
        (query,), (key, value), slopes = queries.arrays, keys.arrays, self.operands.slopes
        slopes = None if slopes is None else shard_slice.take(slopes, heads=0)
        dense: dict[str, Any] = {name: self._dense_block(name, tile) for name in self.dense}
        mask, bias, heads = self.context.visibility, self.operands.bias_function, self.context.heads
        arrays = TileArrays(query, key, value, rows, columns, slopes, **dense)._replace(
            scales=self.scales,
            row_data=tuple(shard_slice.take(x, batch=0) for x in mask.row_data),
            tables=mask.tables,
            block_tables=tuple(shard_slice.take(x, batch=0, heads=1) for x in mask.block_tables),
            heads=None if heads is None else shard_slice.take(heads, heads=0),
            bias_tables=() if bias is None else bias.tables,
        )
        config = self.config
        if config.mask.lookups:
            config = replace(config, spacing=tokens.spacing(self.job, tile))
        if self.needs_static_positions:
            config = replace(
                config,
                static_positions=partial(tokens.static_positions, self.job, tile),
                query_offset=self.job.query_offset,
            )
            if self.job.shards > 1:
                arrays = arrays._replace(device_index=lax.axis_index(self.job.axis_name))
        self.compute(tile, arrays, config, queries)

    def _dense_block(self, name: str, tile: Tile) -> Array:
        dense, received_parts = self.dense[name], iter(self.received_parts.pop((name, tile), ()))
        strips = dense.strips(tile)
        return jnp.concatenate(
            [next(received_parts) if strip.piece else strip.read(dense.array) for strip in strips],
            axis=2,
        )

    def shard_slice(self, piece: Piece) -> ShardSlice:
        return ShardSlice.of(piece.cut, piece.slice, self.device, self.job.sizes.batch)

    def _read_all(self, pieces: Pieces) -> PieceData:
        buffer = self.joins.buffer(pieces)
        return buffers.join(list(map(self._read, pieces))) if buffer is None else self._read(buffer)

    def _read(self, buffer: Buffer) -> PieceData:
        if isinstance(buffer, Joined):
            if buffer not in self.data:
                self.data[buffer] = buffers.join(list(map(self._read, buffer.pieces)))
            return self.data[buffer]
        if store_of(buffer) not in self.data and (joined := self.joins.of(buffer)):
            parts = buffers.split(self.data[joined], self._lengths(joined.pieces))
            return parts[joined.pieces.index(buffer)]
        data = self.data[store_of(buffer)]
        return self.shard_slice(buffer).read(data) if is_view(buffer) else data

    def _lengths(self, pieces: Pieces) -> list[int]:
        return [piece.cut.chunk.size(self.job.sizes.tokens(piece.side)) for piece in pieces]

    def total(self, side: Side) -> Results:
        """The results of this device's own shard, once the plan has run."""
        for store in list(self.results):
            if isinstance(store, Joined):
                self._split_results(store)
        whole = self.results.get(side)
        views = {view: found for view, found in self.view_results.items() if view.side is side}
        if not views:
            return self.empty_results(side) if whole is None else whole
        if whole is None:  # Nothing is left to add, so they are joined in the smaller dtype.
            views = {view: self._rounded(found) for view, found in views.items()}
        joined = join_views(views, self.empty_results(side), self.device, self.combine)
        return joined if whole is None else self.combine(whole, joined)

    def _add(self, buffer: Buffer, results: Results) -> None:
        totals: dict[Any, Results] = self.view_results if is_view(buffer) else self.results
        key = buffer if is_view(buffer) else store_of(buffer)
        if key in totals or self.liveness.is_accumulator(buffer):
            results = self.combine(totals.get(key), results)
        totals[key] = results

    def _add_to_each(self, pieces: Pieces, results: Results) -> None:
        for piece, part in zip(pieces, buffers.split(results, self._lengths(pieces)), strict=True):
            self._add(piece, part)

    def take_accumulators(self, tile: Tile, side: Side) -> Accumulators[Results]:
        """Removes the buffers that the kernel can add to in place; `store_results` puts the sum
        back. A slice of a shard gets none, nor do pieces that are joined for this tile only."""
        store = self.liveness.whole_store(tile.pieces(side))
        if store is None:
            return Accumulators(None, None, last=False)
        rounds = self.operands.query.dtype.itemsize == 2 and self.liveness.finishes(tile, side)
        if isinstance(store, Joined) and side is not self.merged_by_kernels:
            rounds = False  # XLA rounds this side, and can do so in the pass that splits it.
        return Accumulators(self.results.pop(store, None), self.unmerged.pop(store, None), rounds)

    def store_results(self, tile: Tile, side: Side, results: Results) -> None:
        """Files a kernel's results under the tile's pieces."""
        if (store := self.liveness.whole_store(tile.pieces(side))) is not None:
            self.results[store] = results
        else:
            self._add_to_each(tile.pieces(side), results)

    def is_receiver(self, transfer: Transfer) -> Index:
        return buffers.pick(transfer.sender != NOBODY, self.device)
