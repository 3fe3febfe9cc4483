"""Leaves a record of each operator call in the jaxpr, for `explain` to find. A record kept in
Python would be missed whenever JAX reuses a cached trace.

The primitive is the identity, and lowers to nothing.
"""

from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from jax import Array
from jax.extend.core import ClosedJaxpr, Jaxpr, Primitive
from jax.interpreters import ad, batching, mlir

Tangents = Sequence[Array | ad.Zero]


class Sighting(NamedTuple):
    note: Hashable
    backward: bool
    repeats: int  # The turns of the scans around it.
    copies: int  # The size of the `vmap`s around it.


def mark(arrays: Sequence[Array], note: Hashable) -> list[Array]:
    return _mark.bind(*arrays, note=note, backward=False, copies=1)


def sightings(
    jaxpr: Jaxpr | ClosedJaxpr, repeats: int = 1, recomputing: bool = False
) -> Iterator[Sighting]:
    """In the program's order. Forward passes that a checkpoint repeats are left out."""
    for equation in jaxpr.eqns:
        parameters = equation.params
        if equation.primitive is _mark:
            if parameters["backward"] or not recomputing:
                yield Sighting(repeats=repeats, **parameters)
            continue
        turns = parameters["length"] if equation.primitive.name == "scan" else 1
        again = recomputing or parameters.get("differentiated") is True
        for value in parameters.values():
            for each in value if isinstance(value, tuple | list) else [value]:
                if hasattr(each, "eqns"):
                    yield from sightings(each, repeats * turns, again)


def _on_nonzero(values: Tangents, **parameters: object) -> Tangents:
    nonzero = [x for x in values if type(x) is not ad.Zero]
    marked = iter(_mark.bind(*nonzero, **parameters) if nonzero else ())
    return [x if type(x) is ad.Zero else next(marked) for x in values]


def _jvp(
    primals: Sequence[Array], tangents: Tangents, **parameters: object
) -> tuple[list[Array], Tangents]:
    # The result is dropped, so that JAX still sees that the output is the saved residual.
    _mark.bind(*primals, **parameters)
    return list(primals), _on_nonzero(tangents, **parameters | {"backward": True})


def _batch(
    values: Sequence[Array], axes: Sequence[int | None], *, copies: int, **parameters: object
) -> tuple[list[Array], Sequence[int | None]]:
    size = next(x.shape[axis] for x, axis in zip(values, axes, strict=True) if axis is not None)
    return _mark.bind(*values, copies=copies * size, **parameters), axes


_mark = Primitive("attention_call")
_mark.multiple_results = True
_mark.def_impl(lambda *values, **_: values)
_mark.def_abstract_eval(lambda *avals, **_: avals)
mlir.register_lowering(_mark, lambda context, *values, **_: values)
ad.primitive_jvps[_mark] = _jvp
ad.primitive_transposes[_mark] = lambda cotangents, *_, **rest: _on_nonzero(cotangents, **rest)
batching.primitive_batchers[_mark] = _batch
