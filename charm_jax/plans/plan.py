"""The parts of a plan, and the words that schedules, the planner and the executor use for them.

A sequence is split over n devices. Each device starts with one *shard* of the queries and one of
the keys (values always go with their keys), and is the *owner*, or *home*, of those tokens.
Attention needs every query shard against every key shard, so data has to travel.

- A `Plan` is a list of steps that does all of that work, for one pass.
- A `Step` is some tiles and some transfers that run at the same time. This is how communication is
  hidden behind compute.
- A `Tile` is one call of the attention kernel: some pieces of queries against some pieces of keys.
- A `Piece` is a buffer of queries or of keys: a shard or a part of one, at home or fetched.
- A `Cut` says which part of a shard a piece holds: a range of its tokens, and a slice of its batch
  × key heads.
- A `Span` is a range of tokens as a fraction of a buffer, so that a plan serves any length.
- A `Transfer` is one ``ppermute``. A *fetch* copies a piece's data to the device that will use it.
  A *return* sends the results computed there (partial outputs, or gradients) towards home.

Every device runs the same steps, so each of these objects stands for all the devices at once. What
differs between devices is in NumPy arrays indexed by device. A *route* is such an array: device d
receives from ``sender[d]``.

For example, ring attention on three devices has one query piece, Q, and three key pieces:

    piece   owner       step 0: tile (Q, K0), fetch K0 -> K1 on the route [2, 0, 1]
    Q, K0   [0, 1, 2]   step 1: tile (Q, K1), fetch K1 -> K2 on the same route
    K1      [2, 0, 1]   step 2: tile (Q, K2)
    K2      [1, 2, 0]

So in step 1, device 0 computes its own queries against the keys of device 2.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

import numpy as np

NOBODY = -1  # In a route: the sender of a device that receives nothing.


class Side(StrEnum):
    """Which operand a piece holds: queries, or keys with their values."""

    QUERY = "query"
    KEY = "key"


class Span(NamedTuple):
    """A range of a buffer's tokens, as the fractions ``start / of`` to ``stop / of`` of its length.
    ``Span(1, 2, 4)`` is the second quarter."""

    start: int = 0
    stop: int = 1
    of: int = 1

    def bounds(self, tokens: int) -> tuple[int, int]:
        """The start and the stop of the range in a buffer of that many tokens."""
        return tokens * self.start // self.of, tokens * self.stop // self.of

    def size(self, tokens: int) -> int:
        return tokens * self.stop // self.of - tokens * self.start // self.of


WHOLE = Span()


@dataclass(frozen=True, eq=False)
class Cut:
    """A part of a shard: the tokens in ``chunk``, and one of ``slices`` equal slices of batch × key
    heads. TASP cuts chunks, and Ulysses cuts slices. Queries may be cut into more slices than
    that, down to batch × query heads."""

    chunk: Span = WHOLE
    slices: int = 1
    slice_by_owner: np.ndarray | None = None  # Which slice is cut from each device's shard.


UNCUT = Cut()


@dataclass(frozen=True, eq=False)
class Piece:
    """A buffer that every device has: device d holds the ``cut`` of the shard of device
    ``owner[d]``.

    A piece without a ``parent`` is at home and needs no transfer: it is the device's own shard, or
    a view of it. Any other is a copy of its parent that was fetched from another device. Pieces
    compare by identity, so the executor uses them as the names of its buffers.
    """

    side: Side
    owner: np.ndarray
    cut: Cut = UNCUT
    parent: "Piece | None" = None
    # Whether the parent's results follow its data here as a running sum, as in a ring, rather
    # than go back the way that the parent came.
    relayed: bool = False
    return_steps: int = 1  # How many steps the return of its results may be spread over.

    @property
    def at_home(self) -> bool:
        return self.parent is None

    @property
    def is_view(self) -> bool:
        """Whether it is a part of the device's own shard."""
        return self.at_home and self.cut is not UNCUT

    @cached_property
    def holder(self) -> np.ndarray:
        """The inverse of ``owner``: the tokens of device d are on device ``holder[d]``."""
        return invert(self.owner)

    @property
    def slice(self) -> np.ndarray:
        """Which slice of batch × key heads each device holds."""
        by_owner = self.cut.slice_by_owner
        return np.zeros_like(self.owner) if by_owner is None else by_owner[self.owner]

    def view(self, cut: Cut) -> "Piece":
        """A part of the device's own shard, as a piece."""
        assert self.at_home and self.cut is UNCUT, "only a whole home shard can be cut"
        return Piece(self.side, self.owner, cut)

    def fetched_from(
        self, sender: np.ndarray, *, relayed: bool = False, return_steps: int = 1
    ) -> "Piece":
        """A new piece: the copy of this one that each device d gets from device ``sender[d]``.
        `fetch` gives the transfer that makes it."""
        return Piece(self.side, self.owner[sender], self.cut, self, relayed, return_steps)


