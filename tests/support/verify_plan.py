"""Plays a plan without data: every needed tile exactly once, and every result home."""

import math
from collections import defaultdict
from collections.abc import Collection
from fractions import Fraction

import numpy as np

from charm_jax.plans.plan import NOBODY, Piece, Pieces, Plan, Side, Tile, Transfer

# A result is one row: the device that holds it now, and the cell of the tile grid that it covers.
DEVICE, QUERY_OWNER, KEY_OWNER, SLICE, QUERY_CHUNK, KEY_CHUNK = range(6)


class PlanError(ValueError):
    """A plan that would give a wrong result."""


def verify(plan: Plan, *, backward: bool = False, visible: np.ndarray | None = None) -> None:
    """Raises `PlanError` unless the plan gives the output or, if ``backward``, all gradients.

    ``visible`` is ``[query shard, key shard, query, key]``. Without it, a needed tile is needed
    whole.
    """
    play = _Play(plan, set(Side) if backward else {Side.QUERY}, visible)
    for index, step in enumerate(plan.steps):
        try:
            # All of a step's transfers start before any of them, or any tile, ends.
            fetched = [play.start_fetch(transfer) for transfer in step.fetches]
            returned = [play.start_return(transfer) for transfer in step.returns]
            for tile in step.tiles:
                play.compute(tile)
            for transfer, reached in zip(step.fetches, fetched, strict=True):
                if reached is not None:
                    play.present[transfer.target] = reached
            for transfer, results in zip(step.returns, returned, strict=True):
                play.add(transfer.target, results)
        except PlanError as error:
            raise PlanError(f"step {index}: {error}") from None
    play.finish()


