"""`Mask`: a static formula, and the arrays that it reads."""

import itertools
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from charm_jax._base.checks import whole_number
from charm_jax._base.promotion import standard_promotion
from charm_jax.masks import block_table, terms
from charm_jax.masks.rule import EVERYTHING, Rule
from charm_jax.masks.terms import Inputs, Source

# The fields of a `Mask` whose arrays lead with the batch axis, and have names for errors.
DATA_FIELDS = ("query_data", "key_data", "row_data")
ARRAY_FIELDS = (*DATA_FIELDS, "tables", "block_tables")


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class Mask:
    """Which keys each query sees. Make one with the functions of `charm_jax.masks`, and join them
    with ``&`` and ``|``. It is a pytree: its arrays may be traced, and new values never recompile.
    """

    rule: Rule = field(default=EVERYTHING, metadata={"static": True})
    # See `Inputs`, whose shapes these have once they are `broadcast_to_call`.
    query_data: tuple[Any, ...] = ()
    key_data: tuple[Any, ...] = ()
    row_data: tuple[Any, ...] = ()
    tables: tuple[Any, ...] = ()
    # What errors call each array of the `DATA_FIELDS` fields.
    names: tuple[tuple[str, ...], ...] = field(default=((), (), ()), metadata={"static": True})
    block_tables: tuple[Any, ...] = ()

    __array_ufunc__ = None  # So that NumPy leaves `array & mask` to us.

    def __and__(self, other: "Mask") -> "Mask":
        return self._joined(terms.both, "&", other)

    def __or__(self, other: "Mask") -> "Mask":
        return self._joined(terms.either, "|", other)

    __rand__, __ror__ = __and__, __or__

    def _joined(self, join: Any, symbol: str, other: object) -> "Mask":
        if not isinstance(other, Mask):
            raise ValueError(
                f"{symbol} joins two masks of charm_jax.masks, and one side is a"
                f" {type(other).__name__}; give arrays to from_function as query_data or key_data"
            )
        # The mask with more arrays keeps their places, so that a long formula is not rebuilt.
        base, added = sorted((self, other), key=lambda mask: -_count_arrays(mask))
        arrays: dict[str, Any] = {kind: getattr(base, kind) for kind in ARRAY_FIELDS}
        names, added_names = (
            dict(zip(DATA_FIELDS, mask.names, strict=True)) for mask in (base, added)
        )
        moves = {}
        for kind in arrays:
            # An array that both read is kept once, or a mask that uses itself would double them.
            places = dict(zip(map(id, arrays[kind]), itertools.count()))
            for old, x in enumerate(getattr(added, kind)):
                if (new := places.get(id(x))) is None:
                    new, arrays[kind] = len(arrays[kind]), (*arrays[kind], x)
                    if kind in DATA_FIELDS:
                        names[kind] += (added_names[kind][old],)
                if new != old:
                    moves[Source(kind, old)] = Source(kind, new)
        formulas = base.rule.formula, terms.renumbered(added.rule.formula, moves)
        formula = join(*formulas) if base is self else join(*formulas[::-1])
        return Mask(Rule(formula), names=tuple(names.values()), **arrays)

    def __bool__(self) -> NoReturn:
        raise ValueError("a Mask has no truth value; join masks with & and |, not `and` and `or`")

    @property
    def ndim(self) -> NoReturn:
        """Raises. Flax reads this only when it is about to combine a mask with its own."""
        raise ValueError("a Mask can't be combined with Flax's decode mask; pass a dense mask")

    def __repr__(self) -> str:
        names = [name for each in self.names for name in each]
        names += ["block_sparse's table"] * len(self.block_tables)
        return f"Mask({', '.join(dict.fromkeys(names))})"

    def to_array(self, queries: int, keys: int | None = None) -> Array:
        """The mask as a dense bool array, ``[B or 1, N or 1, queries, keys]``, for tokens in
        natural order."""
        rows = whole_number("queries", queries)
        columns = rows if keys is None else whole_number("keys", keys)
        sizes = [len(x) for x in self.query_data + self.key_data if x.ndim == 2]
        batch = max([1, *sizes, *(x.size for x in self.row_data), *map(len, self.block_tables)])
        heads = max([1, *(x.shape[1] for x in self.block_tables)])
        check_block_tables(self, (batch, heads, rows, columns), offset=0)
        positions = (np.arange(n, dtype=np.int32)[None] for n in (rows, columns))
        with standard_promotion():
            seen = self.rule.visible(
                inputs_of(broadcast_to_call(self, batch, rows, columns), *positions)
            )
        return jnp.broadcast_to(seen, (batch, heads, rows, columns))


