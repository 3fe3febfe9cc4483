"""RM+ (Re-Merge Multistream)."""

from itertools import zip_longest

from charm_jax.plans.plan import Pieces, Step, Tile, fetch, invert
from charm_jax.schedules.grid import Level, Stage


def remerge(level: Level) -> Stage:
    """Half of the peers send their keys, and the other half their queries, in pairs."""

    def sends_queries(number: int) -> bool:
        if level.swaps:  # The paper's choice: the bit below the top bit.
            return number > 1 and bool(number >> (number.bit_length() - 2) & 1)
        return (level.size - number) % 2 == 1 and number > 1

    numbers = range(1, level.size)
    # A peer's queries cover the tile that the same peer's keys would, by going the other way.
    query_peers = [invert(level.peer(number)) for number in numbers if sends_queries(number)]
    key_peers = [level.peer(number) for number in numbers if not sends_queries(number)]

    def stage(queries: Pieces, keys: Pieces) -> list[Step]:
        visitors = [tuple(query.moved(peer) for query in queries) for peer in query_peers]
        lent = [tuple(key.moved(peer) for key in keys) for peer in key_peers]
        # A round is its tiles and what they need fetched. Spare keys, with no pair, go first.
        spare = len(lent) - len(visitors)
        rounds: list[tuple[tuple[Tile, ...], Pieces]] = [((Tile(queries, keys),), ())]
        rounds += [((Tile(queries, block),), block) for block in lent[:spare]]
        rounds += [
            ((Tile(visitor, keys), Tile(queries, block)), visitor + block)
            for visitor, block in zip(visitors, lent[spare:], strict=True)
        ]
        steps = [
            Step(tiles, fetch(following[1] if following else ()))
            for (tiles, _), following in zip_longest(rounds, rounds[1:])
        ]
        # The last visitor goes first, so that its output returns behind the last keys' tile.
        return steps[:-1] + [Step((tile,)) for tile in steps[-1].tiles]

    return stage
