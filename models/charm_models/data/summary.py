"""What a corpus holds, in figures and words."""

import collections
import itertools

import numpy as np

from charm_models.data.corpus import Corpus
from charm_models.data.token_file import TokenStats
from charm_models.tokenizer.tokenizer import Tokenizer

SAMPLE_TOKENS, RUN_TOKENS, MAX_RUNS = 1 << 16, 80, 12


def describe(corpus: Corpus) -> str:
    stats, files = corpus.stats, corpus.sources
    source = f"{len(files):,} files from {files[0]} on" if files[1:] else next(iter(files), None)
    padding = stats.padding / len(corpus)
    return (
        f"{source or 'the documentation of Python'}: {stats.documents:,} document(s) of"
        f" {', '.join(corpus.diagnostics.kinds)}; {stats.tokens:,} tokens, of which"
        f" {stats.counted / stats.tokens:.1%} count in the loss"
        + f"; {padding:.1%} of the sequences is padding"
        * bool(padding)
    )


def lengths(corpus: Corpus) -> dict[str, int]:
    """The shortest, median, 90th percentile and longest of the documents' lengths, in tokens."""
    stats, counts = TokenStats(), collections.Counter[int]()
    for block in corpus.blocks():
        counts.update(stats.add(block).tolist())
    counts[stats.last] += 1
    sizes, weights = zip(*sorted(counts.items()), strict=True)
    shares = {"shortest": 0, "median": 0.5, "90th_percentile": 0.9, "longest": 1}
    found = np.quantile(sizes, list(shares.values()), weights=weights, method="inverted_cdf")
    return dict(zip(shares, map(int, found), strict=True))


def sample(corpus: Corpus, tokenizer: Tokenizer) -> str:
    """The first document, with «the tokens that count» marked and long runs cut short."""
    tokens, starts = corpus.read(0, SAMPLE_TOKENS)
    size = int(np.argmax(np.append(starts[1:], True))) + 1
    counted = corpus.counted(0, size)
    edges = np.flatnonzero(np.diff(counted)) + 1

    def shown(start: int, stop: int) -> str:
        if stop - start > RUN_TOKENS:
            half = RUN_TOKENS // 2
            return f"{shown(start, start + half)} … {shown(stop - half, stop)}"
        if tokenizer.is_bytes and "token ids" in corpus.diagnostics.kinds:
            return " ".join(map(str, tokens[start:stop]))
        # A token's leading space shows only after other text.
        before, both = (tokenizer.decode(tokens[:end], False) for end in (start, stop))
        return both[len(before.rstrip("\ufffd")) :]

    runs = list(itertools.pairwise([0, *edges, size]))
    marked = (f"«{shown(a, b)}»" if counted[a] else shown(a, b) for a, b in runs[:MAX_RUNS])
    return "".join(marked) + " …" * (len(runs) > MAX_RUNS or size == SAMPLE_TOKENS)
