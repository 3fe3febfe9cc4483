"""Reads documents from files as people save them, a bounded piece at a time."""

import bz2
import codecs
import contextlib
import gzip
import io
import json
import lzma
import os
import re
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

PIECE = 1 << 16
JSON_SUFFIXES = {".jsonl", ".ndjson", ".json"}
COMPRESSED: dict[bytes, Callable[[IO[bytes]], io.BufferedIOBase]] = {
    rb"\x1f\x8b": gzip.open,
    rb"\xfd7zXZ": lzma.open,
    rb"BZh\d1AY&SY": bz2.open,
}
COMPRESSED_SUFFIXES = {".gz", ".bz2", ".xz"}
FORMATS = "give text, JSON Lines (.jsonl) or a NumPy array of tokens (.npy)"
NOT_TEXT = re.compile("[\0\ud800-\udfff]")


class Piece(NamedTuple):
    """Part of a document, as text or tokens. ``place`` says where, for errors."""

    content: str | np.ndarray
    first: bool
    place: str


def find_files(paths: Sequence[str | Path]) -> list[Path]:
    """The files named, and those in the folders named but for hidden ones, in a fixed order."""
    files = []
    for path in (Path(path).expanduser() for path in paths):
        if not path.exists():
            raise ValueError(f"{path} does not exist; check the path of the data")
        found = list(_walk(path)) if path.is_dir() else [path]
        if not found:
            raise ValueError(f"the folder {path} has no files; {FORMATS}")
        files += found
    return files


def _walk(folder: Path) -> Iterator[Path]:
    for name in sorted(os.listdir(folder)):
        path = folder / name
        if not name.startswith(".") and name not in ("__MACOSX", "Thumbs.db", "desktop.ini"):
            yield from _walk(path) if path.is_dir() else [path]


def read_pieces(path: Path, field: str | None = None) -> Iterator[Piece]:
    """A text file is one document, as is a line of JSON Lines and a row of an array."""
    with _open_bytes(path) as file:
        if file.peek(6).startswith(b"\x93NUMPY"):
            yield from _array_pieces(file, path)
        elif _suffix(path) == ".npy":
            raise ValueError(f"{path} is not a NumPy array; write the tokens with np.save")
        elif is_json(path):
            yield from _json_pieces(_decode(file), path, field or "text")
        else:
            yield from _text_pieces(_decode(file), path)


def read_text(path: Path) -> str:
    """A small text file, whole."""
    with _open_bytes(path) as file:
        text = _decode(file).read()
    _check_text(text, path, 1, "give a text file")
    return text


def is_json(path: Path) -> bool:
    return _suffix(path) in JSON_SUFFIXES


def _suffix(path: Path) -> str:
    suffixes = [s.lower() for s in path.suffixes if s.lower() not in COMPRESSED_SUFFIXES]
    return suffixes[-1] if suffixes else ""


@contextlib.contextmanager
def _open_bytes(path: Path) -> Iterator[io.BufferedReader]:
    with path.open("rb") as file:
        head = file.peek(10)
        unpack = next(
            (opener for magic, opener in COMPRESSED.items() if re.match(magic, head)), None
        )
        try:
            yield io.BufferedReader(unpack(file)) if unpack else file
        except (EOFError, OSError, zlib.error, lzma.LZMAError) as error:
            raise ValueError(f"{path} is damaged or cut short ({error}); copy it again") from error
        except UnicodeError as error:
            raise ValueError(f"{path} is damaged ({error}); save it as UTF-8") from error


def _decode(file: io.BufferedReader) -> IO[str]:
    encoding = _encoding(file.peek(1024)[:1024])
    # Bad bytes come through as lone surrogates, so that the error can name their line.
    errors = "surrogateescape" if encoding.startswith("utf-8") else "surrogatepass"
    return io.TextIOWrapper(file, encoding, errors, newline=None)


def _encoding(head: bytes) -> str:
    if head.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    if b"\0" in head:
        # Without a mark, UTF-16 shows as printable ASCII with zeros between. Token ids stored as
        # raw 16-bit integers have zeros too, but few of them are printable.
        for encoding in ("utf-16-le", "utf-16-be"):
            text = head.decode(encoding, "ignore")
            if len(re.findall(r"[ -~\t\r\n]", text)) > 0.8 * len(text) > 0:
                return encoding
    return "utf-8-sig"


