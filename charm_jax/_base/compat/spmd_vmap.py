"""A custom VJP and an optimisation barrier that work in a ``shard_map`` under
``vmap(spmd_axis_name=...)``.

Such a ``vmap`` types the arrays that it maps as varying over its mesh axis, and leaves the others,
such as shared weights, as they are. JAX's own forms of the two can't take that mixture.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax._src import core as private_core
from jax.extend.core import Primitive
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import ad, batching, mlir

from charm_jax._base.compat import JAX_VERSION, Tree

Result = TypeVar("Result")


def call_custom_vjp(function: Callable[..., Result], *operands: Any) -> Result:
    """Calls a function that has a custom VJP.

    Under such a ``vmap``, JAX would not sum a shared operand's gradient over the devices, and
    raises. So while differentiating, each example gets its own copy of every operand.
    """
    if not private_core.get_axis_env().spmd_axis_names:
        return function(*operands)
    call = jax.custom_vjp(lambda shared, copies: function(*shared))
    call.defvjp(
        lambda shared, copies: jax.vjp(function, *copies),
        lambda pull_back, cotangent: (None, pull_back(cotangent)),
    )
    return call(lax.stop_gradient(operands), _all_mapped(operands))


def _all_mapped(tree: Tree) -> Tree:
    # True whatever the values, and mapped if any leaf is.
    true = functools.reduce(jnp.logical_and, (x.ravel()[:0].all() for x in jax.tree.leaves(tree)))
    return jax.tree.map(lambda x: jnp.where(true, x, jnp.zeros_like(x)), tree)


def optimization_barrier(tree: Tree) -> Tree:
    """``lax.optimization_barrier``, which on jax 0.10 refuses mapped arrays beside unmapped
    ones."""
    if JAX_VERSION >= (0, 11):
        return lax.optimization_barrier(tree)
    leaves, structure = jax.tree.flatten(tree)
    return jax.tree.unflatten(structure, _barrier.bind(*leaves) if leaves else [])


_barrier = Primitive("optimization_barrier_of_any_types")
_barrier.multiple_results = True
_barrier.def_impl(lambda *arrays: arrays)
_barrier.def_abstract_eval(lambda *avals: avals)
mlir.register_lowering(_barrier, lambda _, *values: stablehlo.OptimizationBarrierOp(values).results)
batching.primitive_batchers[_barrier] = lambda arrays, axes: (_barrier.bind(*arrays), axes)
ad.deflinear2(
    _barrier, lambda cotangents, *_: _barrier.bind(*map(ad.instantiate_zeros, cotangents))
)
