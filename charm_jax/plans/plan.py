"""A plan says where each tile is computed and what travels when.

Every device runs the same steps. What differs between devices is held in arrays indexed by device.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

import numpy as np

NOBODY = -1


class Side(StrEnum):
    QUERY = "query"
    KEY = "key"


class Span(NamedTuple):
    """The tokens from ``start / of`` to ``stop / of`` of the way through a buffer."""

    start: int = 0
    stop: int = 1
    of: int = 1

    def bounds(self, tokens: int) -> tuple[int, int]:
        return tokens * self.start // self.of, tokens * self.stop // self.of

    def size(self, tokens: int) -> int:
        return tokens * self.stop // self.of - tokens * self.start // self.of


WHOLE = Span()


@dataclass(frozen=True, eq=False)
class Cut:
    """A token chunk of a shard, times one of ``slices`` equal slices of batch × key heads."""

    chunk: Span = WHOLE
    slices: int = 1
    slice_by_owner: np.ndarray | None = None


UNCUT = Cut()


@dataclass(frozen=True, eq=False)
class Piece:
    """One buffer on every device: device d holds the ``cut`` of the shard of ``owner[d]``.

    A piece without a ``parent`` is at home, and needs no transfer: it is the device's own shard,
    or a view of it. Any other is fetched from its parent.
    """

    side: Side
    owner: np.ndarray
    cut: Cut = UNCUT
    parent: "Piece | None" = None
    relayed: bool = False  # The parent's running sums follow it here, rather than turn back.
    pace: int = 1  # How many steps its way back may take.

    @property
    def at_home(self) -> bool:
        return self.parent is None

    @cached_property
    def holder(self) -> np.ndarray:
        """The inverse of ``owner``."""
        return invert(self.owner)

    @property
    def slice(self) -> np.ndarray:
        by_owner = self.cut.slice_by_owner
        return np.zeros_like(self.owner) if by_owner is None else by_owner[self.owner]

    def view(self, cut: Cut) -> "Piece":
        assert self.at_home and self.cut is UNCUT, "only a whole home shard can be cut"
        return Piece(self.side, self.owner, cut)

    def moved(self, sender: np.ndarray, *, relayed: bool = False, pace: int = 1) -> "Piece":
        """The copy that each device d gets from ``sender[d]``."""
        return Piece(self.side, self.owner[sender], self.cut, self, relayed, pace)


Pieces = tuple[Piece, ...]


class Transfer(NamedTuple):
    """Each device d receives ``part`` of ``source`` from ``sender[d]``, which may be `NOBODY`.

    A fetch carries the source's data, to become ``target``. A return carries the source's
    results (partial outputs, or gradients), to be merged into the target's.
    """

    source: Piece
    target: Piece
    sender: np.ndarray
    part: Span = WHOLE
    running: bool = False  # A sum that will travel again, and so stays in float32.


@dataclass(frozen=True, eq=False)
class Tile:
    """One kernel call: all these queries against all these keys."""

    queries: Pieces
    keys: Pieces

    def pieces(self, side: Side) -> Pieces:
        return self.queries if side is Side.QUERY else self.keys


class Step(NamedTuple):
    """Tiles and transfers that run at once. They read only what earlier steps have finished."""

    tiles: tuple[Tile, ...] = ()
    fetches: tuple[Transfer, ...] = ()
    returns: tuple[Transfer, ...] = ()

    def reads(self) -> Iterator[Piece]:
        """The pieces whose data this step needs."""
        for tile in self.tiles:
            yield from tile.queries + tile.keys
        yield from (transfer.source for transfer in self.fetches)


@dataclass(frozen=True, eq=False)
class Plan:
    devices: int
    steps: tuple[Step, ...]
    # needed[i, j]: whether any query of shard i sees a key of shard j. None means all do.
    needed: np.ndarray | None = field(default=None, repr=False)

    @cached_property
    def last_read(self) -> dict[Piece, int]:
        return {piece: index for index, step in enumerate(self.steps) for piece in step.reads()}

    @cached_property
    def routes_behind_tiles(self) -> int:
        """The most distinct permutations that a step has in flight while it computes."""
        busy = (step.fetches + step.returns for step in self.steps if step.tiles)
        return max((len({t.sender.tobytes() for t in each}) for each in busy), default=0)


def home(side: Side, devices: int) -> Piece:
    return Piece(side, np.arange(devices))


def invert(permutation: np.ndarray) -> np.ndarray:
    inverse = np.empty_like(permutation)
    inverse[permutation] = np.arange(len(permutation))
    return inverse


def route(source: Piece, target: Piece) -> np.ndarray:
    """For each device, the one whose ``source`` holds the same tokens as its own ``target``."""
    return source.holder[target.owner]


def pairs(sender: np.ndarray) -> list[tuple[int, int]]:
    """A route as ``ppermute``'s (source, target) pairs."""
    return [(source, target) for target, source in enumerate(sender.tolist()) if source != NOBODY]


def fetch(pieces: Iterable[Piece], part: Span = WHOLE) -> tuple[Transfer, ...]:
    return tuple(
        Transfer(piece.parent, piece, route(piece.parent, piece), part)
        for piece in pieces
        if piece.parent is not None
    )


def shares(steps: Sequence[Step]) -> list[Span]:
    """Parts of a transfer, one for each step, in proportion to the tiles that will hide them."""
    weights = [len(step.tiles) for step in steps]
    if not any(weights):
        weights[0] = 1
    edges = [0, *accumulate(weights)]
    return [Span(edges[i], edges[i + 1], edges[-1]) for i in range(len(steps))]


def fetch_behind(steps: Sequence[Step], pieces: Pieces) -> list[Step]:
    """Spreads the fetch of ``pieces`` over ``steps``: in XLA, one transfer can't span steps."""
    whole = fetch(pieces)
    return [
        Step(step.tiles, step.fetches + tuple(Transfer(*t[:3], part) for t in whole))
        if part.start < part.stop
        else step
        for step, part in zip(steps, shares(steps), strict=True)
    ]
