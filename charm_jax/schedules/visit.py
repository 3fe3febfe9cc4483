"""One side visits every member of a level in turn, straight from its home."""

from charm_jax.plans.plan import Pieces, Side, Step, fetch_behind
from charm_jax.schedules.grid import Level, Stage, local


def visit(level: Level, side: Side, inner: Stage = local) -> Stage:
    """The next visitor arrives in parts, behind all of the present one's tiles."""
    peers = [level.peer(number) for number in range(1, level.size)]

    def stage(queries: Pieces, keys: Pieces) -> list[Step]:
        def host(visitor: Pieces) -> list[Step]:
            return inner(visitor, keys) if side is Side.QUERY else inner(queries, visitor)

        resident = queries if side is Side.QUERY else keys
        steps, present = [], host(resident)
        for peer in peers:
            visitor = tuple(piece.moved(peer, pace=len(present)) for piece in resident)
            steps += fetch_behind(present, visitor)
            present = host(visitor)
        return steps + present

    return stage
