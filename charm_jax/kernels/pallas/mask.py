"""Evaluates a mask on one block, inside a kernel.

A mask's formula has parts that depend on one token alone, such as ``position // 8``. XLA computes
those once for each token, and they reach the kernel as vectors. The kernel does only the operations
that
join a query's values to a key's.

Hiding whole tokens, as padding needs, costs no operation of its own where the formula has a
comparison ``key position < stop``, as causal masks and windows do. A hidden key's position becomes
the highest integer, and a hidden query's stop the lowest.
"""

import functools
from collections.abc import Callable, Container, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from charm_jax.kernels import blocks
from charm_jax.kernels.interface import KernelConfig, TileArrays
from charm_jax.kernels.pallas.integer_ops import INT32_OPERATIONS, from_float
from charm_jax.masks import terms
from charm_jax.masks.block_table import LOOKUP
from charm_jax.masks.operations import COMPARISONS, HIGHEST, LOWEST, OPERATIONS
from charm_jax.masks.rule import Rule, side_of
from charm_jax.masks.terms import KEY, KEY_POSITION, QUERY, QUERY_POSITION, Term

MOST_TOKEN_TERMS = 8  # On each side. Each takes shared memory, and registers.

_NUMBERS = {"add", "sub", "mul", "neg", "abs", "square", "min", "max", "select_n"}
_BITS = {"and", "or", "xor", "not"}
# What Mosaic GPU lowers, by the dtype of the result.
LOWERED = {
    "bool": {*COMPARISONS, *_BITS, "select_n", "convert_element_type", LOOKUP},
    "int32": {*_NUMBERS, *_BITS, "div", "rem", "sign", "convert_element_type"}
    | {"shift_left", "shift_right_arithmetic"},
    "float32": {*_NUMBERS, "convert_element_type"},
}


def why_unsupported(rule: Rule) -> str | None:
    """Why a kernel can't evaluate this mask, or None."""
    for node in terms.subterms([rule.pair_test], leaves=(*rule.token_terms, *rule.lookups)):
        if side_of(node) is None and node.operation not in LOWERED.get(node.dtype.name, ()):
            name = node.detail.primitive.name if node.operation == "primitive" else node.operation
            return f"it can't lower the mask's {node.dtype} {name} of a query and a key together"
    for term in rule.token_terms:
        if term.dtype.itemsize > 4:
            return f"it can't lower the mask's {term.dtype} values"
    for side in (QUERY, KEY):
        count = sum(side_of(term) == side for term in rule.token_terms) + len(rule.lookups)
        if count > MOST_TOKEN_TERMS:
            return (
                f"it can't lower a mask of {count} values for each {side}, only {MOST_TOKEN_TERMS}"
            )
    return None


def vectors(tile: TileArrays, config: KernelConfig) -> tuple[dict[str, Array], dict[str, Array]]:
    """The vectors that `visible` reads: the queries' and the keys', each ``[B or 1, tokens]`` of 32
    bits."""
    per_token, names = blocks.token_values(tile, config), _names(config.mask)
    found: dict[Any, dict[str, Array]] = {QUERY: {}, KEY: {}}
    for term, x in per_token.by_term.items():
        found[side_of(term)][names[term]] = jnp.asarray(x, _register_type(term.dtype))
    if any(valid is not None for valid in per_token.valid.values()):
        found[QUERY].setdefault("stop", jnp.full_like(tile.queries.positions, HIGHEST))
        found[KEY].setdefault("key_position", tile.keys.positions)
        for side, name, hidden in ((QUERY, "stop", LOWEST), (KEY, "key_position", HIGHEST)):
            if per_token.valid[side] is not None:
                found[side][name] = jnp.where(per_token.valid[side], found[side][name], hidden)
    return found[QUERY], found[KEY]


def visible(
    rule: Rule, given: Container[str], broadcast: Callable[[str], Array], kept: Mapping[Term, Array]
) -> Array | None:
    """Which pairs of a block are visible, or ``None`` for all. ``given`` has the names of the
    `vectors`, and ``broadcast`` spreads the one of a name over the block. ``kept`` has the values
    of the block-sparse lookups, except those that the work list has settled."""
    names = _names(rule)

    def visit(node: Term, arguments: list[Any]) -> Any:
        if node.operation == LOOKUP:
            return kept.get(node, np.True_)
        if node in names:
            return _converted(broadcast(names[node]), node.dtype == np.bool_)
        if node.operation == "constant":
            return node.value.astype(bool if node.dtype == bool else _register_type(node.dtype))
        return _operate(node, arguments)

    parts = [x for x in terms.conjuncts(rule.pair_test) if x in kept or x not in rule.lookups]
    tests = terms.fold(parts, visit, leaves=(*names, *rule.lookups))
    if "stop" in given and "stop" not in names.values():
        tests.append(broadcast("key_position") < broadcast("stop"))
    return functools.reduce(lax.bitwise_and, tests) if tests else None


def _operate(node: Term, arguments: list[Any]) -> Array:
    if node.operation == "convert_element_type":
        if node.dtype == np.int32 and arguments[0].dtype == np.float32:
            return from_float(arguments[0])
        return _converted(arguments[0], node.dtype == np.bool_).astype(node.dtype)
    if node.dtype == np.int32 and node.operation in INT32_OPERATIONS:
        return INT32_OPERATIONS[node.operation](*arguments)
    return OPERATIONS[node.operation].traced(*arguments)


def _converted(x: Array, to_bool: bool) -> Array:
    return x != x.dtype.type(0) if to_bool else x


def _names(rule: Rule) -> dict[Term, str]:
    """Names each per-token term's vector. Positions get the names under which ALiBi reads them
    too, so they are loaded once."""
    names = {QUERY_POSITION: "query_position", KEY_POSITION: "key_position"}
    for part in terms.conjuncts(rule.pair_test):
        if part.operation == "lt" and part.arguments[0] is KEY_POSITION:
            stop = part.arguments[1]
            if side_of(stop) == QUERY and stop not in names:
                names[stop] = "stop"
                break
    return {term: names.get(term, f"mask_term_{i}") for i, term in enumerate(rule.token_terms)}


def _register_type(dtype: np.dtype) -> np.dtype:
    """Narrower values are widened, which keeps their order."""
    if dtype.itemsize == 4:
        return dtype
    return np.dtype(np.float32 if jnp.issubdtype(dtype, jnp.floating) else np.int32)
