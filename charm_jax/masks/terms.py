"""Formulas of one query and one key, as expression graphs.

A *term* is a node of such a graph: an input, a constant, or an operation on other terms. A
*formula* is the term at the root. Terms are interned, so two that were built alike are the same
object, and comparing or hashing even a large formula is cheap.
"""

import collections
import functools
import weakref
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np
from jax.typing import DTypeLike

Value = TypeVar("Value")

QUERY, KEY = "query", "key"
MOST_TERMS = 2**16  # In one formula. Tracing and compiling take time in proportion.


class Inputs(NamedTuple):
    """What a formula may read. ``None`` stands for an array that the caller doesn't have."""

    query_position: Any = None  # int32 [B or 1, T]
    key_position: Any = None  # int32 [B or 1, S]
    query_data: tuple[Any, ...] = ()  # each [B or 1, T]
    key_data: tuple[Any, ...] = ()  # each [B or 1, S]
    row_data: tuple[Any, ...] = ()  # each [B or 1]: a number for each sequence of the batch
    tables: tuple[Any, ...] = ()  # of any shape: what a user's function closed over
    head: Any = None  # int32 [N]
    block_tables: tuple[Any, ...] = ()  # each bool [B or 1, N or 1, query blocks, key blocks]


class Source(NamedTuple):
    """Names one array of `Inputs`: a field and, if that is a tuple, a place in it."""

    field: str
    place: int | None = None

    def of(self, inputs: Inputs) -> Any:
        found = getattr(inputs, self.field)
        if self.place is None:
            return found
        return found[self.place] if self.place < len(found) else None


@dataclass(frozen=True, eq=False)
class Term:
    """A node of a formula. Make it with `term`, which gives one object for equal terms. That is how
    ``jit`` recognises a mask that it has compiled for, even one made from a new ``lambda``."""

    operation: str  # "input", "constant", "primitive", "block_table", or one of `OPERATIONS`
    arguments: tuple["Term", ...]
    dtype: np.dtype
    shape: tuple[int, ...]
    detail: Any  # of those first four: a `Source`, the value's bytes, a `Primitive`, a `Lookup`
    fields: frozenset[str]  # those of `Inputs` that it depends on
    depth: int  # the operations on its longest path to an input or a constant

    @functools.cached_property
    def sides(self) -> frozenset[str]:
        """The tokens that it depends on."""
        return frozenset(x for x in (QUERY, KEY) for field in self.fields if field.startswith(x))

    @property
    def value(self) -> Any:
        """The value of a constant term."""
        return np.frombuffer(self.detail, self.dtype)[0]

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles the graph as a flat list, since a deep one would overflow pickle's recursion."""
        number = {node: i for i, node in enumerate(subterms([self]))}
        rows = [
            (x.operation, [number[each] for each in x.arguments], x.dtype, x.shape, x.detail)
            for x in number
        ]
        return _from_rows, (rows,)

    def __deepcopy__(self, memo: object) -> "Term":
        return self

    def __repr__(self) -> str:
        return f"Term({self.operation})"


_interned: "weakref.WeakValueDictionary[Hashable, Term]" = weakref.WeakValueDictionary()


def term(
    operation: str,
    arguments: Iterable[Term],
    dtype: DTypeLike,
    shape: tuple[int, ...] = (),
    detail: Hashable = None,
) -> Term:
    """The one `Term` with these parts, which is made if it does not exist yet."""
    arguments = tuple(arguments)
    fields = frozenset().union(*(argument.fields for argument in arguments))
    if isinstance(detail, Source):
        fields = frozenset([detail.field])
    depth = max((argument.depth + 1 for argument in arguments), default=0)
    key: Any = operation, arguments, dtype if hasattr(dtype, "name") else np.dtype(dtype), shape
    return _interned.setdefault((*key, detail), Term(*key, detail, fields, depth))  # type: ignore[call-arg]


def _from_rows(rows: Iterable[tuple[Any, ...]]) -> Term:
    made: list[Term] = []
    for operation, arguments, *rest in rows:
        made.append(term(operation, [made[i] for i in arguments], *rest))
    return made[-1]


