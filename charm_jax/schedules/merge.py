"""Merge, of the CHARM+ paper: keys and values spread by recursive doubling."""

from charm_jax.plans.plan import Pieces, Step, Tile, fetch
from charm_jax.schedules.grid import Level, Stage


def merge(level: Level) -> Stage:
    """Each step fetches all the keys that a peer holds, which doubles those held, while it computes
    on the keys that the step before fetched."""

    def stage(queries: Pieces, keys: Pieces) -> list[Step]:
        held, newest, steps = [keys], keys, []
        while len(held) < level.size:
            peer = level.peer(len(held))
            arriving = [
                tuple(key.fetched_from(peer, relayed=True) for key in shard)
                for shard in held[: level.size - len(held)]
            ]
            coming = tuple(key for shard in arriving for key in shard)
            steps.append(Step((Tile(queries, newest),), fetch(coming)))
            held, newest = held + arriving, coming
        return [*steps, Step((Tile(queries, newest),))]

    return stage
