"""The part of a mask that is known at trace time, from which the planner learns which tiles are
needed and about how much work each is."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from charm_jax.masks import block_table, library, terms
from charm_jax.masks.rule import Rule
from charm_jax.masks.terms import KEY_POSITION, QUERY_POSITION, TRUE, Inputs, Term

# The most blocks that the queries, or the keys, of all shards are cut into to judge a mask.
MOST_BLOCKS = 1024


@dataclass(frozen=True)
class StaticMask:
    """A mask that reads nothing but positions and known block-sparse tables, as a sliding window
    "and" any other formula.

    The query at index i sees the keys from ``i - left`` to ``i + right`` for which ``rest`` is
    true. ``None`` is no limit, so a causal mask has ``right=0``. The window already includes the
    call's ``query_offset``, and ``rest`` is evaluated at the query position ``i + offset``.
    """

    left: int | None = None
    right: int | None = None
    rest: Term = TRUE
    offset: int = 0

    @property
    def hides(self) -> bool:
        """Whether it may hide any pair."""
        return (self.left, self.right, self.rest) != (None, None, TRUE)

    @property
    def is_window(self) -> bool:
        return self.rest is TRUE

    def clip_to_window(
        self, start: np.ndarray, stop: np.ndarray, low: np.ndarray, high: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The part of the keys from ``start`` to ``stop`` that the window shows to some query from
        ``low`` to ``high``."""
        return (
            start if self.left is None else np.maximum(start, low - self.left),
            stop if self.right is None else np.minimum(stop, high + self.right + 1),
        )

    def visible_fraction(self, queries: np.ndarray, keys: np.ndarray) -> np.ndarray:
        """``[query shard, key shard]``: an upper bound on the fraction of each tile's pairs that
        are visible. ``queries`` and ``keys`` are each side's positions, ``[shards, tokens]``.
        With a block-sparse table it is an estimate, but zero only where no pair is visible."""
        shards = len(queries)
        (rows, height), (columns, width) = (_in_blocks(x) for x in (queries, keys))
        found = self.block_fractions(rows, columns, (height, width))
        return found.reshape(shards, -1, shards, found.shape[2] // shards).mean((1, 3))

    def block_fractions(
        self, queries: np.ndarray, keys: np.ndarray, block: tuple[int, int]
    ) -> np.ndarray:
        """``[B or 1, query blocks, key blocks]``: zero for each block that is certainly empty, and
        otherwise one, or the part of it that a table keeps. ``queries`` and ``keys`` are int32
        positions, ``[B, tokens]``, in whole blocks."""
        window = library.window(self.left, self.right).rule.formula
        return np.minimum(
            _block_fractions(window, queries, keys, block),
            _block_fractions(self.rest, queries + np.int32(self.offset), keys, block),
        )


def _block_fractions(
    formula: Term, queries: np.ndarray, keys: np.ndarray, block: tuple[int, int]
) -> np.ndarray:
    nodes = terms.subterms([formula])
    joins = {x for x in nodes if "block_tables" in x.fields and x.operation in ("and", "or")}

    def visit(node: Term, arguments: list[np.ndarray]) -> np.ndarray:
        if node in joins:
            return (
                np.minimum(*arguments) if node.operation == "and" else np.add(*arguments).clip(0, 1)
            )
        if node.operation == block_table.LOOKUP:
            sides = (x.reshape(len(x), -1, n) for x, n in zip((queries, keys), block, strict=True))
            return node.detail.summary.kept_fraction(*sides)
        values = Rule(node).token_values(Inputs(queries, keys), traces=False)
        return values.classify(*block)[0]

    return terms.fold([formula], visit, leaves=set(nodes) - joins)[0]


NOTHING_HIDDEN = StaticMask()


def static_masks(rule: Rule, offset: int | None) -> tuple[StaticMask, StaticMask]:
    """Two static approximations of a rule, the *safe* and the *likely* one.

    The safe one takes every test that reads an unknown array to be true. It hides no visible pair,
    so plans may be pruned by it. The likely one leaves those tests out, and is for estimating
    costs. For example, a prefix of unknown length may need any tile, but will cost about what a
    causal mask does. ``offset`` is the call's ``query_offset``, or ``None`` if that is traced.
    """

    known = KEY_POSITION.fields if offset is None else KEY_POSITION.fields | QUERY_POSITION.fields

    def settled(otherwise: Term | None, node: Term, arguments: list[Term | None]) -> Term | None:
        if node.operation == block_table.LOOKUP:
            return otherwise if node.detail.summary is None or offset is None else node
        if node.operation not in ("and", "or") or node.dtype != np.bool_:
            return node if node.fields <= known else otherwise
        found = [x for x in arguments if x is not None]
        join: Callable[[Term, Term], Term] = terms.both if node.operation == "and" else terms.either
        return functools.reduce(join, found) if found else None

    safe, likely = (
        terms.fold([rule.formula], functools.partial(settled, otherwise))[0] or TRUE
        for otherwise in (TRUE, None)
    )
    return _split_off_window(safe, offset or 0), _split_off_window(likely, offset or 0)


def _split_off_window(formula: Term, offset: int) -> StaticMask:
    """Separates the edges of a window from the rest of a formula of positions."""
    lefts, rights, rest = [], [], TRUE
    for part in terms.conjuncts(formula):
        left, right = library.window_edge(part)
        if left is not None:
            lefts.append(left - offset)
        elif right is not None:
            rights.append(right + offset)
        else:
            rest = terms.both(rest, part)
    sides = min(lefts, default=None), min(rights, default=None)
    return StaticMask(*sides, rest, 0 if rest is TRUE else offset)


def _in_blocks(positions: np.ndarray) -> tuple[np.ndarray, int]:
    """Positions ``[shards, tokens]`` as one row of equal blocks, and the size of a block.

    No block straddles the middle of a shard, where zigzag's positions jump: each half is padded to
    whole blocks with its last position.
    """
    shards, tokens = positions.shape
    halves = positions.reshape(shards * (2 - tokens % 2), -1)
    size = -(-halves.shape[1] // max(1, MOST_BLOCKS // len(halves)))
    return np.pad(halves, [(0, 0), (0, -halves.shape[1] % size)], "edge").reshape(1, -1), size
