"""Mesh-Attention: each device computes a block of a query shards × b key shards."""

from itertools import zip_longest

from charm_jax.plans.plan import Pieces, Side, Step, Tile, fetch
from charm_jax.schedules.grid import Level, Stage
from charm_jax.schedules.stream import stream


def mesh_attention(query_level: Level, key_level: Level) -> Stage:
    """The b key shards of ``key_level`` are fetched once and kept. The a query shards of
    ``query_level`` are streamed past them, one after another."""

    def stage(queries: Pieces, keys: Pieces) -> list[Step]:
        peers = [key_level.peer(number) for number in range(1, key_level.size)]
        kept = [keys] + [tuple(key.fetched_from(peer) for key in keys) for peer in peers]

        def against_all_keys(streamed: Pieces, _: Pieces) -> list[Step]:
            """A step for each key shard. The device's own queries come first, and fetch them."""
            coming = kept[1:] if streamed is queries else []
            return [
                Step((Tile(streamed, current),), fetch(following or ()))
                for current, following in zip_longest(kept, coming)
            ]

        return stream(query_level, Side.QUERY, against_all_keys)(queries, keys)

    return stage
