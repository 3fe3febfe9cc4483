"""The fraction of each tile that a kernel computes, once it skips the blocks that the mask and the
packed documents leave empty."""

import functools
import math
from collections import Counter

import numpy as np

from charm_jax import layouts
from charm_jax.planner import documents
from charm_jax.planner.documents import DocumentMix
from charm_jax.planner.problem import Problem
from charm_jax.plans.halo import Halo
from charm_jax.plans.plan import Pieces, Side, Tile

# Kernels skip whole blocks, so on average they work half a block past a mask's edge.
BLOCK = 128
MOST_SAMPLED = 64  # The devices that are searched for the busiest one.
MOST_SEQUENCES = 32  # The sequences that are packed from a mix of documents.
MOST_COUNTED = 2**21  # Pairs of a query block and a key shard. Beyond it, fewer sequences are used.


class TileDensity:
    """``fractions[sequence, i, j]`` is the fraction that is computed of query shard i against key
    shard j, for each of a sample of sequences."""

    def __init__(self, problem: Problem, fractions: np.ndarray) -> None:
        self.problem, self.fractions = problem, fractions
        self._by_rows: dict[int, np.ndarray] = {}

    def busiest_pairs(self, tile: Tile) -> float:
        """The (query, key) pairs that the busiest device computes in a tile, which the others wait
        for, as a mean over batches.

        It looks at a sample of the devices, which is smaller for a tile of many pieces.
        """
        first, heights, widths = tile.queries[0], self._sizes(tile.queries), self._sizes(tile.keys)
        area = len(tile.queries) * len(tile.keys)
        sample = _sample(self.problem.devices, max(2, min(MOST_SAMPLED, MOST_SAMPLED**2 // area)))
        parts = math.gcd(first.cut.slices, self.problem.batch) if len(self.fractions) > 1 else 1
        part = first.slice[sample] // (first.cut.slices // parts) if parts > 1 else 0
        fractions = self._batches(parts)
        if area == 1:
            (key,) = tile.keys
            found = fractions[:, part, first.owner[sample], key.owner[sample]].max(1)
            return heights[0] * widths[0] * float(found.sum()) / len(found)
        rows, columns = (np.array([p.owner[sample] for p in tile.pieces(side)]) for side in Side)
        tiles = fractions[:, part, rows[:, None], columns]
        return float(np.einsum("qk,bqkd->bd", np.outer(heights, widths), tiles).max(1).mean())

    def _sizes(self, pieces: Pieces) -> list[float]:
        """How many of its shard's tokens each piece has the work of. A shard's halos share all."""
        halos = Counter(p.owner.tobytes() for p in pieces if isinstance(p.cut, Halo))
        return [
            self.problem.tokens(p.side) / halos[p.owner.tobytes()]
            if isinstance(p.cut, Halo)
            else float(self.problem.size(p))
            for p in pieces
        ]

    def _batches(self, parts: int) -> np.ndarray:
        """The mean fractions, ``[batch, part, i, j]``, of the sequences grouped into batches. Each
        batch is cut into ``parts``, as Ulysses cuts it among devices."""
        if parts not in self._by_rows:
            count, batch = len(self.fractions), self.problem.batch
            rows = min(batch // parts, count)
            taken = np.arange(max(count // batch, 1) * parts * rows).reshape(-1, parts, rows)
            self._by_rows[parts] = self.fractions[taken % count].mean(2)
        return self._by_rows[parts]


def mix_of(problem: Problem) -> DocumentMix | None:
    """The documents to plan for, or ``None`` if the call has none. Segment ids are ignored where
    queries and keys differ in length, since they are then not the same tokens."""
    if not problem.segmented or problem.query_tokens != problem.key_tokens:
        return None
    return problem.documents or documents.typical()


@functools.lru_cache(maxsize=4)
def of(problem: Problem) -> TileDensity | None:
    """The density of a problem's tiles, or ``None`` if every tile is computed whole."""
    length, likely = problem.devices * problem.key_tokens, problem.likely_mask
    area = problem.query_tokens * problem.key_tokens
    if (mix := mix_of(problem)) is not None:
        counted = problem.devices**2 * math.ceil(problem.query_tokens / BLOCK)
        count = max(1, min(MOST_SEQUENCES, MOST_COUNTED // counted))
        if mix.row is not None:
            count = min(count, int(mix.lengths.sum()) // mix.row)
        fractions = np.stack([_live_fractions(problem, x) for x in mix.packed(count, length)])
    elif not likely.hides:
        return None
    elif problem.layout == "snake":  # Its blocks may be whole runs, or straddle distant ones.
        everything = np.array([0, max(length, problem.devices * problem.query_tokens)])
        fractions = _live_fractions(problem, everything)[None]
    else:
        fractions = (
            np.where(
                problem.visible_pairs(likely) > 0, problem.visible_pairs(likely, BLOCK // 2), 0
            )[None]
            / area
        )
    if not likely.is_window:
        fractions = np.minimum(fractions, problem.visible_pairs(likely, BLOCK // 2) / area)
    return TileDensity(problem, fractions)


def _live_fractions(problem: Problem, edges: np.ndarray) -> np.ndarray:
    """``[i, j]``: the fraction of each tile's blocks that the window and the documents leave, in a
    sequence whose documents start at ``edges``.

    A block of queries sees one range of positions, and so one range of each key shard's slots.
    """
    layout, shards = problem.layout, problem.devices
    queries, keys = problem.query_tokens, problem.key_tokens
    shard = np.arange(shards)
    firsts = np.arange(0, queries, BLOCK)
    # A huge problem is sampled. The stride is odd, so that it meets forward and reversed rounds.
    firsts = firsts[:: min(shards**2 * len(firsts) // (8 * MOST_COUNTED), len(firsts) // 2) | 1]
    found = np.zeros((shards, shards))
    for some in np.array_split(firsts, math.ceil(len(firsts) * shards**2 / MOST_COUNTED)):
        low, high = (
            layouts.position_at(layout, shard[:, None], shards, queries, slots)
            for slots in (some, np.minimum(some + BLOCK, queries) - 1)
        )
        start = edges[np.searchsorted(edges, low, "right") - 1]
        stop = edges[np.searchsorted(edges, high, "right")]
        start, stop = problem.likely_mask.clip_to_window(start, stop, low, high)
        first, last = (
            layouts.tokens_before(layout, shard, shards, keys, x[..., None]) for x in (start, stop)
        )
        slots = np.minimum(-(-last // BLOCK) * BLOCK, keys) - first // BLOCK * BLOCK
        found += np.where((first < keys) & (start < stop)[..., None], slots, 0).sum(1)
    return found / (len(firsts) * keys)


@functools.lru_cache(maxsize=64)
def _sample(devices: int, most: int) -> np.ndarray:
    return np.linspace(0, devices - 1, min(devices, most)).astype(int)
