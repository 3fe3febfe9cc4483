"""Merge: recursive doubling of keys and values."""

from charm_jax.plans.plan import Pieces, Step, Tile, fetch
from charm_jax.schedules.grid import Level, Stage


def merge(level: Level) -> Stage:
    """Each round brings all that a peer holds, while the previous round's keys are computed."""

    def stage(queries: Pieces, keys: Pieces) -> list[Step]:
        held, newest, steps = [keys], keys, []
        while len(held) < level.size:
            peer = level.peer(len(held))
            arriving = [
                tuple(key.moved(peer, relayed=True) for key in block)
                for block in held[: level.size - len(held)]
            ]
            coming = tuple(key for block in arriving for key in block)
            steps.append(Step((Tile(queries, newest),), fetch(coming)))
            held, newest = held + arriving, coming
        return [*steps, Step((Tile(queries, newest),))]

    return stage
