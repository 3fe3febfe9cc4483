"""The operands of a step, and the matmuls that one device does with them."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from cais_jax._base.dtypes import accumulator, common, plus
from cais_jax.matmuls.options import Arrays, DTypes, MatmulOptions


class ScatterOperands(NamedTuple):
    """A matmul and reduce-scatter: ``x @ w`` is summed over these pairs and over the devices, and
    each device keeps its own rows of the sum."""

    xs: Arrays
    ws: Arrays


class GatherOperands(NamedTuple):
    """An all-gather and matmul.

    Attributes:
        shard: This device's rows, which are gathered.
        ws: The weights that multiply the gathered rows.
        dtypes: The dtype of the product with each weight.
        keep: Whether to return the gathered rows too, which the weights' gradients need.
    """

    shard: Array
    ws: Arrays
    dtypes: DTypes
    keep: bool


def matmul(options: MatmulOptions, x: Array, w: Array) -> Array:
    dtype = accumulator(common(x, w))
    return jnp.matmul(x, w, precision=options.precision, preferred_element_type=dtype)


def weight_gradient(options: MatmulOptions, x: Array, cotangent: Array, w: Array) -> Array:
    leading = tuple(range(x.ndim - 1))
    return jnp.tensordot(
        x,
        cotangent,
        (leading, leading),
        precision=options.precision,
        preferred_element_type=accumulator(common(x, cotangent)),
    ).astype(w.dtype)


def transposed(ws: Sequence[Array]) -> Arrays:
    return tuple(w.T for w in ws)


def partial_sum(options: MatmulOptions, xs: Sequence[Array], ws: Sequence[Array]) -> Array:
    """This device's sum of ``x @ w`` over the pairs, in the dtype in which it is sent."""
    terms = (matmul(options, x, w) for x, w in zip(xs, ws, strict=True))
    partial = functools.reduce(plus, terms)
    if options.partial_dtype is None:
        return partial
    if not jnp.issubdtype(partial.dtype, jnp.floating):
        raise ValueError(f"partial_dtype would round {partial.dtype} sums; pass partial_dtype=None")
    return partial.astype(options.partial_dtype)


def products(
    options: MatmulOptions, rows: Array, ws: Arrays, dtypes: Sequence[jnp.dtype]
) -> Arrays:
    return tuple(matmul(options, rows, w).astype(d) for w, d in zip(ws, dtypes, strict=True))
