"""All-to-all: trade sequence shards for slices of batch × key heads."""

import math

from charm_jax.plans.plan import Cut, Pieces, Step, fetch, fetch_behind
from charm_jax.schedules.grid import Level, Stage, local
from charm_jax.schedules.ring import ring

MOST_WAVES = 4


def deal(level: Level, slices: int, inner: Stage = local) -> Stage:
    """Each member takes its slice of every member's tokens. This must be the outermost stage.

    Spare slices go in waves, each fetched behind the one before. With too few slices for the
    level, neighbours deal among themselves and a ring joins them.
    """
    rest, level = level.split(math.gcd(level.size, slices))
    inner = ring(rest, inner)
    if level.size == 1:
        return inner
    waves = max(count for count in range(1, MOST_WAVES + 1) if slices // level.size % count == 0)
    peers = [level.peer(number) for number in range(1, level.size)]

    def stage(queries: Pieces, keys: Pieces) -> list[Step]:
        pace = len(inner(queries, keys))

        def hand(home: Pieces, wave: int) -> Pieces:
            (shard,) = home
            taken = level.rank * waves + wave
            pieces = [shard.view(Cut(slices=level.size * waves, slice_by_owner=taken))]
            for peer in peers:
                given = taken.copy()
                given[peer] = taken
                view = shard.view(Cut(slices=level.size * waves, slice_by_owner=given))
                pieces.append(view.moved(peer, pace=pace))
            return tuple(pieces)

        hands = [(hand(queries, wave), hand(keys, wave)) for wave in range(waves)]
        steps = [Step(fetches=fetch(hands[0][0] + hands[0][1]))]
        for present, (next_queries, next_keys) in zip(hands, hands[1:], strict=False):
            steps += fetch_behind(inner(*present), next_queries + next_keys)
        return steps + inner(*hands[-1])

    return stage
