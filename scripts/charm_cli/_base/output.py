"""How commands report: tables, JSON and messages."""

import json
import re
import sys
from collections.abc import Mapping, Sequence
from typing import Annotated

import typer
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

Json = Annotated[bool, typer.Option("--json", help="Print JSON in place of the table.")]
Cell = str | bool | int | float | None
Row = dict[str, Cell]


def harmless(text: str) -> str:
    """Escapes control characters, so that text from a file or a model can't drive the terminal."""
    controls = r"(?!\r\n)[\x00-\x08\x0b-\x1f\x7f-\x9f]"
    return re.sub(controls, lambda found: f"\\x{ord(found[0]):02x}", text)


def say(message: str) -> None:
    """Prints to standard error, which leaves standard output to the results."""
    print(harmless(message), file=sys.stderr, flush=True)


def print_json(document: object) -> None:
    print(json.dumps(document, indent=2))


def print_table(rows: Sequence[Mapping[str, Cell]], title: str = "", caption: str = "") -> None:
    """Columns are the rows' keys. ``None`` and missing cells are blank."""
    columns = list(dict.fromkeys(key for row in rows for key in row))
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for column in columns:
        numeric = any(isinstance(row.get(column), int | float) for row in rows)
        table.add_column(column.replace("_", " "), justify="right" if numeric else "left")
    for row in rows:
        table.add_row(*(Text(cell(row.get(column))) for column in columns))
    console = Console(highlight=False, markup=False)
    if not console.is_terminal:
        console.width = 240  # A file has no edge to wrap at.
    for part in (title, table, caption):
        if part:
            console.print(harmless(part) if isinstance(part, str) else part)


def in_one_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {(str(error).strip() or 'no message').splitlines()[0][:300]}"


def cell(value: Cell) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.3g}"
    return "" if value is None else harmless(str(value))
