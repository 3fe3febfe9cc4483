"""Looks ahead in a plan, to tell when a piece's results are next added to, and when for the last
time.

That lets a kernel merge what has arrived, and round a final result, which XLA would do in extra
passes.
"""

from collections import defaultdict

from charm_jax.plans.plan import UNCUT, Piece, Pieces, Plan, Side, Tile

# An arrival that waited longer for its tile would hold memory that the plan doesn't count.
MOST_STEPS_WAITED = 2

Store = Piece | Side  # The key of a buffer: a piece that was fetched, or a side's shard at home.


def store_of(piece: Piece) -> Store:
    """Views of a home shard share its buffers."""
    return piece.side if piece.at_home else piece


def is_view(piece: Piece) -> bool:
    """Whether it is a part of this device's own shard, with no buffer of its own."""
    return piece.at_home and piece.cut is not UNCUT


def whole_store(pieces: Pieces) -> Store | None:
    """The store that is exactly these pieces, to which a kernel can add in place."""
    return None if len(pieces) > 1 or is_view(pieces[0]) else store_of(pieces[0])


class Liveness:
    """For each buffer of results: in which steps a kernel adds to it, and which tile does so
    last."""

    def __init__(self, plan: Plan) -> None:
        self._steps_in_place: dict[Store | None, list[int]] = defaultdict(list)
        self._last_tile: dict[Store | None, Tile | None] = {}  # None where an arrival comes later
        for index, step in enumerate(plan.steps):
            for tile in step.tiles:
                self._last_tile.update(dict.fromkeys(map(store_of, tile.queries + tile.keys), tile))
                for side in Side:
                    self._steps_in_place[whole_store(tile.pieces(side))].append(index)
            for transfer in step.returns:
                self._last_tile[store_of(transfer.target)] = None
                if transfer.is_running_sum:
                    self._last_tile[transfer.source] = None

    def has_tile_soon(self, piece: Piece, index: int) -> bool:
        """Whether a kernel is about to add to the piece's results, after step ``index``."""
        steps = [] if is_view(piece) else self._steps_in_place[store_of(piece)]
        return any(index < step <= index + MOST_STEPS_WAITED for step in steps)

    def finishes(self, tile: Tile, side: Side) -> bool:
        """Whether the tile's results on one side are final, and next to be rounded."""
        store = whole_store(tile.pieces(side))
        return store is not None and self._last_tile[store] is tile
