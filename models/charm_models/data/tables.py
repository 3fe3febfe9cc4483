"""Records and their places, from JSON, CSV, Parquet and Arrow."""

import csv
import itertools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

from charm_models.data import dropped_text, json_values, records, text_io
from charm_models.data.documents import Diagnostics

Records = Iterator[tuple[object, str]]
MAX_WHOLE = 1 << 30  # Characters of JSON that is not in lines.
ROWS_AT_ONCE = 256
DELIMITERS = ",\t;|"
ONE_COLUMN = "\x1f"  # As its delimiter. Whichever one it was saved with, no cell holds this.
MAX_TITLE_LINES = 20
BLANK = re.compile(r"[\s\ufeff\x1a]*")
LIST = re.compile(r"\s*\[\s*(\{|-?\d+\s*[,\]]|-?\d+\s+-?\d)")
# The columns in which a list of numbers or of objects is text like any other.
PROSE = {"text", "prompt", "completion", "chosen", "rejected", *records.SYSTEM}
PROSE |= set(",".join(records.INSTRUCTIONS).split(","))
MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from|value)["']""")


def json_records(file: IO[str], path: Path, head: str) -> Records:
    """JSON Lines are streamed. An array, or objects laid out over lines, is read whole."""
    if re.match(r"\s*(\[|\{[ \t]*[\r\n])", head):
        if len(text := file.read(MAX_WHOLE + 1)) > MAX_WHOLE:
            raise ValueError(f"{path} is over {MAX_WHOLE:,} characters; save it as JSON Lines")
        text_io.check_text(text, path, 1)
        yield from _json_values(text, path, 1)
        return
    for number, line in enumerate(text_io.lines(file, path), 1):
        if not line.isspace():
            yield from _json_values(line.rstrip(), path, number)


def _json_values(text: str, path: Path, first_line: int) -> Records:
    start, counted, line = 0, 0, first_line
    while (start := BLANK.match(text, start).end()) < len(text):  # type: ignore[union-attr]
        line, counted = line + text.count("\n", counted, start), start
        try:
            value, start = json_values.parse(text, start)
        except json.JSONDecodeError as error:
            raise ValueError(
                f"{path}, line {first_line + error.lineno - 1}: not valid JSON ({error.msg}, column"
                f" {error.colno}); write one whole JSON object on each line, or one array of them"
            ) from error
        if isinstance(value, list):
            yield from ((item, f"{path}, item {n}") for n, item in enumerate(value, 1))
        else:
            yield value, f"{path}, line {line}"


class Header(NamedTuple):
    """A CSV's column names, the lines ``above`` them, and its dialect. ``names`` is empty if no
    header was found.
    """

    names: list[str]
    above: list[str]
    dialect: dict[str, Any]


def csv_header(head: str, field: str | None) -> Header:
    """Finds the header: the first line that names a field that can be read."""
    lines, wanted = re.split(r"\r\n?|\n", head)[:MAX_TITLE_LINES], records.columns(field)
    stated = re.fullmatch(r'"?sep=(.)"?[,;]*', lines[0], re.IGNORECASE)  # As Excel writes it.
    for number, line in enumerate(lines):
        try:
            found = csv.Sniffer().sniff(line[:4096], stated[1] if stated else DELIMITERS)
            dialect = {"delimiter": found.delimiter, "skipinitialspace": found.skipinitialspace}
        except csv.Error:
            dialect = {"delimiter": stated[1] if stated else ONE_COLUMN}
        # Spreadsheets have capitals in their headers.
        cells = [cell.strip() for cell in next(csv.reader([line], **dialect), [])]  # type: ignore[arg-type]
        names = [n.lower() if n not in wanted and n.lower() in wanted else n for n in cells]
        if records.readable(tuple(names), field) or {"chosen", "rejected"} <= set(names):
            return Header(names, lines[:number], dialect)
    return Header([], lines, {})


