"""Opens data files: decompresses them, detects their encoding, and names any damage."""

import contextlib
import importlib
import io
import json
import lzma
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import IO

HEAD = 1 << 16
MAX_LINE = 1 << 27  # Characters.
COMPRESSED_SUFFIXES = {".gz", ".bz2", ".xz", ".zst"}
NOT_TEXT = re.compile("[\0\ud800-\udfff]")
BINARY = "binary data; for raw token ids, give --token-dtype"


def library(name: str, path: Path) -> ModuleType:
    """A format's library is imported when a file needs it, since some machines lack it."""
    try:
        return importlib.import_module(name)
    except ImportError as error:
        package = name.partition(".")[0]
        raise ValueError(f"reading {path} needs {package}; pip install {package}") from error


def plain_name(path: Path) -> Path:
    """The file's name in lower case, without a suffix of compression."""
    name = Path(path.name.lower())
    return plain_name(Path(name.stem)) if name.suffix in COMPRESSED_SUFFIXES else name


@contextlib.contextmanager
def open_bytes(path: Path) -> Iterator[io.BufferedReader]:
    """Opens the file, and decompresses it as it is read if its suffix says so."""
    with path.open("rb", buffering=HEAD) as file, naming_damage(path):
        assert isinstance(file, io.BufferedReader)
        if path.suffix.lower() not in COMPRESSED_SUFFIXES:
            yield file
            return
        fsspec = library("fsspec", path)
        if (codec := fsspec.utils.infer_compression(path.name)) is None:
            raise ValueError(f"reading {path} needs backports.zstd; pip install backports.zstd")
        yield io.BufferedReader(fsspec.compression.compr[codec](file, mode="rb"), HEAD)


@contextlib.contextmanager
def naming_damage(path: Path) -> Iterator[None]:
    """Turns errors of decoding and decompression into a ValueError that names the file."""
    try:
        yield
    except UnicodeError as error:
        raise ValueError(f"{path} is damaged ({error}); save it as UTF-8") from error
    except Exception as error:
        is_zstd = type(error).__name__ == "ZstdError"  # Its module depends on Python's version.
        if not (is_zstd or isinstance(error, EOFError | OSError | zlib.error | lzma.LZMAError)):
            raise
        raise ValueError(
            f"{path} is damaged or cut short ({error}); copy it again, and check its suffix"
        ) from error


def head_text(file: io.BufferedReader) -> str:
    """The beginning of the file as text, without consuming it."""
    head = file.peek()
    return head.decode(json.detect_encoding(head), "ignore")


def decode(file: io.BufferedReader) -> IO[str]:
    encoding = json.detect_encoding(file.peek())
    # Bad bytes come through as lone surrogates, so that the error can name their line.
    errors = "surrogateescape" if encoding.startswith("utf-8") else "surrogatepass"
    return io.TextIOWrapper(file, encoding, errors, newline=None)


def check_text(text: str, path: Path, line: int) -> None:
    if bad := NOT_TEXT.search(text):
        place = f"{path}, line {line + text.count(chr(10), 0, bad.start())}"
        if "\0" in text:
            raise ValueError(f"{place}: {BINARY}")
        raise ValueError(f"{place}: not valid UTF-8 or UTF-16; save the file as UTF-8")


def lines(file: IO[str], path: Path) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_LINE + 1), ""), 1):
        if len(line) > MAX_LINE:
            raise ValueError(f"{path}, line {number}: over {MAX_LINE:,} characters; split it")
        check_text(line, path, number)
        # Files joined with cat keep their byte-order marks, and DOS ends a file with Ctrl-Z.
        yield line.strip("\ufeff\x1a")
