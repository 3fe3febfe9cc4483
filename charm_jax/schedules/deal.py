"""All-to-all: trade sequence shards for slices of batch × key heads."""

import math
from itertools import pairwise

from charm_jax.plans.plan import Cut, Pieces, Step, fetch, fetch_behind
from charm_jax.schedules.grid import Level, Stage, local
from charm_jax.schedules.ring import ring

MOST_WAVES = 4
MOST_PARTS = 64  # Each wave repeats the whole program, so a large one gets only two.


def deal(level: Level, slices: int, inner: Stage = local) -> Stage:
    """Each member takes its slice of every member's tokens. This must be the outermost stage.

    Spare slices go in waves, each fetched behind the one before. With too few slices for the
    level, neighbours deal among themselves and a ring joins them.
    """
    rest, level = level.split(math.gcd(level.size, slices))
    inner = ring(rest, inner)
    if level.size == 1:
        return inner
    peers = [level.peer(number) for number in range(1, level.size)]

    def stage(queries: Pieces, keys: Pieces) -> list[Step]:
        pace = len(inner(queries, keys))
        most = max(2, min(MOST_WAVES, MOST_PARTS // (level.size * pace)))
        waves = max(count for count in range(1, most + 1) if slices // level.size % count == 0)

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
        for present, (next_queries, next_keys) in pairwise(hands):
            steps += fetch_behind(inner(*present), next_queries + next_keys)
        return steps + inner(*hands[-1])

    return stage
