"""A corpus: the tokens of some files, or a part of them."""

import dataclasses
import datetime
import functools
import hashlib
import os
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from charm_models.data import packing, readers, token_file
from charm_models.data.documents import Diagnostics, Document, ReadOptions, Text
from charm_models.data.files import find_files
from charm_models.data.token_file import START, UNCOUNTED, WHOLE, TokenFile, TokenStats
from charm_models.data.tokenizing import Encoder
from charm_models.tokenizer.tokenizer import Tokenizer

TOKENS_SAMPLED, MAX_SAMPLES = 1 << 24, 256


@dataclasses.dataclass(frozen=True)
class Corpus:
    """Tokens ``start`` to ``stop`` of a file, which were read from ``sources``."""

    file: TokenFile
    start: int
    stop: int
    sources: tuple[Path, ...] = ()
    diagnostics: Diagnostics = dataclasses.field(default_factory=Diagnostics, compare=False)

    def __len__(self) -> int:
        return self.stop - self.start

    @property
    def fingerprint(self) -> str:
        return f"{self.file.fingerprint}:{self.start}:{self.stop}"

    @property
    def packed(self) -> bool:
        """Whether a sequence can hold several documents."""
        return self.file.stats.documents + self.file.stats.padding > 1

    @functools.cached_property
    def stats(self) -> TokenStats:
        if len(self) == self.file.size:
            return self.file.stats
        stats = TokenStats(documents=int(not self.read(0, 1)[1][0]))
        for block in self.blocks():
            stats.add(block)
        return stats

    @property
    def longest_whole(self) -> int:
        """The length of the longest document that must not be cut, such as a conversation."""
        return packing.longest_whole(self.blocks()) if self.file.stats.whole else 0

    def occurring(self, tokens: Iterable[int]) -> list[int]:
        """Those of ``tokens`` that occur in the corpus."""
        wanted, found = np.array(list(tokens), np.int32), set()
        for block in self.blocks():
            ids = token_file.ids(block[block != token_file.PADDING])
            found.update(np.unique(ids[np.isin(ids, wanted)]).tolist())
        return sorted(found)

    def sequences(self, length: int) -> int:
        """How many sequences of ``length`` the corpus gives. Its last token is only a target."""
        return -(-(len(self) - 1) // length)

    def blocks(self) -> Iterator[np.ndarray]:
        return self.file.blocks(self.start, self.stop)

    def stored(self, start: int, count: int) -> np.ndarray:
        return self.file.read(self.start + start, min(self.start + start + count, self.stop))

    def read(self, start: int, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Up to ``count`` tokens, and whether each starts a document."""
        stored = self.stored(start, count)
        return token_file.ids(stored), stored & START != 0

    def counted(self, start: int, count: int) -> np.ndarray:
        """Whether each of the ``count`` tokens from ``start`` is a target of the loss."""
        return self.stored(start, count) & (START | UNCOUNTED) == 0

    def sample_lengths(self, length: int) -> np.ndarray:
        """The documents' lengths in a sample of sequences of ``length``, for the planner."""
        sequences = -(-len(self) // length)
        count = min(sequences, MAX_SAMPLES, max(TOKENS_SAMPLED // length, 1))
        flags = (self.read(i * sequences // count * length, length)[1] for i in range(count))
        return np.concatenate(
            [np.diff(np.flatnonzero(np.r_[True, starts[1:], True])) for starts in flags]
        )

    def split(self, fraction: float) -> tuple["Corpus", "Corpus"]:
        """The training part, and the last ``fraction`` held out. No conversation is cut."""
        cut = self.stop - round(fraction * len(self))
        if self.file.stats.whole:
            before = self.file.read(
                max(cut - self.file.longest, self.start), min(cut + 1, self.stop)
            )
            back = int(np.argmax(before[::-1] & START))
            cut = min(cut, self.stop - 1) - back if before[-1 - back] & WHOLE else cut
        if not self.start + 2 <= cut <= self.stop - 2:
            raise ValueError(
                f"holding out {fraction} of {len(self)} tokens leaves one part with under 2;"
                " choose another fraction or give more data"
            )
        held_out = Corpus(
            self.file, cut, self.stop, self.sources, Diagnostics(self.diagnostics.kinds)
        )
        return dataclasses.replace(self, stop=cut), held_out

    def pack(self, length: int) -> "Corpus":
        """The corpus reordered and padded so that sequences of ``length`` cut no conversation."""
        if not self.file.stats.whole:
            return self
        diagnostics = Diagnostics()
        file = TokenFile.temporary(packing.pack(self.blocks, length, diagnostics), diagnostics)
        if not file.stats.counted:
            raise ValueError(
                f"no document of {_names(self.sources)} fits whole in {length} tokens;"
                f" the longest needs --length {self.stats.longest}"
            )
        return Corpus(file, 0, file.size, self.sources, self.diagnostics + diagnostics)


def load_corpus(
    paths: Sequence[str | Path],
    tokenizer: Tokenizer,
    vocab_size: int,
    *,
    field: str | None = None,
    format: str | None = None,
    token_dtype: str | None = None,
    cache_dir: Path | None = None,
    date: datetime.date | None = None,
) -> Corpus:
    """Checks and tokenizes files, folders and globs; with none, Python's own documentation.

    The tokens go to a temporary file, or to one in ``cache_dir`` that later calls reuse. A chat
    template that writes the date gets ``date``, or else today's.
    """
    options, file_diagnostics, content_diagnostics = (
        ReadOptions(field, format, token_dtype),
        Diagnostics(),
        Diagnostics(),
    )
    files = find_files(paths, file_diagnostics)
    documents = (
        d for path in files for d in readers.read_documents(path, options, content_diagnostics)
    )
    date = date or datetime.date.today()
    encoder = Encoder(tokenizer, vocab_size, content_diagnostics, date)
    blocks = encoder.blocks(documents if files else _python_documentation())
    if cache_dir and files and all(path.is_file() for path in files):
        stamps = [(str(p.resolve()), p.stat().st_size, p.stat().st_mtime_ns) for p in files]
        dated = any("strftime_now" in source for source in tokenizer.chat_templates.values())
        tokenizer_key = (
            sorted(tokenizer.files.items()),
            tokenizer.end_tokens,
            vocab_size,
            dated and date,
        )
        key = hashlib.sha256(
            ascii((token_file.FORMAT_VERSION, stamps, tokenizer_key, options)).encode()
        )
        path = cache_dir / f"{key.hexdigest()[:32]}.tokens"
        tokens = _read_cache(path, file_diagnostics) or _write_cache(
            path, blocks, content_diagnostics
        )
    else:
        tokens = TokenFile.temporary(blocks, content_diagnostics)
    if not tokens.stats.counted:
        reason = next(iter(tokens.diagnostics.lines()), "give data with some text in it")
        raise ValueError(f"{_names(paths)} is empty; {reason}")
    return Corpus(tokens, 0, tokens.size, tuple(files), file_diagnostics + tokens.diagnostics)


def _read_cache(path: Path, diagnostics: Diagnostics) -> TokenFile | None:
    if not path.is_file():
        return None
    try:
        (tokens := TokenFile(path.open("rb"))).verify()
    except token_file.Damaged:
        diagnostics.warn("the cache was damaged, and is rebuilt", path)
        return None
    return tokens


def _write_cache(path: Path, blocks: Iterable[np.ndarray], diagnostics: Diagnostics) -> TokenFile:
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        with Path(scratch, path.name).open("wb") as file:
            TokenFile.write(file, blocks, diagnostics)
            os.fsync(file.fileno())
        Path(scratch, path.name).replace(path)
    return TokenFile(path.open("rb"))


def _python_documentation() -> Iterator[Document]:
    from pydoc_data.topics import topics

    yield Text("\n".join(topics[name] for name in sorted(topics)), "pydoc_data")


def _names(paths: Sequence[str | Path]) -> str:
    return ", ".join(map(str, paths[:3])) + ", ..." * (len(paths) > 3)
