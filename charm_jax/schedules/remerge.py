"""RM+ (Re-Merge Multistream), of the CHARM+ paper: both keys and queries travel."""

from collections import defaultdict

from charm_jax.plans.plan import Pieces, Step, Tile, fetch, invert
from charm_jax.schedules.grid import Level, Stage


def remerge(level: Level) -> Stage:
    """Half of a device's peers send it their keys, and the other half their queries. One piece of
    each kind is fetched at a time.

    Tiles alternate between fetched queries and fetched keys. The last is on fetched keys, so that
    every output returns while a tile is computed. A step has one tile: with two, the backward pass
    needs a third more memory.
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
        coming: dict[int, Pieces] = defaultdict(tuple)  # What each step fetches.
        for index, peer in enumerate(key_peers):
            if index >= unpaired:
                peer_queries = tuple(
                    query.fetched_from(query_peers[index - unpaired]) for query in queries
                )
                coming[max(len(tiles) - 2, 0)] += peer_queries  # With the previous keys.
                tiles.append(Tile(peer_queries, keys))
            peer_keys = tuple(key.fetched_from(peer) for key in keys)
            coming[len(tiles) - 1 if index else 0] += peer_keys
            tiles.append(Tile(queries, peer_keys))
        return [Step((tile,), fetch(coming[index])) for index, tile in enumerate(tiles)]

    return stage
