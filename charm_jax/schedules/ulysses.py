"""Ulysses: an all-to-all that trades shards of the sequence for slices of batch × key heads."""

import math
from itertools import pairwise

from charm_jax.plans.plan import Cut, Pieces, Step, fetch, prefetch
from charm_jax.schedules.grid import Level, Stage, single_tile
from charm_jax.schedules.ring import ring

MOST_WAVES = 4
# Of waves × team members × inner steps. Each wave repeats the whole program, so a large program
# gets only two waves.
MOST_PARTS = 64


def ulysses(level: Level, slices: int, inner: Stage = single_tile) -> Stage:
    """Each member of a team fetches its own slice of every member's queries and keys, and runs
    ``inner`` on them. This must be the outermost stage, since only a shard at home can be cut.

    ``slices`` is batch × key heads. With several slices for each member, the all-to-all goes in
    *waves*, each fetched while the one before is computed. With too few for the team, it runs among
    gcd(team size, slices) neighbours, and a ring joins those smaller teams.
    """
    rest, level = level.split(math.gcd(level.size, slices))
    inner = ring(rest, inner)
    if level.size == 1:
        return inner
    peers = [level.peer(number) for number in range(1, level.size)]

    def stage(queries: Pieces, keys: Pieces) -> list[Step]:
        return_steps = len(inner(queries, keys))
        most = max(2, min(MOST_WAVES, MOST_PARTS // (level.size * return_steps)))
        waves = max(count for count in range(1, most + 1) if slices // level.size % count == 0)

        def wave_pieces(home: Pieces, wave: int) -> Pieces:
            """One side's pieces in a wave: this device's slice of its own shard and of each
            peer's."""
            (shard,) = home
            taken = level.rank * waves + wave
            pieces = [shard.view(Cut(slices=level.size * waves, slice_by_owner=taken))]
            for peer in peers:
                given = taken.copy()
                given[peer] = taken
                view = shard.view(Cut(slices=level.size * waves, slice_by_owner=given))
                pieces.append(view.fetched_from(peer, return_steps=return_steps))
            return tuple(pieces)

        pieces_by_wave = [
            (wave_pieces(queries, wave), wave_pieces(keys, wave)) for wave in range(waves)
        ]
        steps = [Step(fetches=fetch(pieces_by_wave[0][0] + pieces_by_wave[0][1]))]
        for current, (next_queries, next_keys) in pairwise(pieces_by_wave):
            steps += prefetch(inner(*current), next_queries + next_keys)
        return steps + inner(*pieces_by_wave[-1])

    return stage
