"""Computes formulas for many tokens at once, in NumPy at trace time or in JAX.

Every value leads with the axes ``[B, N, T, S]``, of size 1 where it does not vary. So a term that
depends on one token alone is computed once for that token, and not for each pair.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from charm_jax._base import compat
from charm_jax._base.compat.unchecked import call_unchecked
from charm_jax.masks import block_table, terms
from charm_jax.masks.operations import OPERATIONS
from charm_jax.masks.terms import Inputs, Term

RANK = 4
# The axes that each field of `Inputs` lacks.
_MISSING = Inputs((1, 3), (1, 2), (1, 3), (1, 2), (1, 2, 3), (0, 1, 2, 3), (0, 2, 3), ())


class Primitive(NamedTuple):
    """A JAX primitive in a user's function that is not among `OPERATIONS`, with its parameters.
    ``result`` picks one of its results, if it has several."""

    primitive: Any
    parameters: tuple[tuple[str, Any], ...]
    result: int

    def __call__(self, *arguments: Array) -> Array:
        parameters = self.primitive.get_bind_params(dict(self.parameters))
        found = self.primitive.bind(*arguments, **parameters)
        return found[self.result] if self.primitive.multiple_results else found


def in_numpy(formulas: Sequence[Term], inputs: Inputs) -> list[np.ndarray | None]:
    """Each formula's value at trace time, or ``None`` if it needs a JAX array or a `Primitive`. One
    that needs floats is ``None`` too, since a device may round them differently."""

    def visit(node: Term, arguments: list[Any]) -> Any:
        if node.operation == "constant":
            return node.value.reshape((1,) * RANK)
        if node.operation == "input":
            found = node.detail.of(inputs)
            return _with_all_axes(node, found, np) if isinstance(found, np.ndarray) else None
        exact = all(part.dtype.kind in "biu" for part in (node, *node.arguments))
        if node.operation == "primitive" or not exact or any(x is None for x in arguments):
            return None
        return OPERATIONS[node.operation].known(*arguments).astype(node.dtype, copy=False)

    with np.errstate(all="ignore"):
        return terms.fold(formulas, visit)


def in_jax(formulas: Sequence[Term], inputs: Inputs) -> list[Array]:
    """Each formula's value, as a JAX array."""
    evaluation = Evaluation(tuple(formulas))
    if compat.varying_axes(inputs) and evaluation.has_primitives:
        return call_unchecked(evaluation, inputs)
    return evaluation(inputs)


@dataclass(frozen=True)
class Evaluation:
    """The work of `in_jax`, as the hashable function that `call_unchecked` needs."""

    formulas: tuple[Term, ...]

    @property
    def has_primitives(self) -> bool:
        """Whether a formula has a `Primitive`. Those were traced outside the call's ``shard_map``,
        and so fail its checks of types."""
        return any(node.operation == "primitive" for node in terms.subterms(self.formulas))

    def __call__(self, inputs: Inputs) -> list[Array]:
        def visit(node: Term, arguments: list[Array]) -> Array:
            if node.operation == "constant":
                return jnp.full((1,) * RANK, node.value, node.dtype)
            if node.operation == "input":
                return _with_all_axes(node, node.detail.of(inputs), jnp)
            if node.operation == "primitive":
                return _vmapped(node.detail, arguments, RANK)
            if node.operation == block_table.LOOKUP:
                (query, key, table), (height, width) = arguments, node.detail.block_size
                return block_table.entries(
                    table, query[:, 0, :, 0] // height, key[:, 0, 0] // width
                )
            return OPERATIONS[node.operation].traced(*arguments).astype(node.dtype)

        return terms.fold(self.formulas, visit)


def _with_all_axes(node: Term, x: Any, xp: Any) -> Any:
    x = xp.expand_dims(x, getattr(_MISSING, node.detail.field))
    return x if x.dtype == node.dtype else x.astype(node.dtype)


def _vmapped(primitive: Primitive, arguments: Sequence[Array], rank: int) -> Array:
    """Applies a primitive that was traced for one pair of tokens over ``rank`` leading axes."""
    if rank == 0:
        return primitive(*arguments)
    axes = [None if len(x) == 1 else 0 for x in arguments]
    arguments = [x[0] if len(x) == 1 else x for x in arguments]
    if 0 not in axes:
        return _vmapped(primitive, arguments, rank - 1)[None]
    return jax.vmap(lambda xs: _vmapped(primitive, xs, rank - 1), (axes,))(arguments)
