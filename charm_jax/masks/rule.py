"""What kernels ask of a mask's formula: which pairs are visible, and which blocks are empty or
full.

The formula is taken apart at its outermost "and"s. The parts that read one token alone say whether
that token is *valid*. The others, together, are the *pair test*. Within it, each largest subterm
that reads one token alone is a *per-token term*. XLA computes those once for each token, so a
kernel is left only the operations that join a query's values to a key's.

For example, in ``k < length and k >= q - 128`` the first part is the keys' validity. The second is
the pair test, whose per-token terms are ``k`` and ``q - 128``.
"""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from charm_jax.masks import block_table, bounds, evaluation, terms
from charm_jax.masks.bounds import Bounds
from charm_jax.masks.terms import KEY, QUERY, TRUE, Inputs, Term

SIDES = (QUERY, KEY)


def side_of(formula: Term) -> str | None:
    """The token that a term depends on, `QUERY` or `KEY`, or ``None`` if it depends on both. A term
    that depends on neither counts as the query's."""
    return None if len(formula.sides) == 2 else KEY if KEY in formula.sides else QUERY


@dataclass(frozen=True)
class Rule:
    """The static part of a mask: its formula, without the arrays. It is hashable."""

    formula: Term = TRUE

    def _part(self, side: str | None) -> Term:
        found = (part for part in terms.conjuncts(self.formula) if side_of(part) == side)
        return functools.reduce(terms.both, found, TRUE)

    @functools.cached_property
    def validity(self) -> dict[str, Term]:
        """What a token of each side must meet, whatever the other token is."""
        return {side: part for side in SIDES if (part := self._part(side)) is not TRUE}

    @functools.cached_property
    def pair_test(self) -> Term:
        """The parts of the formula that depend on both tokens, joined by "and"."""
        return self._part(None)

    @functools.cached_property
    def token_terms(self) -> tuple[Term, ...]:
        """The largest subterms of the pair test that depend on one token alone, except constants
        and whole tables."""
        nodes = terms.subterms([self.pair_test], leaves=self.lookups)
        joining = (x for x in nodes if side_of(x) is None and x not in self.lookups)
        found = (part for node in joining for part in node.arguments if side_of(part))
        return tuple(dict.fromkeys(x for x in found if x.operation != "constant" and not x.shape))

    @functools.cached_property
    def lookups(self) -> tuple[Term, ...]:
        """The terms that read the tables of block-sparse masks."""
        return block_table.lookups(self.formula)

    @property
    def hides(self) -> bool:
        """Whether it may hide any pair."""
        return self.formula is not TRUE

    @property
    def separates_documents(self) -> bool:
        """Whether a query sees only keys whose data equals its own, as under segment ids."""
        return any(
            part.operation == "eq" and {"query_data", "key_data"} <= part.fields
            for part in terms.conjuncts(self.pair_test)
        )

    def visible(self, inputs: Inputs) -> Array:
        """The mask of every pair, bool ``[B or 1, N or 1, T or 1, S or 1]``."""
        return evaluation.in_jax([self.formula], jax.lax.stop_gradient(inputs))[0]

    def token_values(
        self, inputs: Inputs, valid: tuple[Any, Any] = (None, None), traces: bool = True
    ) -> "TokenValues":
        """Computes the per-token terms and the validity of some queries and keys.

        ``valid`` may hide more of each side's tokens, such as padding. A value is computed in NumPy
        where that is possible, and otherwise in JAX. It is left unknown if it reads an input that
        is missing, or if it needs JAX and ``traces`` is false.
        """
        wanted = [*self.token_terms, *self.validity.values()]
        found: dict[Term, Any] = dict(zip(wanted, evaluation.in_numpy(wanted, inputs), strict=True))
        computable = dict(zip(wanted, _have_their_inputs(wanted, inputs), strict=True))
        traced = [x for x in wanted if found[x] is None and computable[x]]
        if traced and traces:
            values = evaluation.in_jax(traced, jax.lax.stop_gradient(inputs))
            found.update(zip(traced, values, strict=True))
        tokens = {QUERY: inputs.query_position.shape[1], KEY: inputs.key_position.shape[1]}

        def vector(formula: Term) -> Any:
            x, side = found[formula], side_of(formula) or QUERY
            if x is None:
                return None
            return _array_module(x).broadcast_to(x.reshape(len(x), -1), (len(x), tokens[side]))

        def all_valid(side: str, given: Any) -> Any:
            own = vector(self.validity[side]) if side in self.validity else None
            return given if own is None else own if given is None else own & given

        return TokenValues(
            self,
            {token_term: vector(token_term) for token_term in self.token_terms},
            dict(zip(SIDES, map(all_valid, SIDES, valid), strict=True)),
            tokens,
            all(found[part] is not None for part in self.validity.values()),
        )


