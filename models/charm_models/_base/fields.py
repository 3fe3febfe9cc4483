"""Checks a frozen dataclass's fields by their types."""

import dataclasses
from collections.abc import Callable
from typing import Any

from charm_jax._base.checks import flag, positive_number, whole_number

CHECKS: dict[type, Callable[[str, object], object]] = {
    int: whole_number,
    float: positive_number,
    bool: flag,
}


def check_fields(instance: Any) -> None:
    """Validates each int, float and bool field, and replaces it with a plain Python value.

    A NumPy or JAX scalar would not be hashable, or could not be written as JSON.
    """
    for field in dataclasses.fields(instance):
        value = getattr(instance, field.name)
        for kind, check in CHECKS.items():
            if field.type is kind or (field.type == kind | None and value is not None):
                object.__setattr__(instance, field.name, check(field.name, value))
