"""Random mask formulas over every operation that the manual lists for the Pallas kernels.

Each operation is drawn once for each way of making some of its operands constants. Its other
operands are random formulas of a query and a key together, since XLA computes whatever depends on
one token alone and a kernel would never see it.
"""

import itertools
import operator
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

LOWEST, HIGHEST = -(2**31), 2**31 - 1
# Floats are small multiples of a quarter, so that no sum or product is rounded, fused or not.
CONSTANTS = {
    "bool": [False, True],
    "int32": [LOWEST, -70_000, -33, -7, -3, -2, -1, -1, 0, 0, 1, 2, 3, 5, 31, 32, 40, HIGHEST],
    "float32": [-np.inf, -3.0, -1.0, -0.25, -0.0, 0.0, 0.5, 2.0, np.inf, np.nan],
}


class Operation(NamedTuple):
    function: Callable
    operands: tuple[str, ...]  # their dtypes
    result: str


def _operations():
    comparisons = [operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne]
    bitwise = [operator.and_, operator.or_, operator.xor]
    arithmetic = [operator.add, operator.sub, operator.mul, jnp.minimum, jnp.maximum]
    divisions = [operator.floordiv, operator.mod, lax.div, lax.rem]
    binary = {
        "bool": bitwise,
        "int32": [*arithmetic, *divisions, *bitwise, operator.lshift, operator.rshift],
        "float32": arithmetic,
    }
    unary = {
        "bool": [operator.invert],
        "int32": [operator.neg, operator.invert, abs, jnp.sign, jnp.square],
        "float32": [operator.neg, abs, jnp.square],
    }
    for dtype in CONSTANTS:
        yield from (Operation(f, (dtype,), dtype) for f in unary[dtype])
        yield from (Operation(f, (dtype, dtype), dtype) for f in binary[dtype])
        yield from (Operation(f, (dtype, dtype), "bool") for f in comparisons)
        yield Operation(jnp.where, ("bool", dtype, dtype), dtype)
        for other in CONSTANTS.keys() - {dtype}:
            yield Operation(getattr(jnp, dtype.replace("bool", "bool_")), (other,), dtype)


OPERATIONS = sorted(_operations(), key=lambda x: (x.function.__name__, x.operands, x.result))


class Formula(NamedTuple):
    text: str
    function: Callable  # of (q, k, query data, key data), like a mask's function


# Cheap values of a pair, of both signs. `x` and `y` are the query's data and the key's.
PAIRS = {
    "bool": [
        Formula("k > q", lambda q, k, x, y: k > q),
        Formula("x.flag ^ y.flag", lambda q, k, x, y: x.flag ^ y.flag),
        Formula("x.whole < y.whole", lambda q, k, x, y: x.whole < y.whole),
    ],
    "int32": [
        Formula("q - k", lambda q, k, x, y: q - k),
        Formula("x.whole - y.whole", lambda q, k, x, y: x.whole - y.whole),
        Formula("x.whole ^ y.whole", lambda q, k, x, y: x.whole ^ y.whole),
    ],
    "float32": [
        Formula("x.real - y.real", lambda q, k, x, y: x.real - y.real),
        Formula("x.real * y.real", lambda q, k, x, y: x.real * y.real),
    ],
}


class Data(NamedTuple):
    """One side's data, each [1, tokens]."""

    flag: np.ndarray
    whole: np.ndarray
    real: np.ndarray


def token_data(rng, tokens):
    """Mostly small values, so that tests go both ways, and some from the ends of their types."""
    rare = rng.random((1, tokens)) < 0.15

    def values(dtype, usual):
        return np.where(rare, rng.choice(CONSTANTS[dtype], rare.shape), usual).astype(dtype)

    small = rng.integers(-6, 7, (2, 1, tokens))
    return Data(small[0] % 2 == 0, values("int32", small[0]), values("float32", small[1] / 4))


def _pick(rng, choices):
    return choices[rng.integers(len(choices))]


def _constant(rng, dtype):
    value = np.dtype(dtype).type(_pick(rng, CONSTANTS[dtype]))
    return Formula(str(value), lambda *_: jnp.asarray(value))


def _applied(operation, operands):
    text = f"{operation.function.__name__}({', '.join(x.text for x in operands)})"
    return Formula(text, lambda *x: operation.function(*(part.function(*x) for part in operands)))


def _placings(operation):
    """Each way of making some operands constants, but not all."""
    return [
        x for x in itertools.product([False, True], repeat=len(operation.operands)) if not all(x)
    ]


def _drawn(rng, operation, constants, depth):
    operands = [
        _constant(rng, dtype) if is_constant else _of_a_pair(rng, dtype, depth)
        for dtype, is_constant in zip(operation.operands, constants, strict=True)
    ]
    return _applied(operation, operands)


def _of_a_pair(rng, dtype, depth):
    if not depth or rng.random() < 0.5:
        return _pick(rng, PAIRS[dtype])
    # A large integer as a float would make later sums round.
    choices = [
        x
        for x in OPERATIONS
        if x.result == dtype and (dtype != "float32" or x.operands[0] != "int32")
    ]
    operation = _pick(rng, choices)
    return _drawn(rng, operation, _pick(rng, _placings(operation)), depth - 1)


def _as_test(rng, formula, dtype):
    """By an order, which shows a lost sign, where equality would not."""
    if dtype == "bool":
        return formula
    order = _pick(rng, [operator.lt, operator.ge])
    return _applied(Operation(order, (dtype, dtype), "bool"), [formula, _pick(rng, PAIRS[dtype])])


def every_operation(rng, depth):
    """A bool formula for each operation and placing of constants, in random order. `depth` is how
    many more operations an operand may go through."""
    formulas = [
        _as_test(rng, _drawn(rng, operation, constants, depth), operation.result)
        for operation in OPERATIONS
        for constants in _placings(operation)
    ]
    return [formulas[i] for i in rng.permutation(len(formulas))]
