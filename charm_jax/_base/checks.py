"""Checks of plain numbers, with errors that name the argument."""

import math
import numbers

import jax
import numpy as np


def known_values(x: object) -> np.ndarray | None:
    """An array's values in NumPy, so that they can be checked. ``None`` if it is traced, or lies
    partly on other hosts."""
    if isinstance(x, jax.core.Tracer):
        x = x.to_concrete_value()  # An eager `grad` has arrays under its tracers.
    if isinstance(x, jax.Array) and not (x.is_fully_addressable or x.is_fully_replicated):
        return None
    return None if x is None else np.asarray(x)


def _concrete(name: str, value: object) -> object:
    if isinstance(value, jax.core.Tracer):
        raise ValueError(f"{name} is traced; pass a Python number, or mark it static under jit")
    if isinstance(value, np.ndarray | np.generic | jax.Array) and value.ndim == 0:
        return value.item()
    return value


def whole_number(name: str, value: object, least: int = 1, most: int | None = None) -> int:
    value = _concrete(name, value)
    if isinstance(value, numbers.Integral) and not isinstance(value, bool):
        number = int(value)
        if number >= least and (most is None or number <= most):
            return number
    bounds = f"of at least {least:,}" if most is None else f"from {least:,} to {most:,}"
    raise ValueError(f"{name} is {value!r}; give a whole number {bounds}")


def real_number(name: str, value: object) -> float:
    value = _concrete(name, value)
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not math.isfinite(value):
        raise ValueError(f"{name} is {value!r}; give a finite number")
    return float(value)


def positive_number(name: str, value: object, or_zero: bool = False) -> float:
    number = real_number(name, value)
    if number < 0 or (number == 0 and not or_zero):
        raise ValueError(f"{name} is {value!r}; give {'zero or ' * or_zero}a positive number")
    return number


def flag(name: str, value: object) -> bool:
    value = _concrete(name, value)
    if value not in (True, False):
        raise ValueError(f"{name} is {value!r}; give True or False")
    return bool(value)
