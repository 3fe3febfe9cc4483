"""Tells a file's format, and reads its documents a bounded piece at a time."""

import contextlib
import io
import re
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from charm_models.data import arrays, records, tables, text_io
from charm_models.data.documents import Diagnostics, Document, ReadOptions, Text, TokenStream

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


def read_documents(
    path: Path, options: ReadOptions, diagnostics: Diagnostics
) -> Iterator[Document]:
    """Yields a file's documents. A long one is read lazily, so consume each before the next."""
    with text_io.open_bytes(path) as file, contextlib.ExitStack() as stack:
        kind, head = _format(file, path, options), text_io.head_text(file)
        named = SUFFIXES.get(text_io.plain_name(path).suffix)
        if kind == "text":
            if NUMBERS.match(head):
                diagnostics.warn("numbers are read as text; save token ids as .npy", path)
            yield Text(_text_blocks(text_io.decode(file), path), str(path))
        elif kind == "tokens":
            yield TokenStream(arrays.raw_blocks(file, path, options.token_dtype), str(path))
        elif kind == "npy":
            yield from arrays.npy_documents(stack.enter_context(_on_disk(file, path)), path)
        else:
            if kind == "json":
                found = tables.json_records(text_io.decode(file), path, head)
            elif kind == "csv":
                found = tables.csv_records(
                    text_io.decode(file), path, head, options.field, diagnostics
                )
            else:
                source = stack.enter_context(_on_disk(file, path))
                found = tables.arrow_records(source, path, kind, options.field)
            try:
                for record, place in found:
                    if document := records.document(record, place, options.field, diagnostics):
                        yield document
            except ValueError as error:
                if options.format or named or kind not in ("json", "csv"):
                    raise
                raise ValueError(f"{error}. If it is not {kind}, give --format text") from error


def format_of(path: Path, options: ReadOptions) -> str:
    with text_io.open_bytes(path) as file:
        return _format(file, path, options)


def read_text(path: Path) -> str:
    """A small text file, whole."""
    with text_io.open_bytes(path) as file:
        text = text_io.decode(file).read(text_io.MAX_LINE + 1)
    if len(text) > text_io.MAX_LINE:
        raise ValueError(f"{path} is over {text_io.MAX_LINE:,} characters; check the path")
    if bad := text_io.NOT_TEXT.search(text):
        line = text.count("\n", 0, bad.start()) + 1
        raise ValueError(f"{path}, line {line}: not valid UTF-8 or UTF-16; give a text file")
    return text


def _format(file: io.BufferedReader, path: Path, options: ReadOptions) -> str:
    head, suffix = file.peek(), text_io.plain_name(path).suffix
    for magic, what in NOT_DATA.items():
        if re.match(magic, head) and options.format != "text":
            raise ValueError(f"{path} is {what}")
    marked = next((kind for magic, kind in MAGIC.items() if re.match(magic, head)), None)
    kind = options.format or marked or SUFFIXES.get(suffix)
    if kind == "npy" != marked:
        raise ValueError(f"{path} is not a NumPy array; write the tokens with np.save")
    if kind:
        return kind
    text = text_io.head_text(file)
    if JSON_START.match(text):
        return "json"
    names = tables.csv_header(text.lstrip().partition("\n")[0], options.field).names
    if len(names) > 1 and all(re.fullmatch(r"[\w.:-]*", name) for name in names):
        return "csv"
    is_binary = b"\0" in head and not head.startswith((b"\xff\xfe", b"\xfe\xff", b"\0\0\xfe\xff"))
    return (
        "tokens" if (options.token_dtype or is_binary) and suffix not in (".txt", ".md") else "text"
    )


@contextlib.contextmanager
def _on_disk(file: io.BufferedReader, path: Path) -> Iterator[Path]:
    """A path with the same bytes, for libraries that seek. A pipe or a compressed file is
    copied."""
    if isinstance(file.raw, io.FileIO) and path.is_file():
        yield path
        return
    with tempfile.NamedTemporaryFile() as copy:
        shutil.copyfileobj(file, copy)
        copy.flush()
        yield Path(copy.name)


def _text_blocks(file: IO[str], path: Path) -> Iterator[str]:
    """Yields the text in blocks, with its trailing whitespace replaced by one line break."""
    line, empty = 1, True
    blank = tempfile.SpooledTemporaryFile(PIECE, "w+", encoding="utf-8", newline="")  # noqa: SIM115
    with blank, text_io.naming_damage(path):
        while block := file.read(PIECE):
            text_io.check_text(block, path, line)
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
