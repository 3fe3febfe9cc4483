"""Looks ahead in a plan, to tell when a buffer's data is last read, when its results are next added
to, and when for the last time.

That lets the runner free buffers. It also lets a kernel merge what has arrived, and round a final
result, which XLA would do in extra passes.
"""

from collections import defaultdict

from charm_jax.plans.joins import Buffer, Joined, Joins
from charm_jax.plans.plan import Piece, Pieces, Plan, Side, Tile

# An arrival that waited longer for its tile would hold memory that the plan doesn't count.
MOST_STEPS_WAITED = 2

# The key of a buffer: a piece that was fetched, several that are joined, or a side's shard at home.
Store = Piece | Joined | Side


def store_of(buffer: Buffer) -> Store:
    """Views of a home shard share its buffers."""
    return buffer.side if isinstance(buffer, Piece) and buffer.at_home else buffer


def is_view(buffer: Buffer) -> bool:
    """Whether it is a part of this device's own shard, with no buffer of its own."""
    return isinstance(buffer, Piece) and buffer.is_view


class Liveness:
    """For each buffer: which step last reads its data, in which steps a kernel adds to its results,
    and which tile does so last."""

    def __init__(self, plan: Plan, joins: Joins) -> None:
        self._joins = joins
        self._last_read = _last_reads(plan, joins)
        self._steps_in_place: dict[Store | None, list[int]] = defaultdict(list)
        self._last_tile: dict[Store | None, Tile | None] = {}  # None where an arrival comes later
        for index, step in enumerate(plan.steps):
            for tile in step.tiles:
                self._last_tile.update(dict.fromkeys(map(store_of, tile.queries + tile.keys), tile))
                for side in Side:
                    store = self.whole_store(tile.pieces(side))
                    self._steps_in_place[store].append(index)
                    self._last_tile[store] = tile
            for source, target, transfer in joins.returns[index]:
                self._last_tile[store_of(target)] = None
                if transfer.is_running_sum:
                    self._last_tile[source] = None

    def whole_store(self, pieces: Pieces) -> Store | None:
        """The store that is exactly one side of a tile, to which a kernel can add in place."""
        buffer = self._joins.buffer(pieces)
        return None if buffer is None or is_view(buffer) else store_of(buffer)

    def last_read_in(self, index: int) -> list[Store]:
        """The stores whose data no step after ``index`` reads."""
        return [store for store, last in self._last_read.items() if last == index]

    def is_accumulator(self, buffer: Buffer) -> bool:
        """Whether a kernel adds to the buffer's results in place, and so needs them in float32."""
        return not is_view(buffer) and bool(self._steps_in_place[store_of(buffer)])

    def has_tile_soon(self, buffer: Buffer, index: int) -> bool:
        """Whether a kernel is about to add to the buffer's results, after step ``index``."""
        steps = [] if is_view(buffer) else self._steps_in_place[store_of(buffer)]
        return any(index < step <= index + MOST_STEPS_WAITED for step in steps)

    def finishes(self, tile: Tile, side: Side) -> bool:
        """Whether the tile's results on one side are final, and next to be rounded."""
        store = self.whole_store(tile.pieces(side))
        if isinstance(store, Joined) and not self._joins.holds_whole_sums(store):
            return False
        return store is not None and self._last_tile[store] is tile


def _last_reads(plan: Plan, joins: Joins) -> dict[Store, int]:
    """A joined buffer is made from its pieces when it is first read, unless it was fetched whole.
    In that case a piece that is needed alone is read from it."""
    last: dict[Store, int] = {}

    def read(buffer: Buffer, index: int) -> None:
        if isinstance(buffer, Joined):
            if buffer not in last and buffer not in joins.fetched_whole:
                last.update(dict.fromkeys(map(store_of, buffer.pieces), index))
        elif (joined := joins.of(buffer)) and joined in joins.fetched_whole:
            buffer = joined
        last[store_of(buffer)] = index

    for index, step in enumerate(plan.steps):
        for message in joins.fetches[index]:
            read(message.source, index)
        for pieces in (tile.pieces(side) for tile in step.tiles for side in Side):
            buffer = joins.buffer(pieces)
            for each in pieces if buffer is None else (buffer,):
                read(each, index)
    return last
