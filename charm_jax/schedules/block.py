"""Each device computes an a × b block of tiles, as in Mesh-Attention."""

from itertools import zip_longest

from charm_jax.plans.plan import Pieces, Side, Step, Tile, fetch
from charm_jax.schedules.grid import Level, Stage
from charm_jax.schedules.visit import visit


def block(query_level: Level, key_level: Level) -> Stage:
    """The b key shards are fetched once and kept, while the a query shards visit in turn."""

    def stage(queries: Pieces, keys: Pieces) -> list[Step]:
        peers = [key_level.peer(number) for number in range(1, key_level.size)]
        kept = [keys] + [tuple(key.moved(peer) for key in keys) for peer in peers]

        def host(visitor: Pieces, _: Pieces) -> list[Step]:
            coming = kept[1:] if visitor is queries else []
            return [
                Step((Tile(visitor, present),), fetch(following or ()))
                for present, following in zip_longest(kept, coming)
            ]

        return visit(query_level, Side.QUERY, host)(queries, keys)

    return stage
