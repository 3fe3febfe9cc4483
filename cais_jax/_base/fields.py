"""Validators for a frozen dataclass's ``__post_init__``.

Each checks one field and stores it back as a plain Python value, so that the instance is hashable
even if it was given a NumPy scalar. An error suggests the field's default.
"""

from collections.abc import Callable

from charm_jax._base import checks


def whole(owner: object, name: str, least: int = 1, most: int | None = None) -> None:
    _check_and_store(
        owner, name, lambda label, value: checks.whole_number(label, value, least, most)
    )


def real(owner: object, name: str, least: float, most: float, what: str = "a number") -> None:
    def in_range(label: str, value: object) -> float:
        number = checks.real_number(label, value)
        if not least <= number <= most:
            raise ValueError(f"{label} is {value!r}; give {what} from {least:g} to {most:g}")
        return number

    _check_and_store(owner, name, in_range)


def flag(owner: object, name: str) -> None:
    _check_and_store(owner, name, checks.flag)


def _check_and_store(owner: object, name: str, check: Callable[[str, object], float]) -> None:
    kind = type(owner)
    try:
        object.__setattr__(owner, name, check(f"{kind.__name__}'s {name}", getattr(owner, name)))
    except ValueError as error:
        default = getattr(kind, name, None)
        if default is None or isinstance(default, bool):
            raise
        raise ValueError(f"{error}; try {name}={default:g}") from None