class _Play:
    def __init__(self, plan: Plan, sides: Collection[Side], visible: np.ndarray | None) -> None:
        self.devices = np.arange(plan.devices)
        self.sides = sides
        self.present: dict[Piece, np.ndarray] = {}
        self.results: dict[Piece, list[np.ndarray]] = defaultdict(list)
        self.at_home: dict[Side, list[np.ndarray]] = defaultdict(list)
        self.progress: dict[tuple[str, Piece], tuple[Fraction, Transfer]] = {}
        pieces = list(plan.last_read)
        self.slices = math.lcm(*(piece.cut.slices for piece in pieces))
        self.chunks = {
            side: math.lcm(*(piece.cut.chunk.of for piece in pieces if piece.side is side))
            for side in Side
        }
        if visible is None:
            tiles = np.ones((plan.devices,) * 2, bool) if plan.needed is None else plan.needed
            visible = np.broadcast_to(tiles[..., None, None], (*tiles.shape, *self.chunks.values()))
        self.needed, self.chunks = visible, dict(zip(Side, visible.shape[2:], strict=True))

    def where(self, piece: Piece) -> np.ndarray:
        if piece.at_home:
            if not np.array_equal(piece.owner, self.devices):
                raise PlanError("a piece that was never fetched holds another device's tokens")
            return np.ones(len(self.devices), bool)
        if piece not in self.present:
            raise PlanError(f"a {piece.side.value} piece is read before it has arrived")
        return self.present[piece]

    def advance(self, kind: str, piece: Piece, transfer: Transfer) -> bool:
        """Checks one part of a transfer, and says whether it is the last."""
        source, target, sender = transfer.source, transfer.target, transfer.sender
        active = sender != NOBODY
        if len(set(sender[active].tolist())) < active.sum():
            raise PlanError(f"a {kind} is not a permutation")
        same_kind = source.side is target.side and source.cut is target.cut
        if not same_kind or (source.owner[sender] != target.owner)[active].any():
            raise PlanError(f"a {kind} delivers other tokens than its target stands for")
        done, first = self.progress.get((kind, piece), (Fraction(0), transfer))
        start, stop, of = transfer.part
        same_route = first.target is target and np.array_equal(first.sender, sender)
        if Fraction(start, of) != done or not start < stop <= of or not same_route:
            raise PlanError(f"the parts of a {kind} don't follow on from each other")
        self.progress[kind, piece] = Fraction(stop, of), first
        return stop == of

    def start_fetch(self, transfer: Transfer) -> np.ndarray | None:
        reached = (transfer.sender != NOBODY) & self.where(transfer.source)[transfer.sender]
        return reached if self.advance("fetch", transfer.target, transfer) else None

    def start_return(self, transfer: Transfer) -> np.ndarray | None:
        if transfer.source.at_home or not self.results.get(transfer.source):
            raise PlanError("a return has no results to carry")
        if not self.advance("return", transfer.source, transfer):
            return None
        results = np.concatenate(self.results.pop(transfer.source))
        receiver = np.full(len(self.devices), NOBODY)
        active = transfer.sender != NOBODY
        receiver[transfer.sender[active]] = self.devices[active]
        results[:, DEVICE] = receiver[results[:, DEVICE]]
        return results[results[:, DEVICE] != NOBODY]

    def add(self, piece: Piece, results: np.ndarray | None) -> None:
        if results is None:
            return
        if ("return", piece) in self.progress:
            raise PlanError(f"a {piece.side.value} piece gains results after they have left")
        (self.at_home[piece.side] if piece.at_home else self.results[piece]).append(results)

    def cells(self, pieces: Pieces, side: Side) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """A row for each finest chunk of each piece: its piece's index, its owners, its number."""
        if any(piece.side is not side for piece in pieces):
            raise PlanError("a tile has its queries and keys confused")
        rows = [
            (index, chunk)
            for index, piece in enumerate(pieces)
            for chunk in range(*piece.cut.chunk.bounds(self.chunks[side]))
        ]
        indices, chunks = np.array(rows).T
        return indices, np.array([piece.owner for piece in pieces])[indices], chunks

    def compute(self, tile: Tile) -> None:
        first = tile.queries[0]
        for piece in tile.queries + tile.keys:
            # A key's slice may serve several of the queries', which are then of its query heads.
            finer, uneven = divmod(first.cut.slices, piece.cut.slices)
            uneven |= piece.side is Side.QUERY and finer != 1
            if uneven or (piece.slice != first.slice // finer).any():
                raise PlanError("a tile's pieces hold different slices of batch and heads")
        q_index, q_owner, q_chunk = self.cells(tile.queries, Side.QUERY)
        k_index, k_owner, k_chunk = self.cells(tile.keys, Side.KEY)
        q_here = np.array([self.where(piece) for piece in tile.queries])[q_index]
        k_here = np.array([self.where(piece) for piece in tile.keys])[k_index]
        width = self.slices // first.cut.slices
        needed = self.needed[q_owner[:, None], k_owner, q_chunk[:, None, None], k_chunk[:, None]]
        counts = needed & q_here[:, None] & k_here
        q, k, device, offset = np.nonzero(counts[..., None] & np.ones(width, bool))
        slices = first.slice[device] * width + offset
        columns = device, q_owner[q, device], k_owner[k, device], slices, q_chunk[q], k_chunk[k]
        results = np.stack(columns, axis=1)
        for side, belongs_to in ((Side.QUERY, q_index[q]), (Side.KEY, k_index[k])):
            for index, piece in enumerate(tile.pieces(side) if side in self.sides else ()):
                self.add(piece, results[belongs_to == index])

    def finish(self) -> None:
        if any(done != 1 for done, _ in self.progress.values()):
            raise PlanError("a transfer never finishes")
        for side in self.sides:
            grid = (*self.needed.shape[:2], self.slices, *(self.chunks[s] for s in Side))
            cells = np.concatenate([np.zeros((0, 6), int), *self.at_home[side]])[:, 1:]
            count = np.bincount(
                np.ravel_multi_index(tuple(cells.T), grid), minlength=math.prod(grid)
            )
            wrong = np.argwhere(count.reshape(grid) != self.needed[:, :, None])
            if len(wrong):
                query, key, *_ = cell = tuple(wrong[0])
                raise PlanError(
                    f"tile ({query}, {key}) reaches the home of its {side.value} shard"
                    f" {count.reshape(grid)[cell]} times, not once"
                )
