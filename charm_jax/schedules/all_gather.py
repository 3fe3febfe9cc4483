"""All-gather: every device ends up holding all the keys."""

from charm_jax.plans.plan import Pieces, Step, Tile, fetch
from charm_jax.schedules.grid import Level, Stage


def all_gather(*levels: Level) -> Stage:
    """Gathers level by level, so that a key crosses into a group once, as in a good collective."""

    def stage(queries: Pieces, keys: Pieces) -> list[Step]:
        steps, newest = [], keys
        for level in levels:
            peers = [level.peer(number) for number in range(1, level.size)]
            if coming := tuple(key.moved(peer) for peer in peers for key in keys):
                steps.append(Step((Tile(queries, newest),), fetch(coming)))
                keys, newest = keys + coming, coming
        return [*steps, Step((Tile(queries, newest),))]

    return stage
