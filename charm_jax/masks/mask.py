"""`Mask`: a static formula, and the arrays that it reads."""

import itertools
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from charm_jax._base.checks import whole_number
from charm_jax._base.promotion import standard_promotion
from charm_jax.masks import terms
from charm_jax.masks.rule import EVERYTHING, Rule
from charm_jax.masks.terms import Inputs, Source

# The fields of a `Mask` whose arrays lead with the batch axis, and have names for errors.
DATA_FIELDS = ("query_data", "key_data", "row_data")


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
        arrays: dict[str, Any] = {kind: getattr(base, kind) for kind in (*DATA_FIELDS, "tables")}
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
        arrays = ", ".join(dict.fromkeys(name for names in self.names for name in names))
        return f"Mask({arrays})"

    def to_array(self, queries: int, keys: int | None = None) -> Array:
        """The mask as a dense bool array, ``[B or 1, 1, queries, keys]``, for tokens in natural
        order."""
        rows = whole_number("queries", queries)
        columns = rows if keys is None else whole_number("keys", keys)
        sizes = [len(x) for x in self.query_data + self.key_data if x.ndim == 2]
        batch = max([1, *sizes, *(x.size for x in self.row_data)])
        positions = (np.arange(n, dtype=np.int32)[None] for n in (rows, columns))
        with standard_promotion():
            seen = self.rule.visible(
                inputs_of(broadcast_to_call(self, batch, rows, columns), *positions)
            )
        return jnp.broadcast_to(seen[:, None], (batch, 1, rows, columns))


def _count_arrays(mask: Mask) -> int:
    return sum(map(len, (mask.query_data, mask.key_data, mask.row_data, mask.tables)))


def inputs_of(mask: Mask, query_position: Any, key_position: Any) -> Inputs:
    """What the mask's formula reads, for tokens at these positions."""
    arrays = mask.query_data, mask.key_data, mask.row_data, mask.tables
    return Inputs(query_position, key_position, *arrays)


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
    return replace(mask, **arrays, tables=tuple(map(jnp.asarray, mask.tables)))
