"""The functions that make masks. Each mask's meaning is written here, and nowhere else.

A function builds a formula of `QUERY_POSITION` and `KEY_POSITION`, and gives any arrays to a
`_MaskBuilder`. Kernels and the planner work from the formula, so a new mask needs nothing of them.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from charm_jax._base import integers
from charm_jax._base.checks import whole_number
from charm_jax.masks import block_table, terms, tracing
from charm_jax.masks.mask import DATA_FIELDS, Mask
from charm_jax.masks.operations import HIGHEST
from charm_jax.masks.rule import Rule
from charm_jax.masks.terms import KEY_POSITION, QUERY_POSITION, TRUE, Term, both, either, predicate

Ids = ArrayLike | tuple[ArrayLike, ArrayLike]


class _MaskBuilder:
    """Collects the arrays of a new mask, and gives the terms that read them."""

    def __init__(self) -> None:
        self.arrays: dict[str, list[Any]] = {kind: [] for kind in DATA_FIELDS}
        self.names: dict[str, list[str]] = {kind: [] for kind in DATA_FIELDS}

    def add(self, kind: str, name: str, x: Any) -> Term:
        """Adds an array to the field ``kind`` of `Mask`. Errors will call it ``name``."""
        self.arrays[kind].append(x)
        self.names[kind].append(name)
        return terms.read(kind, len(self.arrays[kind]) - 1, x.dtype)

    def number(self, name: str, given: ArrayLike, kind: str = "row_data") -> Term:
        """The term for an integer argument. A Python integer becomes a constant of the formula,
        which the planner can use. An array is known only when the call runs."""
        if isinstance(given, int) and not isinstance(given, bool):
            return terms.constant(min(max(given, -integers.FAR), integers.FAR))
        x = integers.clipped(integers.checked(name, given))
        return self.add(kind if x.ndim else "row_data", name, x)

    def ids(self, name: str, given: Ids, positive: bool = False) -> tuple[list[Term], list[Term]]:
        """The terms for the queries' ids and for the keys', each as one or two int32 words (see
        `integers.id_words`). ``positive`` turns negative ids into 0."""
        if isinstance(given, list) and all(hasattr(x, "shape") for x in given):
            given = tuple(given)
        if isinstance(given, tuple) and len(given) != 2:
            raise ValueError(f"{name} has {len(given)} parts; give a (query ids, key ids) pair")
        sides = [
            integers.checked(name, x) for x in (given if isinstance(given, tuple) else [given])
        ]
        words = integers.id_words(name, *(x.clip(0) if positive else x for x in sides))
        of_keys = name if isinstance(given, tuple) else f"{name} (not a (query ids, key ids) pair)"
        return (
            [self.add("query_data", name, word) for word in words[0]],
            [self.add("key_data", of_keys, word) for word in words[-1]],
        )

    def mask(self, formula: Term, tables: tuple[Any, ...] = ()) -> Mask:
        arrays: dict[str, Any] = {kind: tuple(found) for kind, found in self.arrays.items()}
        names = tuple(map(tuple, self.names.values()))
        return Mask(Rule(formula), **arrays, tables=tables, names=names)


def _int32(operation: str, *arguments: Term) -> Term:
    return terms.term(operation, arguments, np.int32)


def _keys_between(start: Term | None, stop: Term | None) -> Term:
    """``start <= key position < stop``, where ``None`` is no limit."""
    return both(
        TRUE if start is None else predicate("ge", KEY_POSITION, start),
        TRUE if stop is None else predicate("lt", KEY_POSITION, stop),
    )


def _window(left: Term | None, right: Term | None) -> Term:
    def ahead(by: Term) -> Term:
        return _int32("moved", QUERY_POSITION, by)

    return _keys_between(
        None if left is None else ahead(_int32("neg", left)),
        None if right is None else ahead(_int32("add", right, terms.constant(1))),
    )


def window_edge(formula: Term) -> tuple[int | None, int | None]:
    """Recognises one edge of a `window` of Python integers: ``(left, None)`` or ``(None, right)``.
    Any other formula gives ``(None, None)``."""
    if formula.depth > _CAUSAL.depth:
        return None, None
    for number in terms.subterms([formula]):
        if number.operation == "constant" and number.dtype == np.int32:
            if formula is _window(number, None):
                return int(number.value), None
            if formula is _window(None, number):
                return None, int(number.value)
    return None, None


def _chunk_start(position: Term, size: int) -> Term:
    """The first position of a token's chunk."""
    length = terms.constant(whole_number("size", size, most=integers.FAR))
    rest = _int32("rem", position, length)
    before = _int32(
        "select_n", predicate("lt", rest, terms.constant(0)), rest, _int32("add", rest, length)
    )
    return _int32("moved", position, _int32("neg", before))


def _equal(rows: list[Term], columns: list[Term]) -> Term:
    return functools.reduce(
        both, (predicate("eq", *x) for x in zip(rows, columns, strict=True)), TRUE
    )


_CAUSAL = _window(None, terms.constant(0))


def causal() -> Mask:
    """A query sees no key at a later position."""
    return Mask(Rule(_CAUSAL))


def window(left: ArrayLike | None, right: ArrayLike | None = 0) -> Mask:
    """A query sees itself, ``left`` keys before it and ``right`` after it; ``None`` is all.

    A side is a Python integer, or an array, scalar or ``[B]``, which may be traced.
    """
    builder = _MaskBuilder()
    sides = (
        None if side is None else builder.number(f"window's {name}", side)
        for name, side in (("left", left), ("right", right))
    )
    return builder.mask(_window(*sides))


