"""Turns a user's mask or bias function into a formula, by tracing it to a jaxpr.

The function is traced twice: on scalars, which gives the formula, and on arrays, to check that it
is elementwise.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal, jaxprs_in_params

from charm_jax.masks import evaluation, terms
from charm_jax.masks.evaluation import Primitive
from charm_jax.masks.operations import OPERATIONS
from charm_jax.masks.terms import Term

# The length at which a function is tried on arrays. No axis of its own is likely to have it.
PROBE = 7919
# The parameters that name the axes along which a primitive of one shape mixes its elements.
MIXED_AXES = {"rev": "dimensions", "sort": "dimension"} | dict.fromkeys(
    ("cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp"), "axis"
)
# Equations remember the mesh that they were traced under, and will run inside another.
NO_MESH = jax.sharding.AbstractMesh((), ())
UNCHANGED = frozenset({"pvary", "copy", "copy_p", "name", "reshard", "sharding_constraint"})


def trace(
    function: Callable[..., Any], arguments: Sequence[Any], what: str, widen: bool = False
) -> tuple[Term, tuple[Any, ...]]:
    """The formula of ``function(*arguments)``, and the arrays that the function closed over.

    ``arguments`` are pytrees of terms, and ``what`` names the caller in errors. With ``widen``,
    16-bit float arithmetic is done in float32, in which gradients are summed.
    """
    if not callable(function):
        raise ValueError(f"{what} takes a function, not {type(function).__name__}")
    what = f"{what}: the function {getattr(function, '__name__', repr(function))}"
    leaves, tree = jax.tree.flatten(list(arguments))

    def jaxpr_at(shape: tuple[int, ...]) -> Any:
        types = [jax.ShapeDtypeStruct(shape, leaf.dtype) for leaf in leaves]
        try:
            with jax.sharding.use_abstract_mesh(NO_MESH):
                return jax.make_jaxpr(lambda *xs: function(*jax.tree.unflatten(tree, xs)))(*types)
        except jax.errors.TracerBoolConversionError as error:
            raise ValueError(
                f"{what} branches on a traced value; use &, |, ~ and jnp.where in place of and, or,"
                " not and if"
            ) from error
        except jax.errors.TracerArrayConversionError as error:
            raise ValueError(
                f"{what} hands a traced value to NumPy; use jax.numpy, and index jnp.asarray(table)"
            ) from error
        except (TypeError, ValueError, IndexError) as error:
            raise ValueError(
                f"{what} must be elementwise, and take {len(arguments)} arguments; on"
                f" {'arrays' if shape else 'scalars'} it raised: {error}"
            ) from error

    scalar = jaxpr_at(())
    if [aval.shape for aval in scalar.out_avals] != [()]:
        raise ValueError(
            f"{what} is not elementwise: for one pair of tokens it gives {scalar.out_avals}"
        )
    if mixing := _mixing_primitive(jaxpr_at((PROBE,)).jaxpr, (True,) * len(leaves), set()):
        raise ValueError(
            f"{what} is not elementwise: its {mixing} mixes tokens; compute that beforehand, and"
            " pass it as query_data or key_data"
        )
    reader = _JaxprReader(widen, what)
    return reader.results(scalar, leaves)[0], tuple(reader.tables)


def _mixing_primitive(jaxpr: Any, of_tokens: tuple[bool, ...], searched: set[object]) -> str | None:
    """The name of the first primitive whose result for one token depends on another token, if there
    is one. ``of_tokens`` says which of the jaxpr's inputs have the axis of tokens."""
    if (id(jaxpr), of_tokens) in searched:
        return None
    searched.add((id(jaxpr), of_tokens))
    depends = {var for var, flag in zip(jaxpr.invars, of_tokens, strict=True) if flag}
    for equation in jaxpr.eqns:
        name, parameters = equation.primitive.name, equation.params
        flags = [not isinstance(var, Literal) and var in depends for var in equation.invars]
        shapes = [getattr(var.aval, "shape", ()) for var in equation.outvars]
        if name == "iota" and shapes[0][parameters["dimension"]] == PROBE:
            return name
        if not any(flags):
            continue
        depends.update(equation.outvars)
        if name == "jit":
            if found := _mixing_primitive(parameters["jaxpr"].jaxpr, tuple(flags), searched):
                return found
        elif not any(True for _ in jaxprs_in_params(parameters)):
            axes = np.ravel(parameters.get(MIXED_AXES.get(name, ""), ()))
            mixes = any(shapes[0][axis] == PROBE for axis in axes)
            if mixes or any(shape.count(PROBE) != 1 for shape in shapes):
                return name
    return None


