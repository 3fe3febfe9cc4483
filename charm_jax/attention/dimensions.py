"""What each axis of each of a call's arrays counts. Sharding, padding and reordering read this."""

import enum
from collections.abc import Callable

import jax
from jax import Array

from charm_jax.executor.job import Context, Operands


class Dimension(enum.Enum):
    BATCH = enum.auto()
    HEADS = enum.auto()
    QUERIES = enum.auto()
    KEYS = enum.auto()
    COLUMNS = enum.auto()  # The keys of a dense array, which stay with their queries' rows.


BATCH, HEADS, QUERIES, KEYS, COLUMNS = Dimension

# The leading axes of each field of `Operands` and `Context`. Any further ones stay whole.
TABLE: dict[str, tuple[Dimension, ...]] = {
    "query": (BATCH, QUERIES, HEADS),
    "key": (BATCH, KEYS, HEADS),
    "value": (BATCH, KEYS, HEADS),
    "bias": (BATCH, HEADS, QUERIES, COLUMNS),
    "slopes": (HEADS,),
    "sinks": (HEADS,),
    "scale": (),
    "mask": (BATCH, HEADS, QUERIES, COLUMNS),
    "query_segments": (BATCH, QUERIES),
    "key_segments": (BATCH, KEYS),
    "query_lengths": (BATCH,),
    "key_lengths": (BATCH,),
    "offset": (BATCH,),
    "seeds": (),
    "head_noise": (BATCH, HEADS),
}


def is_dense(name: str) -> bool:
    return COLUMNS in TABLE[name]


def of(name: str, x: Array) -> dict[Dimension, int]:
    """The axis of each of an array's dimensions, but for those along which it broadcasts."""
    return {
        dimension: axis
        for axis, dimension in enumerate(TABLE[name])
        if x.shape[axis] > 1 or not is_dense(name)
    }


def by_name(operands: Operands, context: Context) -> dict[str, Array]:
    """The arrays that the call has."""
    fields = operands._asdict() | context._asdict()
    return {name: x for name, x in fields.items() if x is not None}


def map_arrays(
    function: Callable[[str, Array], object], operands: Operands, context: Context
) -> tuple[Operands, Context]:
    """Puts ``function(name, array)`` in each array's place."""
    return jax.tree.map_with_path(lambda path, x: function(path[-1].name, x), (operands, context))