def key_ranges(start: ArrayLike, stop: ArrayLike) -> Mask:
    """A query sees the keys at ``start <= position < stop``. Each is ``[B, T]``, or a scalar."""
    builder = _MaskBuilder()
    ends = (
        builder.number(f"key_ranges' {name}", end, "query_data")
        for name, end in (("start", start), ("stop", stop))
    )
    return builder.mask(_keys_between(*ends))


def prefix_lm(lengths: ArrayLike) -> Mask:
    """Causal, and every query sees the first ``lengths`` keys: ``[B]``, or a scalar."""
    builder = _MaskBuilder()
    prefix = _keys_between(None, builder.number("prefix_lm's lengths", lengths))
    return builder.mask(either(_CAUSAL, prefix))


def chunks(size: int) -> Mask:
    """A query sees the keys of its own chunk of ``size`` positions, later ones too."""
    start = _chunk_start(QUERY_POSITION, size)
    return Mask(Rule(_keys_between(start, _int32("moved", start, terms.constant(size)))))


def block_causal(size: int) -> Mask:
    """A query sees all of its own block of ``size`` positions, and every earlier block."""
    start = _chunk_start(QUERY_POSITION, size)
    return Mask(Rule(_keys_between(None, _int32("moved", start, terms.constant(size)))))


def segments(ids: Ids) -> Mask:
    """A query sees the keys that have its id: ``[B, T]``, or a (query ids, key ids) pair."""
    builder = _MaskBuilder()
    return builder.mask(_equal(*builder.ids("segment_ids", ids)))


def bidirectional_spans(ids: Ids) -> Mask:
    """Causal, and tokens with the same positive id all see each other, as an image's do.

    ``ids`` is ``[B, T]``, or a (query ids, key ids) pair, with 0 for a token in no span.
    """
    builder, zero = _MaskBuilder(), terms.constant(0)
    rows, columns = builder.ids("bidirectional_spans' ids", ids, positive=True)

    def at_most(a: list[Term], b: list[Term]) -> Term:
        # Equality as two tests, so that the zeros in a block don't widen its range of ids.
        in_span = functools.reduce(either, (predicate("ne", word, zero) for word in a))
        return predicate("le", _int32("select_n", in_span, terms.constant(HIGHEST), a[0]), b[0])

    lower_words = both(at_most(rows, columns), at_most(columns, rows))
    return builder.mask(either(_CAUSAL, both(lower_words, _equal(rows[1:], columns[1:]))))


def block_sparse(table: ArrayLike, block_size: int | tuple[int, int]) -> Mask:
    """A query sees the keys of the blocks that are true for its own block and head.

    ``table`` is bool, ``[B or 1, N or 1, query blocks, key blocks]``, for tokens in natural order,
    and may be traced. ``block_size`` is one number of positions, or a (queries, keys) pair. The
    last block of each side may be short.
    """
    sizes = block_size if isinstance(block_size, tuple | list) else (block_size, block_size)
    if len(sizes) != 2:
        raise ValueError(f"block_size is {block_size}; give one number, or a (queries, keys) pair")
    height, width = (whole_number("block_size", size, most=integers.FAR) for size in sizes)
    form = "[batch or 1, heads or 1, query blocks, key blocks]"
    if not isinstance(table, jax.Array | np.ndarray):
        raise ValueError(
            f"block_sparse's table is a {type(table).__name__}; give a bool array, {form}"
        )
    if table.dtype != np.bool_:
        raise ValueError(
            f"block_sparse's table is {table.dtype}; give a bool array, true for each block to keep"
        )
    if table.ndim != 4:
        raise ValueError(f"block_sparse's table has shape {table.shape}; give four axes, {form}")
    formula = block_table.lookup(0, block_table.Lookup((height, width)))
    return Mask(Rule(formula), block_tables=(table,))


def from_function(
    fn: Callable[..., ArrayLike], query_data: Any = None, key_data: Any = None
) -> Mask:
    """A query sees a key where ``fn(query position, key position)``, an elementwise function.

    ``query_data``, ``[B, T]``, and ``key_data``, ``[B, S]``, are arrays or pytrees of them. Those
    that are given are passed to ``fn`` too, in that order, a token's element at a time. ``fn`` may
    also close over arrays, traced or not, of which every device then holds the whole.
    """
    builder = _MaskBuilder()

    def read(kind: str, path: Any, given: Any) -> Term:
        name = f"from_function's {kind}{jax.tree_util.keystr(path)}"
        if not hasattr(given, "dtype") or not jnp.issubdtype(given.dtype, jnp.number) | (
            given.dtype == np.bool_
        ):
            raise ValueError(f"{name} is a {type(given).__name__}; give an array of numbers")
        return builder.add(kind, name, integers.on_device(name, given))

    data = [
        jax.tree.map_with_path(lambda path, x, kind=kind: read(kind, path, x), tree)
        for kind, tree in (("query_data", query_data), ("key_data", key_data))
        if tree is not None
    ]
    formula, tables = tracing.trace(fn, [QUERY_POSITION, KEY_POSITION, *data], "from_function")
    if formula.dtype != np.bool_:
        raise ValueError(
            f"from_function: the function {getattr(fn, '__name__', fn)} gives {formula.dtype};"
            " give a bool, or use bias_from_function for added values"
        )
    return builder.mask(formula, tables)


def lengths(position: Term, stop: ArrayLike) -> Mask:
    """Hides the queries, or the keys, from position ``stop`` on. ``position`` is `QUERY_POSITION`
    or `KEY_POSITION`, and ``stop`` is int32 ``[B]``."""
    builder = _MaskBuilder()
    return builder.mask(predicate("lt", position, builder.add("row_data", "lengths", stop)))
