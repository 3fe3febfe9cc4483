"""Sequence packing for documents that must not be cut, such as conversations.

These are called whole documents, and carry the flag `WHOLE`.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from charm_models.data.documents import Diagnostics
from charm_models.data.token_file import PADDING, START, STORED_DTYPE, UNCOUNTED, WHOLE

OPEN_SEQUENCES = 64


def pack(
    source: Callable[[], Iterable[np.ndarray]], length: int, diagnostics: Diagnostics
) -> Iterator[np.ndarray]:
    """First the documents that may be cut, end to end; then sequences of whole ones, padded.

    A whole document that is too long is cut like text if all of it counts. Otherwise it is left
    out, since its later part would be answers to questions that they can't see.
    """
    size = 0
    for number, (whole, parts) in enumerate(_documents(source()), 1):
        if whole:
            document = np.concatenate(list(parts))
            if len(document) <= length:
                continue
            if (document & UNCOUNTED).any():
                message = f"longer than --length {length}, so left out; raise that to train on all"
                counted = int(np.count_nonzero(document & PADDING == 0))
                amounts = {"tokens": len(document), "that would count in the loss": counted}
                diagnostics.warn(message, f"document {number:,}", amounts)
                continue
            parts = iter([document])
        for part in parts:
            size += len(part)
            yield part & ~np.uint32(WHOLE)
    yield _padding(-size % length)
    kept = (np.concatenate(list(parts)) for whole, parts in _documents(source()) if whole)
    yield from _best_fit((each & ~np.uint32(WHOLE) for each in kept if len(each) <= length), length)


def longest_whole(blocks: Iterable[np.ndarray]) -> int:
    """The least length at which `pack` leaves out no document and cuts none that is whole."""
    return max((sum(map(len, parts)) for whole, parts in _documents(blocks) if whole), default=0)


def _best_fit(documents: Iterable[np.ndarray], length: int) -> Iterator[np.ndarray]:
    """Each goes in the fullest open sequence that has room. If none has, the fullest is closed."""
    sequences: list[list[np.ndarray]] = [[] for _ in range(OPEN_SEQUENCES)]
    room = np.full(OPEN_SEQUENCES, length)
    for document in documents:
        fits = room >= len(document)
        best = int(np.argmin(np.where(fits, room, length + 1 + room)))
        if not fits[best]:
            yield np.concatenate([*sequences[best], _padding(room[best])])
            sequences[best], room[best] = [], length
        sequences[best].append(document)
        room[best] -= len(document)
    for sequence, left in zip(sequences, room, strict=True):
        if sequence:
            yield np.concatenate([*sequence, _padding(left)])


def _documents(blocks: Iterable[np.ndarray]) -> Iterator[tuple[bool, Iterator[np.ndarray]]]:
    """Yields, for each document, whether it is whole and an iterator of its blocks."""

    def numbered() -> Iterator[tuple[tuple[int, bool], np.ndarray]]:
        key = 0, False
        for block in blocks:
            for part in filter(len, np.split(block, np.flatnonzero(block & START))):
                if part[0] & START:
                    key = key[0] + 1, bool(part[0] & WHOLE)
                yield key, part

    for (_, whole), parts in itertools.groupby(numbered(), lambda pair: pair[0]):
        yield whole, (part for _, part in parts)


def _padding(size: int) -> np.ndarray:
    return np.full(size, PADDING, STORED_DTYPE)
