"""What plans can know of a mask at trace time: which tiles are needed, and roughly their work."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from charm_jax.masks import library, terms
from charm_jax.masks.rule import Rule
from charm_jax.masks.terms import KEY_POSITION, QUERY_POSITION, TRUE, Inputs, Term

MOST_BLOCKS = 1024  # On each side, of all the shards together.


@dataclass(frozen=True)
class Outline:
    """A mask of positions alone: a window, and the rest. The queries start at ``offset``."""

    left: int | None = None  # Of a query that stands at its index among the keys.
    right: int | None = None
    rest: Term = TRUE
    offset: int = 0

    @property
    def hides(self) -> bool:
        return (self.left, self.right, self.rest) != (None, None, TRUE)

    @property
    def is_window(self) -> bool:
        return self.rest is TRUE

    def narrowed(
        self, start: np.ndarray, stop: np.ndarray, low: np.ndarray, high: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The part of a range of keys that the window leaves to the queries from low to high."""
        return (
            start if self.left is None else np.maximum(start, low - self.left),
            stop if self.right is None else np.minimum(stop, high + self.right + 1),
        )

    def share(self, queries: np.ndarray, keys: np.ndarray) -> np.ndarray:
        """``[shards, shards]``, from each side's positions, ``[shards, tokens]``: at least the
        share of each tile's pairs that are visible."""
        shards = len(queries)
        (rows, height), (columns, width) = (_in_blocks(x) for x in (queries, keys))
        window = library.window(self.left, self.right).rule
        some = np.ones((1, 1, 1), bool)
        for rule, offset in ((window, 0), (Rule(self.rest), self.offset)):
            marked = rule.marked(Inputs(rows + np.int32(offset), columns), traces=False)
            some = some & marked.classify(height, width)[0]
        return some.reshape(shards, -1, shards, some.shape[2] // shards).mean((1, 3))


NOTHING_HIDDEN = Outline()


def outlines(rule: Rule, offset: int | None) -> tuple[Outline, Outline]:
    """One that hides no visible pair, and one for costs, which leaves out what arrays decide.

    A prefix of unknown length may need any tile, but will cost about what a causal mask does.
    ``offset`` is ``None`` if it is traced.
    """

    known = KEY_POSITION.fields if offset is None else KEY_POSITION.fields | QUERY_POSITION.fields

    def settled(otherwise: Term | None, node: Term, arguments: list[Term | None]) -> Term | None:
        if node.operation not in ("and", "or") or node.dtype != np.bool_:
            return node if node.fields <= known else otherwise
        found = [x for x in arguments if x is not None]
        join: Callable[[Term, Term], Term] = terms.both if node.operation == "and" else terms.either
        return functools.reduce(join, found) if found else None

    safe, usual = (
        terms.fold([rule.formula], functools.partial(settled, otherwise))[0] or TRUE
        for otherwise in (TRUE, None)
    )
    return _outline(safe, offset or 0), _outline(usual, offset or 0)


def _outline(formula: Term, offset: int) -> Outline:
    lefts, rights, rest = [], [], TRUE
    for part in terms.conjuncts(formula):
        left, right = library.fixed_sides(part)
        if left is not None:
            lefts.append(left - offset)
        elif right is not None:
            rights.append(right + offset)
        else:
            rest = terms.both(rest, part)
    sides = min(lefts, default=None), min(rights, default=None)
    return Outline(*sides, rest, 0 if rest is TRUE else offset)


def _in_blocks(positions: np.ndarray) -> tuple[np.ndarray, int]:
    """``[1, tokens]``, and a block's size. Each half of a shard, which is where zigzag jumps, is
    filled up to whole blocks with its last position."""
    shards, tokens = positions.shape
    halves = positions.reshape(shards * (2 - tokens % 2), -1)
    size = -(-halves.shape[1] // max(1, MOST_BLOCKS // len(halves)))
    return np.pad(halves, [(0, 0), (0, -halves.shape[1] % size)], "edge").reshape(1, -1), size
