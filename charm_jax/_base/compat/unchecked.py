"""Runs a function inside ``shard_map`` that would fail its check of varying axes (``check_vma``).

The function is wrapped in a primitive of its own, so that it is traced only with the check off.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax._src import config as private_config
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from charm_jax._base.compat import vary, varying_axes


@functools.partial(jax.jit, static_argnums=0)
def call_unchecked(function: Callable[..., Any], *arguments: Any) -> Any:
    """Calls a hashable function without collectives, hiding it from ``check_vma``.

    An interpreted ``pallas_call`` fails that check, and so do equations that were traced outside.
    Results vary as the arguments do.
    """
    leaves, tree = jax.tree.flatten(arguments)
    structures = []

    @jax.jit  # So that its shapes, its abstract evaluation and its lowering share one trace.
    def flat(*leaves: Any) -> list[Any]:
        results, structure = jax.tree.flatten(function(*jax.tree.unflatten(tree, leaves)))
        structures.append(structure)
        return results

    results = _unchecked.bind(*leaves, function=flat)
    return vary(jax.tree.unflatten(structures[0], results), varying_axes(leaves))


@contextlib.contextmanager
def _unchecked_scope() -> Iterator[None]:
    """Explicit axes left outside a partly manual ``shard_map`` trip the interpreter as well."""
    mesh = jax.sharding.get_abstract_mesh()
    types = dict.fromkeys(mesh.explicit_axes, jax.sharding.AxisType.Auto)
    relaxed = jax.sharding.use_abstract_mesh(mesh.update_axis_types(types))
    with private_config._check_vma(False), relaxed:
        yield


def _plain(value: Any) -> jax.core.ShapedArray:
    return jax.core.ShapedArray(value.shape, value.dtype)


def _shapes(*avals: Any, function: Callable[..., Any]) -> list[Any]:
    with _unchecked_scope():
        return list(map(_plain, jax.eval_shape(function, *map(_plain, avals))))


def _lower(context: Any, *values: Any, function: Callable[..., Any]) -> Any:
    with _unchecked_scope():
        plain = context.replace(avals_in=list(map(_plain, context.avals_in)))
        return mlir.lower_fun(function, multiple_results=True)(plain, *values)


def _batch(values: Any, axes: Any, *, function: Callable[..., Any]) -> tuple[Any, list[int]]:
    size = next(v.shape[axis] for v, axis in zip(values, axes, strict=True) if axis is not None)
    stacked = [batching.bdim_at_front(v, a, size) for v, a in zip(values, axes, strict=True)]
    results = _unchecked.bind(*stacked, function=lambda *xs: lax.map(lambda x: function(*x), xs))
    return results, [0] * len(results)


def _jvp(values: Any, tangents: Any, *, function: Callable[..., Any]) -> tuple[Any, list[Any]]:
    """Forward mode only: the result can't be transposed."""
    moving = [i for i, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero)]

    def pushed(*arrays: Any) -> list[Any]:
        def of_moving(*some: Any) -> list[Any]:
            changed = dict(zip(moving, some, strict=True))
            found = function(*(changed.get(i, x) for i, x in enumerate(arrays[: len(values)])))
            return [x for x in found if jnp.issubdtype(x.dtype, jnp.inexact)]

        return jax.jvp(of_moving, [arrays[i] for i in moving], list(arrays[len(values) :]))[1]

    results = _unchecked.bind(*values, function=function)
    found = iter(_unchecked.bind(*values, *(tangents[i] for i in moving), function=pushed))
    return results, [
        next(found)
        if jnp.issubdtype(x.dtype, jnp.inexact)
        else ad.Zero(jax.typeof(x).to_tangent_aval())
        for x in results
    ]


_unchecked = Primitive("call_unchecked")
_unchecked.multiple_results = True
_unchecked.def_impl(lambda *values, function: function(*values))
_unchecked.def_abstract_eval(_shapes)
mlir.register_lowering(_unchecked, _lower)
ad.primitive_jvps[_unchecked] = _jvp
batching.primitive_batchers[_unchecked] = _batch
