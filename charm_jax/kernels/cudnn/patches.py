"""Covers a causal tile with what cuDNN has masks for: whole rectangles, and causal squares."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from charm_jax.masks.operations import HIGHEST
from charm_jax.masks.static_mask import StaticMask

Run = tuple[int, int]  # A start and a stop.


class Patch(NamedTuple):
    keys: Run
    causal: bool


class Cover(NamedTuple):
    """With each side's runs of slots put in the given order, positions rise. Bands of those rows
    follow one another, and each sees the keys of its patches."""

    query_order: tuple[Run, ...]
    key_order: tuple[Run, ...]
    bands: tuple[tuple[Run, tuple[Patch, ...]], ...]


def whole(queries: int, keys: int) -> Cover:
    rows, columns = (0, queries), (0, keys)
    return Cover((rows,), (columns,), ((rows, (Patch(columns, causal=False),)),))


def cover(queries: np.ndarray, keys: np.ndarray, causal: StaticMask) -> Cover:
    """From each side's positions."""
    query_order, key_order = (np.argsort(x, kind="stable") for x in (queries, keys))
    queries, keys = queries[query_order], keys[key_order]
    _, stop = causal.clip_to_window(queries, np.full_like(queries, HIGHEST), queries, queries)
    seen = np.searchsorted(keys, stop)
    # Each row on a diagonal sees one key more than the row before.
    diagonal = np.searchsorted(keys, stop - 1) < seen
    level = 2 * (seen - np.arange(len(seen)) * diagonal) + diagonal
    bands = []
    for start, end in _runs(np.diff(level) != 0):
        edge = int(seen[start] - diagonal[start])
        patches = Patch((0, edge), causal=False), Patch((edge, int(seen[end - 1])), causal=True)
        bands.append(((start, end), tuple(x for x in patches if x.keys[0] < x.keys[1])))
    return Cover(_slots(query_order), _slots(key_order), tuple(bands))


def _runs(breaks: np.ndarray) -> list[Run]:
    return list(pairwise([0, *(np.flatnonzero(breaks) + 1).tolist(), len(breaks) + 1]))


def _slots(order: np.ndarray) -> tuple[Run, ...]:
    return tuple((int(order[a]), int(order[b - 1]) + 1) for a, b in _runs(np.diff(order) != 1))
