"""One side visits every member of a level in turn, straight from its home."""

from collections.abc import Sequence

from charm_jax.plans.plan import Piece, Pieces, Side, Step, fetch_behind
from charm_jax.schedules.grid import Level, Stage, local


def visit(level: Level, side: Side, inner: Stage = local) -> Stage:
    """The next visitor arrives in parts, behind all of the present one's tiles.

    Visiting queries have results to take home, so half of the resident's work waits until the
    end, where the last of them return behind it.
    """
    peers = [level.peer(number) for number in range(1, level.size)]

    def stage(queries: Pieces, keys: Pieces) -> list[Step]:
        def host(visitor: Pieces) -> list[Step]:
            return inner(visitor, keys) if side is Side.QUERY else inner(queries, visitor)

        resident = queries if side is Side.QUERY else keys
        own = host(resident)
        if not peers:
            return own
        paces = [len(own)] * len(peers)
        if side is Side.QUERY and len(own) // 2 > 2:
            # With a step to spare, the last tile's kernel merges the result and rounds the sum.
            paces[-1] = len(own) // 2 - 1
        visitors = [
            tuple(piece.moved(peer, pace=pace) for piece in resident)
            for peer, pace in zip(peers, paces, strict=True)
        ]
        rounds = [host(visitor) for visitor in visitors]
        cut = _cut(own, rounds[-1]) if side is Side.QUERY else len(own)
        first, rounds[-1] = _postpone(own[:cut], rounds[-1], own[cut:])
        steps: list[Step] = []
        for present, visitor in zip([first, *rounds[:-1]], visitors, strict=True):
            steps += fetch_behind(present, visitor)
        return steps + rounds[-1] + own[cut:]

    return stage


def _reads(steps: Sequence[Step]) -> set[Piece]:
    return {piece for step in steps for piece in step.reads()}


def _cut(own: Sequence[Step], visitor: Sequence[Step]) -> int:
    """How many of the resident's steps come first: half, or all that fetch for visitors too."""
    shared = _reads(visitor)
    fetching = [i for i, step in enumerate(own) if any(t.target in shared for t in step.fetches)]
    return max((len(own) + 1) // 2, max(fetching, default=0) + 1)


def _postpone(
    first: list[Step], visitor: list[Step], last: list[Step]
) -> tuple[list[Step], list[Step]]:
    """Moves the fetches that only ``last`` reads from the end of ``first`` to the end of the last
    ``visitor``, so that their buffers aren't held through every visit."""
    if not last:
        return first, visitor
    late = _reads(last) - _reads(first) - _reads(visitor)
    first, visitor = list(first), list(visitor)
    for i in range(-len(first), 0):
        fetches = first[i].fetches
        moved = tuple(transfer for transfer in fetches if transfer.target in late)
        first[i] = first[i]._replace(fetches=tuple(t for t in fetches if t.target not in late))
        visitor[i] = visitor[i]._replace(fetches=visitor[i].fetches + moved)
    return first, visitor