def _count_arrays(mask: Mask) -> int:
    return sum(len(getattr(mask, kind)) for kind in ARRAY_FIELDS)


def inputs_of(mask: Mask, query_position: Any, key_position: Any) -> Inputs:
    """What the mask's formula reads, for tokens at these positions."""
    arrays = mask.query_data, mask.key_data, mask.row_data, mask.tables
    return Inputs(query_position, key_position, *arrays, block_tables=mask.block_tables)


def broadcast_to_call(mask: Mask, batch: int, queries: int, keys: int) -> Mask:
    """The mask with its arrays checked against a call's sizes, and broadcast to them."""
    terms.check_size("the mask", len(terms.subterms([mask.rule.formula])))
    shapes = {"query_data": (batch, queries), "key_data": (batch, keys), "row_data": (batch,)}
    meaning = {"query_data": "[batch, queries]", "key_data": "[batch, keys]", "row_data": "[batch]"}

    def fit(kind: str, name: str, x: Any) -> Array:
        shape = shapes[kind]
        if x.shape not in (shape, (1, *shape[1:]), shape[1:]):
            raise ValueError(f"{name} has shape {x.shape}; give {meaning[kind]} = {shape}")
        return x if isinstance(x, Array) and x.shape == shape else jnp.broadcast_to(x, shape)

    arrays: dict[str, Any] = {
        kind: tuple(fit(kind, *pair) for pair in zip(names, getattr(mask, kind), strict=True))
        for kind, names in zip(DATA_FIELDS, mask.names, strict=True)
    }
    for kind in ("tables", "block_tables"):
        arrays[kind] = tuple(map(jnp.asarray, getattr(mask, kind)))
    return replace(mask, **arrays)


def check_block_tables(mask: Mask, scores: tuple[int, int, int, int], offset: int | None) -> None:
    """Raises unless each of the mask's tables fits a call with ``scores`` of (batch, heads, all
    queries, all keys), whose queries start at ``offset``, which is ``None`` if it is an array.

    Rows count positions, so a table for all of a KV cache serves any queries within it.
    """
    batch, heads, queries, keys = scores
    for lookup in mask.rule.lookups:
        shape = mask.block_tables[block_table.place_of(lookup)].shape
        height, width = lookup.detail.block_size
        reach = max(queries, keys) if offset is None else max(offset + queries, 1)
        rows, most_rows = -(-reach // height), -(-max(reach, keys) // height)
        columns = -(-keys // width)
        fits = shape[0] in (1, batch) and shape[1] in (1, heads) and shape[3] == columns
        if not (fits and rows <= shape[2] and (shape[2] <= most_rows or offset is None)):
            raise ValueError(
                f"block_sparse's table has shape {shape}; give [batch or 1, heads or 1, query"
                f" blocks, key blocks] = {batch, heads, rows, columns}, for {reach} query positions"
                f"{'' if offset == 0 else ' (query_offset included)'} in blocks of {height} and"
                f" {keys} keys in blocks of {width}"
            )


def with_known_tables(mask: Mask) -> Mask:
    """The mask with a summary, for the planner, of each table that is a constant of the program
    being traced. Outside ``jit`` none is, since each new table would then compile anew."""
    if not mask.block_tables or not isinstance(lax.iota(np.int32, 2), jax.core.Tracer):
        return mask
    known = [None if isinstance(x, jax.core.Tracer) else np.asarray(x) for x in mask.block_tables]
    known = [None if x is None or not x.size else x for x in known]
    return replace(mask, rule=Rule(block_table.with_summaries(mask.rule.formula, known)))
