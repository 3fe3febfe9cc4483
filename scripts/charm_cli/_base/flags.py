"""Flags that several commands share."""

import dataclasses
import functools
import importlib.util
import inspect
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, NamedTuple, TypeVar

import typer

from charm_cli._base.errors import UsageError

NO_PLOTS = 'plots need matplotlib; run pip install ".[plot]" in a clone of charm-jax'
Name = TypeVar("Name", bound=str)
Plot = Annotated[Path | None, typer.Option(help="Write a picture (.png, .svg or .pdf).")]
Schedules = Annotated[str | None, typer.Option("--schedule", help="Schedules, as ring,charm,auto.")]


def grouped(command: Callable[..., None]) -> Callable[..., None]:
    """Lets a command take groups of flags as dataclass parameters.

    Typer sees each field as a flag of its own, and the command receives the filled dataclasses.
    """
    groups: dict[str, type] = {}
    flat: list[inspect.Parameter] = []
    for name, parameter in inspect.signature(command).parameters.items():
        kind: type = parameter.annotation
        if dataclasses.is_dataclass(kind):
            groups[name] = kind
            flat += inspect.signature(kind).parameters.values()
        else:
            flat.append(parameter)

    @functools.wraps(command)
    def run(**given: object) -> None:
        for name, group in groups.items():
            given[name] = group(**{f.name: given.pop(f.name) for f in dataclasses.fields(group)})
        command(**given)

    run.__signature__ = inspect.Signature(flat)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in flat}
    return run


def flag_name(name: str) -> str:
    """A parameter's name as a flag: ``kv_heads`` gives ``--kv-heads``."""
    return "--" + name.replace("_", "-")


def names(text: str) -> list[str]:
    """The distinct items of a comma-separated list, in order."""
    return list(dict.fromkeys(name.strip() for name in text.split(",")))


def numbers(flag: str, text: str, least: int = 1) -> list[int]:
    items = [item.strip() for item in text.split(",")]
    if not all(item.isdecimal() and int(item) >= least for item in items):
        raise UsageError(f"{flag} {text}: give whole numbers from {least}, separated by commas")
    return [int(item) for item in items]


def choice(flag: str, text: str, allowed: Sequence[Name]) -> Name:
    if text not in allowed:
        raise UsageError(f"{flag} {text} is unknown; choose from {', '.join(allowed)}")
    return allowed[allowed.index(text)]


def choices(flag: str, text: str, allowed: Sequence[Name]) -> list[Name]:
    return [choice(flag, name, allowed) for name in names(text)]


def check_output(flag: str, path: Path | None) -> None:
    """Checks an output path before the work starts, so that no result is lost to a typo."""
    if path is not None and (path.is_dir() or not path.parent.is_dir()):
        raise UsageError(f"{flag} {path} can't be written; name a file in a folder that exists")


def check_plot(path: Path | None) -> None:
    check_output("--plot", path)
    if path is not None and path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise UsageError(f"--plot {path} has no known format; end it in .png, .svg or .pdf")
    if path is not None and not can_plot():
        raise UsageError(NO_PLOTS)


def can_plot() -> bool:
    return importlib.util.find_spec("matplotlib") is not None


class Shape(NamedTuple):
    """The sizes and options of one attention call."""

    batch: int
    length: int
    heads: int
    kv_heads: int
    head_dim: int
    dtype: str
    is_causal: bool = False
    local_window_size: tuple[int, int] | None = None
    layout: str = "contiguous"

    def least_bytes(self, decoding: bool = False) -> int:
        """A lower bound on the call's memory: its queries, keys and values in half precision."""
        rows = (1 if decoding else self.length) * self.heads + 2 * self.length * self.kv_heads
        return 2 * self.batch * rows * self.head_dim

    def label(self) -> str:
        return (
            f"{self.batch} x {self.length}, {self.heads}/{self.kv_heads} heads of {self.head_dim}"
        )


@dataclass(frozen=True)
class ShapeFlags:
    """The flags that describe an attention call. Each size may be a list, to sweep over."""

    batch: Annotated[str | None, typer.Option(help="One size, or several as 1,2,4.")] = None
    length: Annotated[str | None, typer.Option(help="Tokens in the whole sequence.")] = None
    heads: Annotated[str | None, typer.Option(help="Query heads.")] = None
    kv_heads: Annotated[str | None, typer.Option(help="Key heads. Default: --heads.")] = None
    head_dim: Annotated[str | None, typer.Option(help="The size of a head.")] = None
    dtype: Annotated[str | None, typer.Option(help="float32, bfloat16 or float16.")] = None
    causal: Annotated[bool, typer.Option("--causal", help="Mask later keys.")] = False
    window: Annotated[str | None, typer.Option(help="Keys seen, as LEFT,RIGHT.")] = None
    layout: Annotated[str, typer.Option(help="contiguous, zigzag, striped or snake.")] = (
        "contiguous"
    )

    def sweep(self, dtype: str, **defaults: list[int]) -> Iterator[Shape]:
        """Every combination, with ``dtype`` and ``defaults`` for whatever is not given."""

        def given(name: str) -> list[int]:
            text, flag = getattr(self, name), flag_name(name)
            return defaults.get(name, [0]) if text is None else numbers(flag, text)

        sizes = map(given, ("batch", "length", "heads", "kv_heads", "head_dim"))
        window = None
        if self.window is not None:
            if len(sides := numbers("--window", self.window, least=0)) > 2:
                raise UsageError(f"--window {self.window}: give one size, or LEFT,RIGHT")
            window = sides[0], sides[-1]
        rest = self.dtype or dtype, self.causal, window, self.layout
        for batch, length, heads, kv_heads, head_dim in itertools.product(*sizes):
            yield Shape(batch, length, heads, kv_heads or heads, head_dim, *rest)
