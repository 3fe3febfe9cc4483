"""Streaming: one side's shards come to every member of a team in turn, each straight from its home.

Unlike a ring, no device passes on what it received. CHARM+ streams queries between groups, and the
double ring streams keys.
"""

from collections.abc import Sequence

from charm_jax.plans.plan import Piece, Pieces, Side, Step, prefetch
from charm_jax.schedules.grid import Level, Stage, single_tile


def stream(level: Level, side: Side, inner: Stage = single_tile) -> Stage:
    """Runs ``inner`` on the device's own (*local*) pieces of ``side``, and on each peer's
    (*remote*) ones. The next remote pieces are fetched in parts, during the steps of the current.

    Remote queries have results to send home. So half of the work on the local queries waits until
    the end, where it hides the last of those returns.
    """
    peers = [level.peer(number) for number in range(1, level.size)]

    def stage(queries: Pieces, keys: Pieces) -> list[Step]:
        def compute(remote: Pieces) -> list[Step]:
            return inner(remote, keys) if side is Side.QUERY else inner(queries, remote)

        local = queries if side is Side.QUERY else keys
        own = compute(local)
        if not peers:
            return own
        return_steps = [len(own)] * len(peers)
        if side is Side.QUERY and len(own) // 2 > 2:
            # The last results get home a step early, so that the last tile's kernel can merge
            # them and round the sum.
            return_steps[-1] = len(own) // 2 - 1
        remotes = [
            tuple(piece.fetched_from(peer, return_steps=count) for piece in local)
            for peer, count in zip(peers, return_steps, strict=True)
        ]
        rounds = [compute(remote) for remote in remotes]
        split = _steps_before_remotes(own, rounds[-1]) if side is Side.QUERY else len(own)
        first, rounds[-1] = _postpone_fetches(own[:split], rounds[-1], own[split:])
        steps: list[Step] = []
        for current, remote in zip([first, *rounds[:-1]], remotes, strict=True):
            steps += prefetch(current, remote)
        return steps + rounds[-1] + own[split:]

    return stage


def _reads(steps: Sequence[Step]) -> set[Piece]:
    return {piece for step in steps for piece in step.reads()}


def _steps_before_remotes(own: Sequence[Step], remote: Sequence[Step]) -> int:
    """How many of the local queries' steps run before any remote ones': half, or more if later
    steps fetch keys that the remote queries need too."""
    shared = _reads(remote)
    fetching = [i for i, step in enumerate(own) if any(t.target in shared for t in step.fetches)]
    return max((len(own) + 1) // 2, max(fetching, default=0) + 1)


def _postpone_fetches(
    first: list[Step], remote: list[Step], last: list[Step]
) -> tuple[list[Step], list[Step]]:
    """Moves the fetches that only the steps ``last`` need, from ``first`` to the end of ``remote``,
    the steps just before ``last``. Their buffers are then not held while the remote pieces are
    computed. Returns the new ``first`` and ``remote``."""
    if not last:
        return first, remote
    late = _reads(last) - _reads(first) - _reads(remote)
    first, remote = list(first), list(remote)
    for i in range(-len(first), 0):
        fetches = first[i].fetches
        moved = tuple(transfer for transfer in fetches if transfer.target in late)
        first[i] = first[i]._replace(fetches=tuple(t for t in fetches if t.target not in late))
        remote[i] = remote[i]._replace(fetches=remote[i].fetches + moved)
    return first, remote
