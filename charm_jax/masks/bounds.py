"""Interval arithmetic: a lower and an upper bound on a term over a block of (query, key) pairs.

This is how kernels skip blocks without evaluating the mask on each pair. Bounds may be too wide,
but never too narrow. For a bool, a true lower bound says that it holds for every pair, and a false
upper bound that it holds for none. A float's bounds are NaN where nothing is known.
"""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from charm_jax.masks import terms
from charm_jax.masks.operations import COMPARISONS
from charm_jax.masks.terms import Term

# Float32 shows whether an int32 result wrapped, but only to within its own rounding.
SAFE_INT32 = np.float32(2**31 - 2**12)


class Bounds(NamedTuple):
    lower: Any
    upper: Any


def unknown(dtype: np.dtype) -> Bounds:
    """Bounds that hold for any value of the dtype."""
    if dtype == np.bool_:
        return Bounds(np.False_, np.True_)
    if jnp.issubdtype(dtype, jnp.integer):
        return Bounds(dtype.type(jnp.iinfo(dtype).min), dtype.type(jnp.iinfo(dtype).max))
    return Bounds(np.float32("nan"), np.float32("nan"))


def of(formula: Term, given: Mapping[Term, Bounds], xp: Any) -> Bounds:
    """The bounds of a formula, from those ``given`` for its per-token terms. ``xp`` is their array
    module, NumPy or ``jax.numpy``."""

    def visit(node: Term, arguments: list[Bounds]) -> Bounds:
        if node in given:
            return given[node]
        if node.operation == "constant":
            return Bounds(node.value, node.value)
        found = None
        if node.operation in COMPARISONS:
            found = _compared(node.operation, *arguments)
        elif node.operation == "select_n":
            found = _selected(xp, *arguments)
        elif node.operation == "convert_element_type":
            found = _converted(node.arguments[0].dtype, node.dtype, *arguments)
        elif node.dtype == np.bool_:
            found = _logic(node.operation, arguments)
        elif node.dtype in (np.int32, np.float32):
            found = _arithmetic(xp, node, arguments)
        return found or unknown(node.dtype)

    with np.errstate(all="ignore"):
        return terms.fold([formula], visit, leaves=given)[0]


def _compared(operation: str, a: Bounds, b: Bounds) -> Bounds:
    """Each upper bound is written as the negation of a comparison, so that NaN makes it true."""
    if operation in ("gt", "ge"):
        return _compared(operation.replace("g", "l"), b, a)
    if operation == "lt":
        return Bounds(a.upper < b.lower, ~(a.lower >= b.upper))
    if operation == "le":
        return Bounds(a.upper <= b.lower, ~(a.lower > b.upper))
    alike, apart = (
        (a.lower == b.upper) & (a.upper == b.lower),
        (a.lower > b.upper) | (b.lower > a.upper),
    )
    return Bounds(alike, ~apart) if operation == "eq" else Bounds(apart, ~alike)


def _logic(operation: str, arguments: list[Bounds]) -> Bounds | None:
    match operation, arguments:
        case "not", [a]:
            return Bounds(~a.upper, ~a.lower)
        case "and", [a, b]:
            return Bounds(a.lower & b.lower, a.upper & b.upper)
        case "or", [a, b]:
            return Bounds(a.lower | b.lower, a.upper | b.upper)
        case "xor", [a, b]:
            return _compared("ne", a, b)
    return None


def _selected(xp: Any, test: Bounds, if_false: Bounds, if_true: Bounds) -> Bounds:
    def bound(extreme: Any, a: Any, b: Any) -> Any:
        return xp.where(test.lower, b, xp.where(test.upper, extreme(a, b), a))

    return Bounds(*map(bound, (xp.minimum, xp.maximum), if_false, if_true))


def _converted(old: np.dtype, new: np.dtype, a: Bounds) -> Bounds | None:
    if new == np.bool_:
        return _compared("ne", a, Bounds(*[old.type(0)] * 2))
    keeps_order = old == np.bool_ or (old == np.int32 and new == np.float32)
    return Bounds(*(x.astype(new) for x in a)) if keeps_order else None


def _arithmetic(xp: Any, node: Term, arguments: list[Bounds]) -> Bounds | None:
    """Bounds of an int32 or float32 operation, which are `unknown` wherever it may overflow."""
    is_int = node.dtype == np.int32
    found = _extremes(xp, node, arguments)
    # A float product may be fused with a sum, and then rounds differently in each kernel.
    if found is None or (not is_int and node.operation in ("mul", "square", "div", "rem")):
        return None
    if node.operation in ("min", "max", "div", "rem"):
        return found
    as_floats = [Bounds(*(x.astype(np.float32) for x in bounds)) for bounds in arguments]
    rough, limit = _extremes(xp, node, as_floats), SAFE_INT32 if is_int else np.float32("inf")
    assert rough is not None
    fits = (rough.lower > -limit) & (rough.upper < limit)
    return Bounds(*(xp.where(fits, *pair) for pair in zip(found, unknown(node.dtype), strict=True)))


def _extremes(xp: Any, node: Term, arguments: list[Bounds]) -> Bounds | None:
    """Bounds of an arithmetic operation if nothing overflows, or ``None`` if it has no rule
    here."""
    last = node.arguments[-1] if node.arguments else node
    divisor = last.value if last.operation == "constant" and last.dtype == np.int32 else 0
    match node.operation, arguments:
        case "add", [a, b]:
            return Bounds(a.lower + b.lower, a.upper + b.upper)
        case "sub", [a, b]:
            return Bounds(a.lower - b.upper, a.upper - b.lower)
        case "neg", [a]:
            return Bounds(-a.upper, -a.lower)
        case (("abs" | "square"), [a]):
            nearest = xp.maximum(xp.maximum(a.lower, -a.upper), xp.zeros_like(a.lower))
            size = Bounds(nearest, xp.maximum(-a.lower, a.upper))
            return size if node.operation == "abs" else Bounds(*(x * x for x in size))
        case "mul", [a, b]:
            corners = [x * y for x in a for y in b]
            return Bounds(*(functools.reduce(f, corners) for f in (xp.minimum, xp.maximum)))
        case (("min" | "max"), [a, b]):
            return Bounds(*map(xp.minimum if node.operation == "min" else xp.maximum, a, b))
        case "div", [a, _] if divisor > 0:
            return Bounds(*((x - xp.fmod(x, divisor)) // divisor for x in a))
        case "rem", [a, _] if divisor > 0:
            low, high = (xp.fmod(x, divisor) for x in a)
            one_turn, edge = a.lower - low == a.upper - high, divisor - np.int32(1)
            lower, upper = -edge * (a.lower < 0), edge * (a.upper > 0)
            return Bounds(xp.where(one_turn, low, lower), xp.where(one_turn, high, upper))
    return None
