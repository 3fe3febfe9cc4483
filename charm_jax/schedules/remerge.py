"""RM+ (Re-Merge Multistream)."""

from collections import defaultdict

from charm_jax.plans.plan import Pieces, Step, Tile, fetch, invert
from charm_jax.schedules.grid import Level, Stage


def remerge(level: Level) -> Stage:
    """Half of the peers send their keys and the other half their queries, a pair at a time.

    Tiles alternate between the two streams and end on keys, so that every output returns behind
    a tile. A step has one tile: with two, the backward pass needs a third more memory.
    """

    def sends_queries(number: int) -> bool:
        if level.swaps:  # The paper's choice: the bit below the top bit.
            return number > 1 and bool(number >> (number.bit_length() - 2) & 1)
        return (level.size - number) % 2 == 1 and number > 1

    numbers = range(1, level.size)
    # A peer's queries cover the tile that the same peer's keys would, by going the other way.
    query_peers = [invert(level.peer(number)) for number in numbers if sends_queries(number)]
    key_peers = [level.peer(number) for number in numbers if not sends_queries(number)]
    unpaired = len(key_peers) - len(query_peers)

    def stage(queries: Pieces, keys: Pieces) -> list[Step]:
        tiles = [Tile(queries, keys)]
        coming: dict[int, Pieces] = defaultdict(tuple)
        for index, peer in enumerate(key_peers):
            if index >= unpaired:
                visitor = tuple(query.moved(query_peers[index - unpaired]) for query in queries)
                coming[max(len(tiles) - 2, 0)] += visitor  # With the keys of the tile before.
                tiles.append(Tile(visitor, keys))
            lent = tuple(key.moved(peer) for key in keys)
            coming[len(tiles) - 1 if index else 0] += lent
            tiles.append(Tile(queries, lent))
        return [Step((tile,), fetch(coming[index])) for index, tile in enumerate(tiles)]

    return stage