Pieces = tuple[Piece, ...]


class Transfer(NamedTuple):
    """One ``ppermute``: device d receives from device ``sender[d]``, or nothing if that is
    `NOBODY`.

    A fetch carries the data of ``source``, which becomes ``target``. A return carries the results
    of ``source`` (partial outputs, or gradients), which are merged into those of ``target``. Either
    may be spread over several steps, each of which carries a ``part`` of the tokens.
    """

    source: Piece
    target: Piece
    sender: np.ndarray
    part: Span = WHOLE
    # Whether it returns a sum that will travel again, and so stays in float32.
    is_running_sum: bool = False


@dataclass(frozen=True, eq=False)
class Tile:
    """One kernel call: all the ``queries`` pieces, joined, against all the ``keys`` pieces.

    The queries may hold a finer slice than the keys: some of the query heads that share them.
    """

    queries: Pieces
    keys: Pieces
    # Whether the backward pass computes it after all the others, to hide their gradients' return.
    last_in_backward: bool = False

    def pieces(self, side: Side) -> Pieces:
        return self.queries if side is Side.QUERY else self.keys


class Step(NamedTuple):
    """Tiles and transfers that run at the same time. They read only what earlier steps finished, so
    none of them waits for another."""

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
    """The steps of one pass of attention. A schedule writes their tiles and fetches, and
    `charm_jax.plans.transpose` adds the returns."""

    devices: int
    steps: tuple[Step, ...]
    # needed[i, j]: whether any query of shard i sees a key of shard j. None means all do.
    needed: np.ndarray | None = field(default=None, repr=False)

    @cached_property
    def last_read(self) -> dict[Piece, int]:
        """The last step that needs each piece's data, after which its buffer can be freed."""
        return {piece: index for index, step in enumerate(self.steps) for piece in step.reads()}

    @cached_property
    def most_overlapped_routes(self) -> int:
        """The most distinct routes that any step has in flight while it computes a tile."""
        busy = (step.fetches + step.returns for step in self.steps if step.tiles)
        return max((len({t.sender.tobytes() for t in each}) for each in busy), default=0)


def home_shard(side: Side, devices: int) -> Piece:
    """The piece that every plan starts from: each device's own whole shard."""
    return Piece(side, np.arange(devices))


def invert(permutation: np.ndarray) -> np.ndarray:
    inverse = np.empty_like(permutation)
    inverse[permutation] = np.arange(len(permutation))
    return inverse


def route(source: Piece, target: Piece) -> np.ndarray:
    """The route that turns ``source`` into ``target``: for each device, the device whose ``source``
    holds the tokens that its own ``target`` stands for."""
    return source.holder[target.owner]


def ppermute_pairs(sender: np.ndarray) -> list[tuple[int, int]]:
    """A route as ``ppermute``'s (source, target) pairs."""
    return [(source, target) for target, source in enumerate(sender.tolist()) if source != NOBODY]


def fetch(pieces: Iterable[Piece], part: Span = WHOLE) -> tuple[Transfer, ...]:
    """The transfers that copy each piece from its parent. Pieces at home need none."""
    return tuple(
        Transfer(piece.parent, piece, route(piece.parent, piece), part)
        for piece in pieces
        if piece.parent is not None
    )


def split_by_tiles(steps: Sequence[Step]) -> list[Span]:
    """Splits a transfer into a part for each step, in proportion to the number of tiles that the
    step has to hide it behind. A step with no tile gets an empty part."""
    weights = [len(step.tiles) for step in steps]
    if not any(weights):
        weights[0] = 1
    edges = [0, *accumulate(weights)]
    return [Span(edges[i], edges[i + 1], edges[-1]) for i in range(len(steps))]


def prefetch(steps: Sequence[Step], pieces: Pieces) -> list[Step]:
    """``steps``, with the fetch of ``pieces`` added so that it overlaps their compute.

    In XLA one transfer can't stay in flight across steps, so each step fetches a part.
    """
    whole = fetch(pieces)
    return [
        Step(step.tiles, step.fetches + tuple(Transfer(*t[:3], part) for t in whole))
        if part.start < part.stop
        else step
        for step, part in zip(steps, split_by_tiles(steps), strict=True)
    ]
