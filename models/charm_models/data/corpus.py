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
from charm_models.data.documents import Document, Findings, Reading, Text
from charm_models.data.files import find_files
from charm_models.data.token_file import START, UNCOUNTED, WHOLE, Tally, TokenFile
from charm_models.data.tokenizing import Encoder
from charm_models.tokenizer.tokenizer import Tokenizer

TOKENS_SAMPLED, MOST_SAMPLES = 1 << 24, 256


@dataclasses.dataclass(frozen=True)
class Corpus:
    """Tokens ``start`` to ``stop`` of a file, which were read from ``sources``."""

    file: TokenFile
    start: int
    stop: int
    sources: tuple[Path, ...] = ()
    findings: Findings = dataclasses.field(default_factory=Findings, compare=False)

    def __len__(self) -> int:
        return self.stop - self.start

    @property
    def fingerprint(self) -> str:
        return f"{self.file.fingerprint}:{self.start}:{self.stop}"

    @property
    def packed(self) -> bool:
        """Whether a sequence can hold several documents."""
        return self.file.tally.documents + self.file.tally.padding > 1

    @functools.cached_property
    def tally(self) -> Tally:
        if len(self) == self.file.size:
            return self.file.tally
        tally = Tally(documents=int(not self.read(0, 1)[1][0]))
        for block in self.blocks():
            tally.add(block)
        return tally

    @property
    def longest_whole(self) -> int:
        """The tokens of the longest document that belongs in one sequence, as a chat does."""
        return packing.longest_whole(self.blocks()) if self.file.tally.whole else 0

    def occurring(self, tokens: Iterable[int]) -> list[int]:
        """Those of ``tokens`` that it has."""
        wanted, found = np.array(list(tokens), np.int32), set()
        for block in self.blocks():
            ids = token_file.ids(block[block != token_file.PADDING])
            found.update(np.unique(ids[np.isin(ids, wanted)]).tolist())
        return sorted(found)

    def sequences(self, length: int) -> int:
        """How many of ``length`` it is cut into. The last token is only a target."""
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
        """Whether each of those tokens is a target of the loss."""
        return self.stored(start, count) & (START | UNCOUNTED) == 0

    def sample_lengths(self, length: int) -> np.ndarray:
        """Of the documents in some evenly spaced sequences of ``length``, as those cut them."""
        sequences = -(-len(self) // length)
        count = min(sequences, MOST_SAMPLES, max(TOKENS_SAMPLED // length, 1))
        flags = (self.read(i * sequences // count * length, length)[1] for i in range(count))
        return np.concatenate(
            [np.diff(np.flatnonzero(np.r_[True, starts[1:], True])) for starts in flags]
        )

    def split(self, fraction: float) -> tuple["Corpus", "Corpus"]:
        """The corpus without its last ``fraction``, and that part. No whole document is cut."""
        cut = self.stop - round(fraction * len(self))
        if self.file.tally.whole:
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
        held_out = Corpus(self.file, cut, self.stop, self.sources, Findings(self.findings.kinds))
        return dataclasses.replace(self, stop=cut), held_out

    def pack(self, length: int) -> "Corpus":
        """Laid out so that sequences of ``length`` cut no conversation. Text stays as it is."""
        if not self.file.tally.whole:
            return self
        findings = Findings()
        file = TokenFile.temporary(packing.pack(self.blocks, length, findings), findings)
        if not file.tally.counted:
            raise ValueError(
                f"no document of {_names(self.sources)} fits whole in {length} tokens;"
                f" the longest needs --length {self.tally.longest}"
            )
        return Corpus(file, 0, file.size, self.sources, self.findings + findings)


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
    reading, of_names, of_contents = Reading(field, format, token_dtype), Findings(), Findings()
    files = find_files(paths, of_names)
    documents = (d for path in files for d in readers.read_documents(path, reading, of_contents))
    date = date or datetime.date.today()
    encoder = Encoder(tokenizer, vocab_size, of_contents, date)
    blocks = encoder.blocks(documents if files else _python_documentation())
    if cache_dir and files and all(path.is_file() for path in files):
        stamps = [(str(p.resolve()), p.stat().st_size, p.stat().st_mtime_ns) for p in files]
        dated = any("strftime_now" in source for source in tokenizer.chat_templates.values())
        coder = sorted(tokenizer.files.items()), tokenizer.end_tokens, vocab_size, dated and date
        key = hashlib.sha256(ascii((token_file.FORMAT_VERSION, stamps, coder, reading)).encode())
        path = cache_dir / f"{key.hexdigest()[:32]}.tokens"
        tokens = _reused(path, of_names) or _kept(path, blocks, of_contents)
    else:
        tokens = TokenFile.temporary(blocks, of_contents)
    if not tokens.tally.counted:
        reason = next(iter(tokens.findings.lines()), "give data with some text in it")
        raise ValueError(f"{_names(paths)} is empty; {reason}")
    return Corpus(tokens, 0, tokens.size, tuple(files), of_names + tokens.findings)


def _reused(path: Path, findings: Findings) -> TokenFile | None:
    if not path.is_file():
        return None
    try:
        (tokens := TokenFile(path.open("rb"))).verify()
    except token_file.Damaged:
        findings.warn("the cache was damaged, and is rebuilt", path)
        return None
    return tokens


def _kept(path: Path, blocks: Iterable[np.ndarray], findings: Findings) -> TokenFile:
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        with Path(scratch, path.name).open("wb") as file:
            TokenFile.write(file, blocks, findings)
            os.fsync(file.fileno())
        Path(scratch, path.name).replace(path)
    return TokenFile(path.open("rb"))


def _python_documentation() -> Iterator[Document]:
    from pydoc_data.topics import topics

    yield Text("\n".join(topics[name] for name in sorted(topics)), "pydoc_data")


def _names(paths: Sequence[str | Path]) -> str:
    return ", ".join(map(str, paths[:3])) + ", ..." * (len(paths) > 3)
