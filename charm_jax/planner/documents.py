"""The lengths of packed documents, from which the planner makes sequences to estimate on."""

import functools
import math
import statistics
from dataclasses import dataclass

import numpy as np

# The log-normal lengths that a call with segment ids is planned for, since its own documents are
# not known until it runs.
TYPICAL_MEDIAN, TYPICAL_SIGMA = 1000, 1.4
QUANTILES = 2**13
MOST_DRAWN = 2**22  # Documents. Shorter ones are lengthened to stay within it.


@dataclass(frozen=True, eq=False)
class DocumentMix:
    """Lengths of documents. Without ``row`` they are a sample of a corpus. With it they are a
    batch's actual documents, in order, which fill sequences of ``row`` tokens."""

    lengths: np.ndarray
    row: int | None = None

    def packed(self, rows: int, length: int) -> list[np.ndarray]:
        """Packs ``rows`` sequences of ``length`` tokens. For each, gives the positions at which its
        documents start, and then its length."""
        row = self.row or length
        ends = np.cumsum(self.lengths if self.row else self._drawn(rows * length))
        starts = np.arange(rows) * row % ends[-1]
        firsts = np.searchsorted(ends, starts, "right")
        lasts = np.searchsorted(ends, starts + min(row, length))
        return [
            np.concatenate([[0], ends[first:last] - start, [length]])
            for start, first, last in zip(starts, firsts, lasts, strict=True)
        ]

    def _drawn(self, tokens: int) -> np.ndarray:
        """The lengths of shuffled documents that have at least ``tokens`` tokens in all.

        Each length gets its due share of the tokens. A random draw would get too many of the
        longest documents, or none.
        """
        lengths, counts = np.unique(self.lengths.clip(tokens // MOST_DRAWN), return_counts=True)
        owed, per_token = 0.0, tokens / (lengths @ counts)
        for i, length in reversed(list(enumerate(lengths.tolist()))):
            owed += int(counts[i]) * length * per_token
            counts[i] = max(round(owed / length), 0) + (i == 0)
            owed -= int(counts[i]) * length
        # Its stream is the same in every version of NumPy, so all processes choose alike.
        return np.random.RandomState(0).permutation(lengths.repeat(counts))


def checked_mix(lengths: object, batch: int, length: int) -> DocumentMix:
    """The mix for a user's ``document_lengths``. They are taken as the actual documents if they
    fill one sequence or the whole batch exactly."""
    try:
        given = np.asarray(lengths)
    except (TypeError, ValueError):
        given = np.asarray(None)
    if given.ndim != 1 or not given.size or given.dtype.kind not in "iu":
        raise ValueError(
            f"document_lengths has shape {given.shape} and dtype {given.dtype};"
            " give a list of one or more whole numbers"
        )
    if given.min() < 1:
        raise ValueError(f"document_lengths holds {given.min()}; give lengths of at least 1")
    given = np.minimum(given.astype(np.uint64), 2**40).astype(np.int64)  # So that they add up.
    return DocumentMix(given, length if given.sum() in (length, batch * length) else None)


def log_normal(median: float, sigma: float) -> np.ndarray:
    """A sample of log-normal lengths, made of evenly spaced quantiles so that it is always the
    same."""
    normal = [statistics.NormalDist().inv_cdf((i + 0.5) / QUANTILES) for i in range(QUANTILES)]
    logs = math.log(median) + sigma * np.array(normal)
    return np.exp(logs.clip(0, math.log(2**31))).round().astype(np.int64)


@functools.cache
def typical() -> DocumentMix:
    """The mix that is assumed where a call's documents are not known."""
    return DocumentMix(log_normal(TYPICAL_MEDIAN, TYPICAL_SIGMA))
