"""How commands report: tables, JSON and a user's mistakes."""

import contextlib
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any

import typer
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

Json = Annotated[bool, typer.Option("--json", help="Print JSON in place of the table.")]
Row = Mapping[str, Any]


class Mistake(Exception):
    """The user's to fix. The command prints it as one line and exits with status 2."""


@contextlib.contextmanager
def mistakes() -> Iterator[None]:
    """Treats what the libraries raise on bad input, and file errors, as the user's mistakes."""
    try:
        yield
    except OSError as error:
        raise Mistake(
            f"{error.filename}: {error.strerror}; check the path" if error.filename else str(error)
        ) from error
    except ValueError as error:
        raise Mistake(str(error)) from error


def print_json(document: Any) -> None:
    print(json.dumps(document, indent=2))


def print_table(rows: Sequence[Row], title: str = "", caption: str = "") -> None:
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
            console.print(part)


def in_one_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {(str(error).strip() or 'no message').splitlines()[0][:300]}"


def cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.3g}"
    return "" if value is None else str(value)