EVERYTHING = Rule()


class TokenValues(NamedTuple):
    """The values of a rule's per-token terms for some queries and keys, and which of those tokens
    are valid. Each array is ``[B or 1, tokens]``."""

    rule: Rule
    by_term: dict[Term, Any]  # None where unknown
    valid: dict[str, Any]  # Of each side. None where all its tokens are valid.
    tokens: dict[str, int]  # How many each side has.
    knows_validity: bool  # False if some test of validity lacked an input.

    def classify(
        self, query_block: int, key_block: int, lookups: Mapping[Term, Bounds] | None = None
    ) -> tuple[Any, Any]:
        """Which blocks of pairs a kernel must compute, and in which of them it can ignore the mask.

        Returns ``(some, every)``, each bool ``[B or 1, T / query_block, S / key_block]``. A block
        without ``some`` has no visible pair, and a block with ``every`` has no hidden one. Both are
        judged from the smallest and largest per-token values in the block, and err on the safe
        side.

        A block-sparse table is taken to be unknown, unless ``lookups`` has its bounds. Those lead
        with an axis of heads, and then so do the results.
        """
        xp = _array_module(*self.by_term.values(), *self.valid.values())
        size = {QUERY: query_block, KEY: key_block}

        def over_blocks(extreme: str, x: Any, side: str) -> Any:
            found = getattr(x.reshape(len(x), -1, size[side]), extreme)(-1)
            return found[:, :, None] if side == QUERY else found[:, None, :]

        def extremes(token_term: Term, x: Any) -> Bounds:
            if x is None:
                return bounds.unknown(token_term.dtype)
            side = side_of(token_term) or QUERY
            low = high = x
            if (valid := self.valid[side]) is not None:  # A block with none is settled below.
                ends = bounds.unknown(token_term.dtype)
                if jnp.issubdtype(token_term.dtype, jnp.floating):
                    ends = Bounds(token_term.dtype.type(-np.inf), token_term.dtype.type(np.inf))
                low, high = xp.where(valid, x, ends.upper), xp.where(valid, x, ends.lower)
            return Bounds(over_blocks("min", low, side), over_blocks("max", high, side))

        given = {token_term: extremes(token_term, x) for token_term, x in self.by_term.items()}
        every, some = bounds.of(self.rule.pair_test, {**given, **(lookups or {})}, xp)
        for side, valid in self.valid.items():
            if valid is not None:
                some = some & over_blocks("any", valid, side)
                every = every & over_blocks("all", valid, side)
        every = every & some & np.bool_(self.knows_validity)
        counts = (self.tokens[side] // size[side] for side in SIDES)
        shape = np.broadcast_shapes((1, *counts), every.shape)
        xp = jnp if lookups else xp
        return xp.broadcast_to(some, shape), xp.broadcast_to(every, shape)


def _have_their_inputs(formulas: list[Term], inputs: Inputs) -> list[bool]:
    def visit(node: Term, arguments: list[bool]) -> bool:
        return node.detail.of(inputs) is not None if node.operation == "input" else all(arguments)

    return terms.fold(formulas, visit)


def _array_module(*arrays: Any) -> Any:
    return np if all(x is None or isinstance(x, np.ndarray) for x in arrays) else jnp