def _check_text(text: str, path: Path, line: int, formats: str = FORMATS) -> None:
    if bad := NOT_TEXT.search(text):
        place = f"{path}, line {line + text.count(chr(10), 0, bad.start())}"
        if "\0" in text:
            raise ValueError(f"{place}: binary data; {formats}")
        raise ValueError(f"{place}: not valid UTF-8 or UTF-16; save the file as UTF-8")


def _text_pieces(file: IO[str], path: Path) -> Iterator[Piece]:
    """The text ends with one line break, however many its editor left."""
    line, text, first = 1, "", True
    while block := file.read(PIECE):
        _check_text(block, path, line)
        line += block.count("\n")
        # Tokenizers split before a space between two words anyway, so a cut there changes nothing.
        gap = re.search(r"\S \S", text[::-1])
        if cut := len(text) - gap.start() - 2 if gap else len(text.rstrip()):
            yield Piece(text[:cut], first, str(path))
            first = False
        text = text[cut:] + block
    if text.strip() or not first:
        yield Piece(text.rstrip() + "\n", first, str(path))


def _json_pieces(file: IO[str], path: Path, field: str) -> Iterator[Piece]:
    for number, line in enumerate(file, 1):
        _check_text(line, path, number)
        # Files joined with cat keep their byte-order marks, and DOS ends a file with Ctrl-Z.
        if line := line.strip().strip("\ufeff\x1a"):
            place = f"{path}, line {number}"
            content = _json_content(line, place, field)
            if len(content):
                yield Piece(content, True, place)


def _json_content(line: str, place: str, field: str) -> str | np.ndarray:
    try:
        record = json.loads(line, strict=False)
    except json.JSONDecodeError as error:
        raise ValueError(
            f"{place}: not valid JSON ({error.msg}, column {error.colno});"
            " write one whole JSON object on each line"
        ) from error
    except ValueError as error:  # Python reads no integer of thousands of digits.
        raise ValueError(f"{place}: a number is too long; fix or drop the line") from error
    if not isinstance(record, dict):
        raise ValueError(f'{place}: not a JSON object; write each line as {{"{field}": "..."}}')
    if field not in record:
        raise ValueError(
            f"{place}: no field {field!r}; it has {', '.join(map(repr, record)) or 'none'}."
            " Add the field, or name another with --field"
        )
    value = record[field]
    if isinstance(value, list) and all(type(item) is int for item in value):
        return np.array(value)
    if not isinstance(value, str):
        raise ValueError(
            f"{place}: {field!r} is {json.dumps(value)[:40]}; give text or a list of token ids"
        )
    if re.search("[\ud800-\udfff]", value):
        raise ValueError(f"{place}: {field!r} has half of a surrogate pair; fix or drop the line")
    return value


def _array_pieces(file: IO[bytes], path: Path) -> Iterator[Piece]:
    npy = np.lib.format
    try:
        old = npy.read_magic(file) == (1, 0)
        header = npy.read_array_header_1_0 if old else npy.read_array_header_2_0
        shape, by_column, dtype = header(file)
    except ValueError as error:
        raise ValueError(f"{path} is damaged ({error}); save it again") from error
    if dtype.kind not in "iu" or len(shape) not in (1, 2):
        raise ValueError(f"{path} holds {dtype} of shape {shape}; save integers in 1 or 2 axes")
    if by_column and len(shape) == 2:
        raise ValueError(f"{path} is stored by column; save np.ascontiguousarray(tokens)")
    for row in range(shape[0] if len(shape) == 2 else 1):
        for start in range(0, shape[-1], PIECE):
            size = min(PIECE, shape[-1] - start) * dtype.itemsize
            if len(data := file.read(size)) < size:
                raise EOFError("the array ends early")
            place = f"{path}, row {row}" if len(shape) == 2 else str(path)
            yield Piece(np.frombuffer(data, dtype), start == 0, place)
    if file.read(1):
        raise ValueError(f"{path} goes on after its array; save each array in a file of its own")
