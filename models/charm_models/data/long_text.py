"""Tokenizes a text too long to hold, and gives the tokens that it would have as a whole.

No cut is safe for every tokenizer: some put a mark before each text, and some join words. So the
windows overlap, and their tokens are spliced where both agree with those of the overlap alone.
"""

import itertools
from collections.abc import Iterable, Iterator

import numpy as np

from charm_models.tokenizer.tokenizer import Tokenizer

OVERLAP = 512  # Characters.
WINDOWS_AT_ONCE = 16  # Keeps a tokenizer's threads busy.


def encode(tokenizer: Tokenizer, blocks: Iterable[str]) -> Iterator[np.ndarray]:
    """Yields the tokens of a text that comes in blocks, without start tokens."""
    windows = _windows(tokenizer, iter(blocks))
    _, text, _, first = next(windows)
    held, size, given = [text], len(text), 0  # The text since the last splice, and its tokens out.
    tokens: np.ndarray | None = first
    next_try = 0
    for overlap, block, shared, following in windows:
        if tokens is None and size >= next_try:
            tokens = tokenizer.encode_pieces(["".join(held)])[0]
        if tokens is not None:
            cut = common_start(shared, following)
            stop = len(tokens) - len(shared) + cut
            if stop >= given and cut + common_start(shared[::-1], tokens[::-1]) > len(shared):
                yield tokens[given:stop]
                held, size = [overlap, block], len(overlap) + len(block)
                tokens, given = following, cut
                continue
            # As in a long run of one character. Waiting for twice the text keeps the time linear.
            tokens, next_try = None, 2 * size
        held.append(block)
        size += len(block)
    yield (tokenizer.encode_pieces(["".join(held)])[0] if tokens is None else tokens)[given:]


def common_start(first: np.ndarray, second: np.ndarray) -> int:
    """The length of the common prefix."""
    size = min(len(first), len(second))
    return int(np.argmax(np.append(first[:size] != second[:size], True)))


def _windows(
    tokenizer: Tokenizer, blocks: Iterator[str]
) -> Iterator[tuple[str, str, np.ndarray, np.ndarray]]:
    """Yields, for each block: the overlap before it, the block, and the tokens of the overlap alone
    and of the two joined.
    """
    last = ""
    while group := list(itertools.islice(blocks, WINDOWS_AT_ONCE)):
        *overlaps, last = itertools.accumulate(group, lambda a, b: (a + b)[-OVERLAP:], initial=last)
        shared = tokenizer.encode_pieces(overlaps)
        whole = tokenizer.encode_pieces([a + b for a, b in zip(overlaps, group, strict=True)])
        yield from zip(overlaps, group, shared, whole, strict=True)
