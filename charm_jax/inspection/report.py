"""The printed form of a record."""

from collections.abc import Iterable, Sequence

Shape = tuple[int, int, int, int]


def report(
    what: str,
    repeats: int,
    dtype: str,
    shapes: tuple[Shape, Shape, Shape],
    lines: Iterable[tuple[str, object]],
    warnings: Sequence[str],
) -> str:
    """A title, and under it the arrays, the named ``lines`` and the warnings."""
    arrays = "on a device", "{}: query {}, key {}, value {}".format(dtype, *shapes)
    rows = [arrays, *lines, *(("slow", warning) for warning in warnings)]
    times = f", {repeats} times" * (repeats > 1)
    title = f"{what}{times} (figures are modelled)"
    return "\n".join([title, *(f"  {name:<12} {text}" for name, text in rows)])
