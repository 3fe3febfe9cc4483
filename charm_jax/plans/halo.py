"""Cuts what a plan fetches down to a sliding window's *halo*: the tokens at the edges of a shard
that another device's tokens can see.

Pruning keeps or drops whole shards. Here each fetched piece that is left is replaced by the chunks
of it that its tiles need. Each chunk comes straight from its home, and only to the devices that
need it.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from charm_jax.plans.plan import (
    NOBODY,
    Cut,
    Piece,
    Pieces,
    Plan,
    Side,
    Span,
    Step,
    Tile,
    Transfer,
)

# A halo is rounded up to the kernels' blocks, where that at most doubles it. A block that joined
# two distant halos could not be skipped by any of the queries between them.
BLOCK = 128
# Under a window that spans more runs, a plan keeps its relays, which spare the slow links.
MOST_RUNS = 2


@dataclass(frozen=True, eq=False)
class Halo(Cut):
    """A chunk of a shard that a window's edge has cut. A tile that holds a shard's halos has all
    the work that it would have with the whole shard."""


class Runs(NamedTuple):
    """Where one side's tokens lie: shard i is runs of ``length`` consecutive positions, which begin
    at ``starts[i]``."""

    starts: np.ndarray
    length: int

    @property
    def tokens(self) -> int:
        return self.starts.shape[1] * self.length


class Window(NamedTuple):
    """The query at position i sees the keys from ``i - left`` to ``i + right``."""

    left: int
    right: int
    runs: Mapping[Side, Runs]


class _Chunk(NamedTuple):
    """The slots of a shard from ``start`` to ``stop``, and which devices need them."""

    start: int
    stop: int
    wanted: np.ndarray


def cut_to_halos(plan: Plan, window: Window) -> Plan:
    """The plan with only the halos fetched. It takes and gives a pruned plan without returns.

    A plan that cuts slices of batch × heads stays as it is, since Ulysses moves every token anyway.
    """
    fetched = dict.fromkeys(t.target for step in plan.steps for t in step.fetches)
    relays = any(piece.parent is not None and not piece.parent.at_home for piece in fetched)
    is_long = max(window.left, window.right) > MOST_RUNS * window.runs[Side.KEY].length
    if (relays and is_long) or any(piece.cut.slices > 1 for piece in fetched):
        return plan

    needed = np.ones((plan.devices,) * 2, bool) if plan.needed is None else plan.needed
    partners: dict[Piece, list[Piece]] = defaultdict(list)
    for tile in (tile for step in plan.steps for tile in step.tiles):
        for pieces, others in ((tile.queries, tile.keys), (tile.keys, tile.queries)):
            for piece in pieces:
                partners[piece] += others
    chunks = {piece: _chunks(piece, partners[piece], window, needed) for piece in fetched}
    if all(
        [chunk[:2] for chunk in found] == [piece.cut.chunk.bounds(window.runs[piece.side].tokens)]
        for piece, found in chunks.items()
    ):
        return plan

    fetches = {
        piece: [_fetch(piece, chunk, window.runs[piece.side].tokens) for chunk in found]
        for piece, found in chunks.items()
    }

    def cut(pieces: Pieces) -> Pieces:
        kept = ([p] if p.at_home else [t.target for t in fetches[p]] for p in pieces)
        return tuple(piece for each in kept for piece in each)

    steps = []
    for step in plan.steps:
        tiles = (Tile(cut(tile.queries), cut(tile.keys)) for tile in step.tiles)
        moves = (new._replace(part=old.part) for old in step.fetches for new in fetches[old.target])
        steps.append(Step(tuple(t for t in tiles if t.queries and t.keys), tuple(moves)))
    return Plan(plan.devices, tuple(step for step in steps if step.tiles or step.fetches), needed)


def _fetch(piece: Piece, chunk: _Chunk, tokens: int) -> Transfer:
    """The transfer that brings a chunk of the piece from its home."""
    source = Piece(piece.side, np.arange(len(piece.owner)))
    if chunk[:2] != (0, tokens):
        source = source.view(Halo(Span(chunk.start, chunk.stop, tokens)))
    target = source.fetched_from(piece.owner, return_steps=piece.return_steps)
    return Transfer(source, target, np.where(chunk.wanted, piece.owner, NOBODY))


def _chunks(piece: Piece, others: list[Piece], window: Window, needed: np.ndarray) -> list[_Chunk]:
    """The parts of a piece that some device needs against the other pieces, in order. All devices
    run one program, so ranges that touch are joined."""
    chunks: list[_Chunk] = []
    ranges = (each for other in others for each in _ranges(piece, other, window, needed))
    for new in sorted(ranges, key=lambda chunk: chunk.start):
        if chunks and new.start <= chunks[-1].stop:
            old = chunks.pop()
            new = _Chunk(old.start, max(old.stop, new.stop), old.wanted | new.wanted)
        chunks.append(new)
    return chunks


def _ranges(piece: Piece, other: Piece, window: Window, needed: np.ndarray) -> Iterator[_Chunk]:
    """For each run of ``piece``, the slots that are within the window of each run of ``other``."""
    own, far = window.runs[piece.side], window.runs[other.side]
    if piece.side is Side.KEY:
        before, after, meets = window.left, window.right, needed[other.owner, piece.owner]
    else:
        before, after, meets = window.right, window.left, needed[piece.owner, other.owner]
    held = piece.cut.chunk.bounds(own.tokens)
    for run, position in enumerate(own.starts[piece.owner].T):
        slot = run * own.length
        first, last = np.clip([slot, slot + own.length], *held)
        for far_position in far.starts[other.owner].T:
            facing = far_position - position + slot
            start = np.clip(facing - before, first, last)
            stop = np.clip(facing + far.length + after, first, last)
            size = np.where(meets, stop - start, 0)
            padded = np.where(2 * size >= BLOCK, -(-size // BLOCK) * BLOCK, size)
            start = np.maximum(stop - padded, first)
            stop = np.minimum(start + padded, last)
            for low, high in set(zip(start[size > 0], stop[size > 0], strict=True)):
                yield _Chunk(int(low), int(high), (size > 0) & (start == low) & (stop == high))
