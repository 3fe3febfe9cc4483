"""A bias given as a function of head and positions, which a kernel computes a block at a time."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from charm_jax._base import compat
from charm_jax._base.compat.unchecked import call_unchecked
from charm_jax._base.promotion import wide
from charm_jax.masks import evaluation, terms, tracing
from charm_jax.masks.terms import KEY_POSITION, QUERY_POSITION, Inputs, Term

# Which queries and which keys are not padding: bool ``[B or 1, tokens]``, or None for all.
Validity = tuple[Array | None, ...]


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Bias:
    """What `bias_from_function` gives: a pytree whose arrays are the function's parameters."""

    formula: Term = field(metadata={"static": True})
    tables: tuple[Any, ...]


def bias_from_function(fn: Callable[..., ArrayLike]) -> Bias:
    """Adds ``fn(head, query position, key position)``, an elementwise function, to the logits.

    Pass it as ``bias``. The arrays that ``fn`` closes over get gradients, and every device holds
    them whole. No array of all the pairs is ever made.
    """
    arguments = [terms.read("head"), QUERY_POSITION, KEY_POSITION]
    formula, tables = tracing.trace(fn, arguments, "bias_from_function", widen=True)
    if not jnp.issubdtype(formula.dtype, jnp.floating) | jnp.issubdtype(formula.dtype, jnp.integer):
        raise ValueError(
            f"bias_from_function: the function {getattr(fn, '__name__', fn)} gives {formula.dtype};"
            " give a real number, or use from_function for a mask"
        )
    return Bias(formula, tables)


def is_parameter(table: Array) -> bool:
    """Whether an array that the function closed over gets a gradient."""
    return jnp.issubdtype(table.dtype, jnp.floating)


def widened(bias: Bias) -> Bias:
    """The bias with its parameters cast to the dtypes that their gradients are summed in."""
    tables = map(jnp.asarray, bias.tables)
    return Bias(
        bias.formula, tuple(x.astype(wide(x.dtype)) if is_parameter(x) else x for x in tables)
    )


def values(formula: Term, inputs: Inputs, valid: Validity) -> Array:
    """The bias for a block of tokens, ``[B or 1, N or 1, T or 1, S or 1]``. Its values at padding
    mean nothing."""
    return evaluation.in_jax([formula], _away_from_padding(inputs, valid))[0]


def _away_from_padding(inputs: Inputs, valid: Validity) -> Inputs:
    """The inputs with each padding token moved to the position of a valid one.

    At padding's own position the function may be NaN, which a gradient of zero would not remove. If
    a side has no valid token, the parameters get no gradient.
    """
    positions, tables = [inputs.query_position, inputs.key_position], inputs.tables
    for side, flags in enumerate(valid):
        if flags is None:
            continue
        own = positions[side]
        flags = jnp.any(flags, 0, keepdims=True) if len(own) == 1 else flags
        positions[side] = jnp.where(flags, own, jnp.where(flags, own, own.min()).max())
        tables = tuple(
            jnp.where(flags.any(), x, lax.stop_gradient(x)) if is_parameter(x) else x
            for x in tables
        )
    return inputs._replace(query_position=positions[0], key_position=positions[1], tables=tables)


def gradients(formula: Term, inputs: Inputs, valid: Validity, d_logits: Array) -> tuple[Array, ...]:
    """The gradient of each of the bias's parameters, from that of the logits, ``[B, N, T, S]``."""
    pull, arguments = _Pullback(formula), (inputs, valid, d_logits)
    return call_unchecked(pull, *arguments) if compat.varying_axes(arguments) else pull(*arguments)


@dataclass(frozen=True)
class _Pullback:
    """The work of `gradients`, as the hashable function that `call_unchecked` needs."""

    formula: Term

    def __call__(self, inputs: Inputs, valid: Validity, d_logits: Array) -> tuple[Array, ...]:
        def added(*parameters: Array) -> Array:
            own = iter(parameters)
            tables = tuple(next(own) if is_parameter(x) else x for x in inputs.tables)
            found = values(self.formula, inputs._replace(tables=tables), valid)
            return jnp.broadcast_to(found.astype(d_logits.dtype), d_logits.shape)

        return jax.vjp(added, *filter(is_parameter, inputs.tables))[1](d_logits)
