"""Ulysses: an all-to-all that trades shards of the sequence for slices of batch × key heads."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

from charm_jax.plans.plan import Cut, Pieces, Side, Span, Step, Tile, Transfer, fetch, prefetch
from charm_jax.schedules.grid import Grid, Level, Stage, single_tile
from charm_jax.schedules.ring import ring

MOST_WAVES = 4
# Of waves × team members × inner steps. Each wave repeats the whole program, so a large program
# gets only two waves.
MOST_PARTS = 64


def ulysses(level: Level, grid: Grid, inner: Stage = single_tile) -> Stage:
    """Each member of a team fetches its own slice of every member's queries and keys, and runs
    ``inner`` on them. This must be the outermost stage, since only a shard at home can be cut.

    The slices are of batch × key heads. With several for each member, the all-to-all goes in
    *waves*, each fetched while the one before is computed. With one for each, the keys come at
    once, and the query heads that share them come in waves. With too few for the team, it runs
    among gcd(team size, slices) neighbours, and a ring joins those smaller teams.
    """
    rest, level = level.split(math.gcd(level.size, grid.slices))
    inner = ring(rest, inner)
    if level.size == 1:
        return inner
    peers = [level.peer(number) for number in range(1, level.size)]

    def in_waves(home: Pieces, waves: int, return_steps: int) -> list[Pieces]:
        """One side's pieces in each wave: this device's slice of its own shard and of each
        peer's."""
        (shard,), found = home, []
        for wave in range(waves):
            taken = level.rank * waves + wave
            pieces = [shard.view(Cut(slices=level.size * waves, slice_by_owner=taken))]
            for peer in peers:
                given = taken.copy()
                given[peer] = taken
                view = shard.view(Cut(slices=level.size * waves, slice_by_owner=given))
                pieces.append(view.fetched_from(peer, return_steps=return_steps))
            found.append(tuple(pieces))
        return found

    def stage(queries: Pieces, keys: Pieces) -> list[Step]:
        inner_steps = len(inner(queries, keys))
        most = max(2, min(MOST_WAVES, MOST_PARTS // (level.size * inner_steps)))
        if grid.slices == level.size and inner_steps * level.size * 2 <= MOST_PARTS:
            # Only a last wave's results and a first wave's data are exposed, beside all the keys'.
            # So a third wave saves little, and costs as many launches as the second.
            counts = [count for count in range(2, most + 1) if grid.group_heads % count == 0]
            if counts:
                query_waves, (key_pieces,) = in_waves(queries, counts[0], 1), in_waves(keys, 1, 1)
                return _by_query_heads(inner, query_waves, key_pieces)

        each = grid.slices // level.size
        waves = max(count for count in range(1, most + 1) if each % count == 0)
        by_wave = list(
            zip(*(in_waves(x, waves, inner_steps) for x in (queries, keys)), strict=True)
        )
        steps = [Step(fetches=fetch(by_wave[0][0] + by_wave[0][1]))]
        for current, (next_queries, next_keys) in pairwise(by_wave):
            steps += prefetch(inner(*current), next_queries + next_keys)
        return steps + inner(*by_wave[-1])

    return stage


def _by_query_heads(inner: Stage, waves: Sequence[Pieces], keys: Pieces) -> list[Step]:
    """Runs ``inner`` once on all the waves of queries, so that no key travels twice, and splits
    each of its steps into one for each wave."""
    wave_of = {piece.cut: wave for wave, pieces in enumerate(waves) for piece in pieces}

    def share(step: Step, wave: int) -> Step:
        tiles = tuple(
            Tile(tuple(piece for piece in tile.queries if wave_of[piece.cut] == wave), tile.keys)
            for tile in step.tiles
        )
        of_queries = [t for t in step.fetches if wave_of.get(t.source.cut) == wave]
        of_keys = [_part(t, wave, len(waves)) for t in step.fetches if t.source.side is Side.KEY]
        return Step(tiles, (*of_queries, *of_keys))

    whole = inner(tuple(piece for pieces in waves for piece in pieces), keys)
    steps = [share(step, wave) for step in whole for wave in range(len(waves))]
    for wave, following in enumerate(waves[1:]):
        steps[wave] = steps[wave]._replace(fetches=steps[wave].fetches + fetch(following))
    # Streamed keys' gradients have two hops home. A tile on the team's own keys can hide the first.
    moved = [transfer.target for step in whole for transfer in step.fetches]
    if moved and all(piece.side is Side.KEY and not piece.relayed for piece in moved):
        own = steps[len(waves) - 1]
        steps[len(waves) - 1] = own._replace(
            tiles=tuple(replace(tile, last_in_backward=True) for tile in own.tiles)
        )
    return [Step(fetches=fetch(waves[0] + keys)), *steps]


def _part(transfer: Transfer, index: int, count: int) -> Transfer:
    """One of ``count`` equal parts of the transfer."""
    start, stop, of = transfer.part
    first = start * count + index * (stop - start)
    return transfer._replace(part=Span(first, first + stop - start, of * count))
