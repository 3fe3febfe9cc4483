"""Finds the pieces of a plan that can share one buffer.

A tile with several pieces on a side, as Ulysses has, gives the kernel one array of them all. If
those pieces never meet a kernel in other company, that array is made once and kept. Later tiles
read it as it is, and kernels add to one array of its results. Where all the pieces take the same
route, they also travel as that array, in one ``ppermute``.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from charm_jax.plans.plan import Piece, Pieces, Plan, Side, Transfer, route


@dataclass(frozen=True, eq=False)
class Joined:
    """Several pieces of one side, end to end in one buffer."""

    pieces: Pieces

    @property
    def side(self) -> Side:
        return self.pieces[0].side


Buffer = Piece | Joined


class Message(NamedTuple):
    """One ``ppermute``: a transfer, or the like transfers of all the pieces of a joined buffer."""

    source: Buffer
    target: Buffer
    transfer: Transfer  # That of the first piece. The others have its route and its part.


class Joins:
    """A plan's joined buffers, and each step's ``fetches`` and ``returns`` as messages."""

    def __init__(self, plan: Plan) -> None:
        self._joined = _always_together(plan)
        self._added_apart: set[Joined] = set()  # Results are returned to one of their pieces.
        self._sent_unrounded: set[Joined] = set()
        self.fetches = self._messages([step.fetches for step in plan.steps], are_returns=False)
        self.returns = self._messages([step.returns for step in plan.steps], are_returns=True)
        fetched = (message.target for messages in self.fetches for message in messages)
        # These are never joined on this device, since they come that way.
        self.fetched_whole = {buffer for buffer in fetched if isinstance(buffer, Joined)}

    def of(self, piece: Piece) -> Joined | None:
        """The joined buffer that the piece is part of."""
        return self._joined.get(piece)

    def buffer(self, pieces: Pieces) -> Buffer | None:
        """The buffer that is exactly one side of a tile. ``None`` if the tile needs its own."""
        return pieces[0] if len(pieces) == 1 else self.of(pieces[0])

    def holds_whole_sums(self, joined: Joined) -> bool:
        """Whether the buffer's results need no further adding up once they are split or sent, so
        that they may be rounded first."""
        has_home_shard = any(piece.at_home and not piece.is_view for piece in joined.pieces)
        return not (has_home_shard or joined in self._added_apart or joined in self._sent_unrounded)

    def _messages(
        self, steps: Sequence[Sequence[Transfer]], are_returns: bool
    ) -> list[list[Message]]:
        parts: dict[tuple[Piece, Piece], list[tuple[int, Transfer]]] = defaultdict(list)
        for index, transfers in enumerate(steps):
            for transfer in transfers:
                if transfer.source in self._joined:
                    parts[transfer.source, transfer.target].append((index, transfer))

        def journey(ends: tuple[Piece, Piece]) -> list[object]:
            return [
                (index, t.sender.tobytes(), route(*ends).tobytes(), t.part, t.is_running_sum)
                for index, t in parts.get(ends, ())
            ]

        together: dict[tuple[Joined, Joined], bool] = {}
        found: list[list[Message]] = [[] for _ in steps]
        for messages, transfers in zip(found, steps, strict=True):
            for transfer in transfers:
                source, target = self.of(transfer.source), self.of(transfer.target)
                if source and target and (source, target) not in together:
                    is_whole = not (are_returns and source in self._added_apart)
                    together[source, target] = is_whole and _alike(source, target, journey)
                if source and transfer.is_running_sum:
                    self._sent_unrounded.add(source)
                if source and target and together[source, target]:
                    if transfer.source is source.pieces[0]:
                        messages.append(Message(source, target, transfer))
                    continue
                messages.append(Message(transfer.source, transfer.target, transfer))
                if target and are_returns:
                    self._added_apart.add(target)
        return found


def _always_together(plan: Plan) -> dict[Piece, Joined]:
    """Each piece that is only ever computed with the same others, and the buffer of them all."""
    sides = {tile.pieces(side) for step in plan.steps for tile in step.tiles for side in Side}
    companies: dict[Piece, int] = defaultdict(int)
    for pieces in sides:
        for piece in pieces:
            companies[piece] += 1
    kept = (Joined(x) for x in sides if len(x) > 1 and all(companies[piece] == 1 for piece in x))
    return {piece: joined for joined in kept for piece in joined.pieces}


def _alike(
    source: Joined, target: Joined, journey: Callable[[tuple[Piece, Piece]], list[object]]
) -> bool:
    """Whether each piece of ``source`` goes to its own place in ``target``, all in the same steps
    and on the same route."""
    if len(source.pieces) != len(target.pieces):
        return False
    first, *rest = zip(source.pieces, target.pieces, strict=True)
    expected = journey(first)
    return bool(expected) and all(journey(ends) == expected for ends in rest)