def read(
    field: str, place: int | None = None, dtype: DTypeLike = np.int32, shape: tuple[int, ...] = ()
) -> Term:
    """The term that reads an array of `Inputs`."""
    return term("input", (), dtype, shape, Source(field, place))


def constant(value: object, dtype: DTypeLike = np.int32) -> Term:
    return term("constant", (), dtype, detail=np.asarray(value).astype(dtype).tobytes())


QUERY_POSITION, KEY_POSITION = read("query_position"), read("key_position")
TRUE, FALSE = constant(True, bool), constant(False, bool)


def predicate(operation: str, *arguments: Term) -> Term:
    """An operation whose result is a bool, such as a comparison."""
    return term(operation, arguments, bool)


def both(a: Term, b: Term) -> Term:
    """``a and b``, simplified where one is a constant or they are the same."""
    return _joined("and", TRUE, FALSE, a, b)


def either(a: Term, b: Term) -> Term:
    """``a or b``, simplified likewise."""
    return _joined("or", FALSE, TRUE, a, b)


def _joined(operation: str, neutral: Term, decisive: Term, a: Term, b: Term) -> Term:
    if decisive in (a, b):
        return decisive
    return a if b in (neutral, a) else b if a is neutral else predicate(operation, a, b)


def conjuncts(formula: Term) -> list[Term]:
    """The distinct terms that the formula's outermost "and"s join, from left to right."""
    seen: dict[Term, None] = {}
    pending = [formula]
    while pending:
        if (node := pending.pop()) not in seen:
            seen[node] = None
            pending += node.arguments[::-1] if node.operation == "and" else ()
    return [node for node in seen if node.operation != "and" and node is not TRUE]


def subterms(formulas: Iterable[Term], leaves: Iterable[Term] = ()) -> list[Term]:
    """Every subterm of the formulas once, each after its arguments. ``leaves`` are listed, but not
    looked into.

    Arguments come from left to right, the order in which the library's masks are known to fit the
    kernels' registers. A far deeper one comes first, so that few results wait on a long chain.
    """
    leaves, entered, found = set(leaves), set(), []
    pending = [(formula, False) for formula in formulas][::-1]
    while pending:
        node, is_ready = pending.pop()
        if is_ready:
            found.append(node)
        elif node not in entered:
            entered.add(node)
            arguments = () if node in leaves else node.arguments[::-1]
            pending += [(node, True), *((x, False) for x in sorted(arguments, key=_rough_depth))]
    return found


def _rough_depth(node: Term) -> int:
    return node.depth // 16


def fold(
    formulas: Iterable[Term],
    visit: Callable[[Term, list[Value]], Value],
    leaves: Iterable[Term] = (),
) -> list[Value]:
    """Computes a result for each formula from the bottom up, by calling
    ``visit(term, its arguments' results)`` once for each subterm. ``leaves`` get no arguments.

    A result, which may be a large array, is let go after its last use.
    """
    formulas, leaves = list(formulas), set(leaves)
    reads = {node: () if node in leaves else node.arguments for node in subterms(formulas, leaves)}
    uses = collections.Counter([*formulas, *(x for each in reads.values() for x in each)])
    found: dict[Term, Value] = {}
    for node, arguments in reads.items():
        found[node] = visit(node, [found[x] for x in arguments])
        for x in arguments:
            uses[x] -= 1
            if not uses[x]:
                del found[x]
    return [found[formula] for formula in formulas]


def check_size(what: str, count: int) -> None:
    if count > MOST_TERMS:
        raise ValueError(
            f"{what} has over {MOST_TERMS:,} operations; put what varies in an array, and give"
            " that to segments or key_ranges, or index it in a function"
        )


def renumbered(formula: Term, moves: Mapping[Source, Source]) -> Term:
    """The formula, changed to read each array from the place that ``moves`` gives it."""

    def rebuild(node: Term, arguments: list[Term]) -> Term:
        detail = moves.get(node.detail, node.detail) if node.operation == "input" else node.detail
        return term(node.operation, arguments, node.dtype, node.shape, detail)

    return fold([formula], rebuild)[0] if moves else formula
