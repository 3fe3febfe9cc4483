"""All-gather: every device ends up holding all the keys."""

from charm_jax.plans.plan import Pieces, Step, Tile, fetch
from charm_jax.schedules.grid import Level, Stage


def all_gather(*levels: Level) -> Stage:
    """Gathers the keys one level after another, and computes on the newest while the next arrive.

    With the level between groups first, a key crosses into each group once, as it does in a
    hierarchical collective.
    """

    def stage(queries: Pieces, keys: Pieces) -> list[Step]:
        steps, newest = [], keys
        for level in levels:
            peers = [level.peer(number) for number in range(1, level.size)]
            if coming := tuple(key.fetched_from(peer) for peer in peers for key in keys):
                steps.append(Step((Tile(queries, newest),), fetch(coming)))
                keys, newest = keys + coming, coming
        return [*steps, Step((Tile(queries, newest),))]

    return stage
