"""The tokenized corpus on disk, written once and then read at random.

Format 3 is the tokens, a summary in JSON, and the summary's size and CRC-32. All but the summary
are little-endian uint32s. A token is stored as twice its id, plus the flags below. Format 2 is the
same, without the amounts in the summary's diagnostics.
"""

import dataclasses
import hashlib
import json
import os
import struct
import tempfile
import threading
import weakref
import zlib
from collections.abc import Iterable, Iterator
from typing import IO

import numpy as np

from charm_models.data.documents import Diagnostics

FORMAT_VERSION = 3
STORED_DTYPE, FOOTER = np.dtype("<u4"), struct.Struct("<II")
START = 1  # The first token of a document.
WHOLE = 1 << 30  # With START: the document belongs in one sequence.
UNCOUNTED = 1 << 31  # The token is not a target of the loss.
PADDING = START | UNCOUNTED
MAX_TOKEN = (WHOLE >> 1) - 1
TOKENS_AT_ONCE = 1 << 18


class Damaged(Exception):
    pass


@dataclasses.dataclass
class TokenStats:
    """Running counts over stored tokens. The blocks that are added may end inside a document."""

    documents: int = 0
    whole: int = 0
    tokens: int = 0
    counted: int = 0
    padding: int = 0
    longest: int = 0
    last: int = 0

    def add(self, block: np.ndarray) -> np.ndarray:
        """Counts a block, and returns the lengths of the documents that ended in it."""
        real = block[block != PADDING]
        (starts,) = np.nonzero(real & START)
        *_, self.last = lengths = np.diff(starts, prepend=-self.last, append=len(real)).tolist()
        self.longest = max(self.longest, *lengths)
        self.documents += len(starts)
        self.whole += int(np.count_nonzero(real & WHOLE))
        self.tokens += len(real)
        self.counted += int(np.count_nonzero(real & PADDING == 0))
        self.padding += len(block) - len(real)
        return np.array([length for length in lengths[:-1] if length], int)


class TokenFile:
    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._lock = file, threading.Lock()
        weakref.finalize(self, file.close)
        try:
            end = file.seek(-FOOTER.size, os.SEEK_END)
            size, checksum = FOOTER.unpack(file.read())
            self.size = file.seek(end - size) // STORED_DTYPE.itemsize
        except (OSError, ValueError) as error:
            raise Damaged from error
        if not 0 < size < 1 << 24 or zlib.crc32(text := file.read(size)) != checksum:
            raise Damaged
        summary = json.loads(text)
        if summary["format_version"] not in range(2, FORMAT_VERSION + 1):
            raise Damaged
        self.stats, found = TokenStats(**summary["tally"]), summary["findings"]
        self.diagnostics = Diagnostics(found["kinds"], found["warnings"], found.get("amounts", {}))
        self.fingerprint: str = summary["fingerprint"]

    @property
    def longest(self) -> int:
        """The longest document's length in tokens."""
        return self.stats.longest

    @classmethod
    def temporary(cls, blocks: Iterable[np.ndarray], diagnostics: Diagnostics) -> "TokenFile":
        file = tempfile.TemporaryFile()  # noqa: SIM115 (the TokenFile closes it)
        try:
            cls.write(file, blocks, diagnostics)
        except BaseException:
            file.raw.close()  # type: ignore[attr-defined]
            raise
        return cls(file)

    @staticmethod
    def write(file: IO[bytes], blocks: Iterable[np.ndarray], diagnostics: Diagnostics) -> None:
        """``diagnostics`` are taken after the last block, since reading adds to them."""
        digest, stats = hashlib.sha256(), TokenStats()
        for block in _joined(blocks):
            data = block.astype(STORED_DTYPE).tobytes()
            _write(file, data)
            digest.update(data)
            stats.add(block)
        summary = {
            "format_version": FORMAT_VERSION,
            "fingerprint": digest.hexdigest()[:16],
            "tally": vars(stats),
            "findings": vars(diagnostics),
        }
        text = json.dumps(summary).encode()
        _write(file, text + FOOTER.pack(len(text), zlib.crc32(text)))

    def verify(self) -> None:
        digest = hashlib.sha256()
        for block in self.blocks(0, self.size):
            digest.update(block.data)
        if not digest.hexdigest().startswith(self.fingerprint):
            raise Damaged

    def read(self, start: int, stop: int) -> np.ndarray:
        with self._lock:
            self._file.seek(start * STORED_DTYPE.itemsize)
            return np.frombuffer(
                self._file.read((stop - start) * STORED_DTYPE.itemsize), STORED_DTYPE
            )

    def blocks(self, start: int, stop: int) -> Iterator[np.ndarray]:
        for first in range(start, stop, TOKENS_AT_ONCE):
            yield self.read(first, min(first + TOKENS_AT_ONCE, stop))


def ids(stored: np.ndarray) -> np.ndarray:
    return (stored >> 1 & MAX_TOKEN).astype(np.int32)


def _write(file: IO[bytes], data: bytes) -> None:
    try:
        file.write(data)
        file.flush()
    except OSError as error:
        raise ValueError(
            f"can't store the tokens ({error.strerror}); they take 4 bytes each, in --cache-dir or"
            " else in TMPDIR"
        ) from error


def _joined(blocks: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    group, size = [np.zeros(0, STORED_DTYPE)], 0
    for block in blocks:
        group.append(block)
        if (size := size + len(block) + 32) >= TOKENS_AT_ONCE:
            yield np.concatenate(group)
            group, size = group[:1], 0
    yield np.concatenate(group)