def csv_records(
    file: IO[str], path: Path, head: str, field: str | None, diagnostics: Diagnostics
) -> Records:
    """Python's reader, unlike pyarrow's, refuses a quote that is left open and knows the line."""
    csv.field_size_limit(text_io.MAX_LINE)
    (names, above, dialect), rows = csv_header(head, field), text_io.lines(file, path)
    # Reading them names a line that is not text.
    titles = [line for line in itertools.islice(rows, len(above)) if re.search(r"\w", line)]
    if not names and titles:
        raise ValueError(
            f"{path}, line 1: no column to read in {titles[0].strip()!r:.200}; give a header within"
            f" {MAX_TITLE_LINES} lines, and name a column with --field"
        )
    if size := sum(len(line) for line in titles if not line.lower().lstrip('"').startswith("sep=")):
        diagnostics.warn("the lines above the header are left out", path, {"characters": size})
    wanted, line = records.columns(field), len(above) + 1
    prose = PROSE | set(field.split(",") if field and "," in field else ())
    if twice := [name for name in wanted if names.count(name) > 1]:
        raise ValueError(f"{path}, line {line}: two columns are named {twice[0]!r}; rename one")
    reader, header = csv.reader(rows, strict=True, **dialect), [name.lower() for name in names]
    try:
        for row in reader:
            place, line = f"{path}, line {line}", len(above) + reader.line_num + 1
            # Files joined with cat repeat the header.
            if not any(map(str.strip, row)) or [cell.strip().lower() for cell in row] == header:
                continue
            if len(row) != len(names):
                raise ValueError(
                    f"{place}: {len(row)} cells under a header of {len(names)}; put quotes around"
                    f" a cell that has {dialect['delimiter']!r} or a line break"
                )
            cells = zip(names, row, strict=True)
            yield {k: _cell(k, v, place, k in prose) if k in wanted else v for k, v in cells}, place
    except csv.Error as error:
        raise ValueError(
            f"{path}, line {line}: not valid CSV ({error}); close each quote, and double those"
            " within a cell"
        ) from error


def _cell(name: str, text: str, place: str, is_prose: bool) -> object:
    """Messages and token ids stand in a cell as JSON."""
    if not (MESSAGES if is_prose else LIST).match(text):
        return text
    try:
        value, end = json_values.parse(text := text.strip())
    except json.JSONDecodeError as error:
        if not text.endswith("]"):
            return text
        raise ValueError(f"{place}: {name!r} is no list in JSON ({error.msg}); fix it") from error
    return value if end == len(text) else text


def arrow_records(source: Path, path: Path, kind: str, field: str | None) -> Records:
    """Reads Parquet or Arrow, by ``kind``. ``source`` is the uncompressed copy of ``path``."""
    arrow, wanted = text_io.library("pyarrow", path), records.columns(field)
    numbers = itertools.count(1)
    try:
        with arrow.OSFile(str(source)) as file:
            if kind == "parquet":
                parquet = text_io.library("pyarrow.parquet", path)
                table = parquet.ParquetFile(
                    file, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True
                )
                schema = table.schema_arrow
                columns = _worth_reading(schema, wanted) or schema.names[:1]
                batches = table.iter_batches(ROWS_AT_ONCE, columns=columns, use_threads=False)
            elif file.read_at(6, 0) == b"ARROW1":
                table = arrow.ipc.open_file(file)
                schema = table.schema
                batches = map(table.get_batch, range(table.num_record_batches))
            else:
                file.seek(0)
                batches = arrow.ipc.open_stream(file)
                schema = batches.schema
            for batch in batches:
                batch = batch.select(_worth_reading(schema, wanted))
                batch.validate(full=True)
                for start in range(0, batch.num_rows, ROWS_AT_ONCE):
                    for row in batch.slice(start, ROWS_AT_ONCE).to_pylist():
                        record = dict.fromkeys(schema.names) | _as_written(row)
                        yield record, f"{path}, row {next(numbers)}"
    except (arrow.ArrowException, KeyError) as error:
        raise ValueError(f"{path} is damaged or cut short ({error}); copy it again") from error


def _worth_reading(schema: Any, wanted: set[str]) -> list[str]:
    """The columns to train on, and the text columns to report as left out."""
    return [
        column.name
        for column in schema
        if column.name in wanted
        or ("string" in str(column.type) and not dropped_text.is_metadata(column.name))
    ]


def _as_written(value: Any) -> Any:
    """Undoes Arrow's changes to JSON: it adds other rows' keys as nulls, and gives a map as
    pairs."""
    if isinstance(value, list) and value and isinstance(value[0], tuple):
        value = dict(value)
    if isinstance(value, dict):
        return {key: _as_written(item) for key, item in value.items() if item is not None}
    if isinstance(value, list) and value and not isinstance(value[0], int):
        return list(map(_as_written, value))
    return value