class _JaxprReader:
    """Turns equations into terms, and collects the arrays that they close over."""

    def __init__(self, widen: bool, what: str) -> None:
        self.widen, self.what = widen, what
        self.tables: list[Any] = []
        self._places: dict[int, int] = {}  # Of the tables, by their identity.
        self._calls: dict[object, list[Term]] = {}
        self._equations = 0

    def results(self, closed: Any, arguments: Sequence[Term]) -> list[Term]:
        """The terms of a closed jaxpr's results. A ``jit`` that is called again with the same
        arguments is not read again."""
        call = id(closed), *arguments
        if call not in self._calls:
            self._calls[call] = self._read(closed, arguments)
        return self._calls[call]

    def _read(self, closed: Any, arguments: Sequence[Term]) -> list[Term]:
        jaxpr = closed.jaxpr
        self._equations += len(jaxpr.eqns)
        terms.check_size(self.what, self._equations)
        found = dict(zip(jaxpr.invars, arguments, strict=True))
        found.update(zip(jaxpr.constvars, map(self._table, closed.consts), strict=True))

        def of(var: Any) -> Term:
            if not isinstance(var, Literal):
                return found[var]
            aval: Any = var.aval
            value = np.asarray(var.val, aval.dtype)
            return self._table(value) if aval.shape else terms.constant(value, self._dtype(aval))

        for equation in jaxpr.eqns:
            results = self._equation(equation, [*map(of, equation.invars)])
            found.update(zip(equation.outvars, results, strict=True))
        return [*map(of, jaxpr.outvars)]

    def _dtype(self, x: Any) -> Any:
        narrow = jnp.issubdtype(x.dtype, jnp.floating) and x.dtype.itemsize < 4
        return np.dtype(np.float32) if self.widen and narrow else x.dtype

    def _table(self, x: Any) -> Term:
        place = self._places.setdefault(id(x), len(self.tables))
        self.tables[place : place + 1] = [x]
        return terms.read("tables", place, self._dtype(jax.typeof(x)), jnp.shape(x))

    def _equation(self, equation: Any, arguments: list[Term]) -> list[Term]:
        name, parameters = equation.primitive.name, equation.params
        results = [var.aval for var in equation.outvars]
        if name == "jit":
            return self.results(parameters["jaxpr"], arguments)
        if name in UNCHANGED:
            return arguments
        if name == "convert_element_type":
            return [_cast(arguments[0], self._dtype(results[0]))]
        if name == "integer_pow" and parameters["y"] == 2:
            name = "square"
        is_choice = name != "select_n" or (arguments[0].dtype == np.bool_ and len(arguments) == 3)
        if name in OPERATIONS and is_choice and not results[0].shape:
            return [_constant_folded(terms.term(name, arguments, self._dtype(results[0])))]

        typed = any(True for _ in jaxprs_in_params(parameters)) or any(
            "type" in key and value is not None for key, value in parameters.items()
        )
        if typed:  # It runs in the dtypes that it was traced in.
            arguments = [
                _cast(x, var.aval.dtype) for x, var in zip(arguments, equation.invars, strict=True)
            ]
        unsharded = tuple(
            (key, None if key in ("sharding", "out_sharding") else value)
            for key, value in parameters.items()
        )
        return [
            _cast(
                terms.term(
                    "primitive",
                    arguments,
                    x.dtype if typed else self._dtype(x),
                    x.shape,
                    Primitive(equation.primitive, unsharded, index),
                ),
                self._dtype(x),
            )
            for index, x in enumerate(results)
        ]


def _constant_folded(x: Term) -> Term:
    """Does integer arithmetic on constants now. ``jnp.remainder`` tests its divisor for zero, and a
    kernel would otherwise load that test's result for each token, and divide by a variable."""
    if any(part.operation != "constant" for part in x.arguments):
        return x
    [value] = evaluation.in_numpy([x], terms.Inputs())
    return x if value is None else terms.constant(value.item(), x.dtype)


def _cast(x: Term, dtype: np.dtype) -> Term:
    if x.dtype == dtype:
        return x
    if x.operation == "constant":
        return terms.constant(x.value, dtype)
    return terms.term("convert_element_type", [x], dtype, x.shape)
