"""Ring attention."""

from charm_jax.plans.plan import Pieces, Step, prefetch
from charm_jax.schedules.grid import Level, Stage, single_tile


def ring(level: Level, inner: Stage = single_tile) -> Stage:
    """Keys and values go round each team once; queries stay home.

    A device runs ``inner`` on the keys that it holds, while it fetches the next from its neighbour.
    """
    previous = level.rotation(1)

    def stage(queries: Pieces, keys: Pieces) -> list[Step]:
        steps: list[Step] = []
        for _ in range(level.size - 1):
            arriving = tuple(key.fetched_from(previous, relayed=True) for key in keys)
            steps += prefetch(inner(queries, keys), arriving)
            keys = arriving
        return steps + inner(queries, keys)

    return stage
