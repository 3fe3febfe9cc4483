"""Ring attention."""

from charm_jax.plans.plan import Pieces, Step, fetch_behind
from charm_jax.schedules.grid import Level, Stage, local


def ring(level: Level, inner: Stage = local) -> Stage:
    """Keys and values go round once; queries stay home."""
    previous = level.behind(1)

    def stage(queries: Pieces, keys: Pieces) -> list[Step]:
        steps: list[Step] = []
        for _ in range(level.size - 1):
            arriving = tuple(key.moved(previous, relayed=True) for key in keys)
            steps += fetch_behind(inner(queries, keys), arriving)
            keys = arriving
        return steps + inner(queries, keys)

    return stage
