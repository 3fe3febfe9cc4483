"""How commands report: tables, JSON and a user's mistakes."""

import contextlib
import dis
import json
import re
import sys
import traceback
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any

import typer
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

Json = Annotated[bool, typer.Option("--json", help="Print JSON in place of the table.")]
Row = Mapping[str, Any]

OWN_PACKAGES = ("charm_jax", "cais_jax", "charm_models", "charm_cli")
# These see only what the project has checked, so what they refuse is its own fault.
COMPUTING_PACKAGES = ("jax", "jaxlib", "flax", "optax", "numpy")


class Mistake(Exception):
    """The user's to fix. The command prints it as one line and exits with status 2."""


@contextlib.contextmanager
def mistakes() -> Iterator[None]:
    """Treats refusals of bad input, and file errors, as the user's mistakes. Bugs pass through."""
    try:
        yield
    except OSError as error:
        raise Mistake(
            f"{error.filename}: {error.strerror}; check the path" if error.filename else str(error)
        ) from error
    except ValueError as error:
        if not _is_refusal(error):
            raise
        raise Mistake(str(error)) from error


def _is_refusal(error: ValueError) -> bool:
    """Whether it comes from a ``raise`` of the project's, or from a reader of the user's files."""
    *_, (frame, line) = traceback.walk_tb(error.__traceback__)
    package = str(frame.f_globals.get("__name__")).partition(".")[0]
    if package not in OWN_PACKAGES:
        return package not in COMPUTING_PACKAGES
    # JAX hides its frames, and C has none, so their errors also end at a line of the project's.
    return isinstance(error, UnicodeError) or any(
        step.opname == "RAISE_VARARGS" and step.positions and step.positions.lineno == line
        for step in dis.get_instructions(frame.f_code)
    )


def harmless(text: str) -> str:
    """Spells out the control characters with which text could command a terminal."""
    controls = r"(?!\r\n)[\x00-\x08\x0b-\x1f\x7f-\x9f]"
    return re.sub(controls, lambda found: f"\\x{ord(found[0]):02x}", text)


def say(message: str) -> None:
    print(harmless(message), file=sys.stderr, flush=True)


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
            console.print(harmless(part) if isinstance(part, str) else part)


def in_one_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {(str(error).strip() or 'no message').splitlines()[0][:300]}"


def cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.3g}"
    return "" if value is None else harmless(str(value))
