"""Tells a file's format, and reads its documents a bounded piece at a time."""

import contextlib
import io
import re
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from charm_models.data import arrays, decoding, records, tables
from charm_models.data.documents import Document, Findings, Reading, Stream, Text

PIECE = 1 << 16
RECORD_FORMATS = ("json", "csv", "parquet", "arrow")
FORMATS = ("text", *RECORD_FORMATS, "npy", "tokens")
SUFFIXES = {
    **dict.fromkeys([".jsonl", ".ndjson", ".json"], "json"),
    **dict.fromkeys([".csv", ".tsv"], "csv"),
    **dict.fromkeys([".arrow", ".feather"], "arrow"),
    ".parquet": "parquet",
    ".npy": "npy",
    ".bin": "tokens",
}
MAGIC = {rb"\x93NUMPY": "npy", rb"PAR1[\x15\x19]": "parquet", rb"ARROW1\0|\xff{4}": "arrow"}
NOT_DATA = {
    rb"version https://git-lfs": "a Git LFS pointer; fetch the file itself with git lfs pull",
    rb"/annex/objects/": "a git-annex pointer; fetch the file itself with git annex get",
    rb"PK\x03\x04": "a zip archive, as .npz, .xlsx and .docx are; unpack it, or save it as text",
    rb"(?s).{257}ustar[\0 ]": "a tar archive; unpack it, and give the folder",
    rb"\x1f\x8b\x08|\xfd7zXZ|BZh\d1AY&SY|\x28\xb5\x2f\xfd": (
        "compressed; unpack it, or end its name in .gz, .xz, .bz2 or .zst"
    ),
    rb"%PDF-": "a PDF; give its text",
    rb"\{\\rtf": "rich text; save it as plain text",
    rb"MMIDIDX\0": "Megatron's index; give its .bin alone, with --token-dtype",
    rb"(\x88\xd8|\xa1\xd9)\x34\x01": "tokens after llm.c's header; cut its 1,024 bytes",
}
JSON_START = re.compile(r'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:')
NUMBERS = re.compile(r"\[*(\d+[\s,\[\]]+){16}")


def read_documents(path: Path, reading: Reading, findings: Findings) -> Iterator[Document]:
    """Use each before asking for the next, since a long one is read as it is used."""
    with decoding.open_bytes(path) as file, contextlib.ExitStack() as stack:
        kind, head = _format(file, path, reading), decoding.head_text(file)
        named = SUFFIXES.get(decoding.plain_name(path).suffix)
        if kind == "text":
            if NUMBERS.match(head):
                findings.warn("numbers are read as text; save token ids as .npy", path)
            yield Text(_text_blocks(decoding.decode(file), path), str(path))
        elif kind == "tokens":
            yield Stream(arrays.raw_blocks(file, path, reading.token_dtype), str(path))
        elif kind == "npy":
            yield from arrays.npy_documents(stack.enter_context(_on_disk(file, path)), path)
        else:
            if kind == "json":
                found = tables.json_records(decoding.decode(file), path, head)
            elif kind == "csv":
                found = tables.csv_records(
                    decoding.decode(file), path, head, reading.field, findings
                )
            else:
                source = stack.enter_context(_on_disk(file, path))
                found = tables.arrow_records(source, path, kind, reading.field)
            try:
                for record, place in found:
                    if document := records.document(record, place, reading.field, findings):
                        yield document
            except ValueError as error:
                if reading.format or named or kind not in ("json", "csv"):
                    raise
                raise ValueError(f"{error}. If it is not {kind}, give --format text") from error


def format_of(path: Path, reading: Reading) -> str:
    with decoding.open_bytes(path) as file:
        return _format(file, path, reading)


def read_text(path: Path) -> str:
    """A small text file, whole."""
    with decoding.open_bytes(path) as file:
        text = decoding.decode(file).read(decoding.MOST_LINE + 1)
    if len(text) > decoding.MOST_LINE:
        raise ValueError(f"{path} is over {decoding.MOST_LINE:,} characters; check the path")
    if bad := decoding.NOT_TEXT.search(text):
        line = text.count("\n", 0, bad.start()) + 1
        raise ValueError(f"{path}, line {line}: not valid UTF-8 or UTF-16; give a text file")
    return text


def _format(file: io.BufferedReader, path: Path, reading: Reading) -> str:
    head, suffix = file.peek(), decoding.plain_name(path).suffix
    for magic, what in NOT_DATA.items():
        if re.match(magic, head) and reading.format != "text":
            raise ValueError(f"{path} is {what}")
    marked = next((kind for magic, kind in MAGIC.items() if re.match(magic, head)), None)
    kind = reading.format or marked or SUFFIXES.get(suffix)
    if kind == "npy" != marked:
        raise ValueError(f"{path} is not a NumPy array; write the tokens with np.save")
    if kind:
        return kind
    text = decoding.head_text(file)
    if JSON_START.match(text):
        return "json"
    names = tables.csv_header(text.lstrip().partition("\n")[0], reading.field).names
    if len(names) > 1 and all(re.fullmatch(r"[\w.:-]*", name) for name in names):
        return "csv"
    is_binary = b"\0" in head and not head.startswith((b"\xff\xfe", b"\xfe\xff", b"\0\0\xfe\xff"))
    return (
        "tokens" if (reading.token_dtype or is_binary) and suffix not in (".txt", ".md") else "text"
    )


@contextlib.contextmanager
def _on_disk(file: io.BufferedReader, path: Path) -> Iterator[Path]:
    """For the libraries that read at random, which a pipe and a compressed file don't allow."""
    if isinstance(file.raw, io.FileIO) and path.is_file():
        yield path
        return
    with tempfile.NamedTemporaryFile() as copy:
        shutil.copyfileobj(file, copy)
        copy.flush()
        yield Path(copy.name)


def _text_blocks(file: IO[str], path: Path) -> Iterator[str]:
    """The text ends with one line break, however many its editor left."""
    line, empty = 1, True
    blank = tempfile.SpooledTemporaryFile(PIECE, "w+", encoding="utf-8", newline="")  # noqa: SIM115
    with blank, decoding.naming_damage(path):
        while block := file.read(PIECE):
            decoding.check_text(block, path, line)
            line += block.count("\n")
            if words := block.rstrip():
                blank.seek(0)
                yield from iter(lambda: blank.read(PIECE), "")
                blank.seek(0)
                blank.truncate()
                yield words
                empty = False
            blank.write(block[len(words) :])
    if not empty:
        yield "\n"
