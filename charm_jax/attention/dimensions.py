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
    COLUMNS = enum.auto()  # A dense array's key axis. It is not sharded: it stays with its rows.


BATCH, HEADS, QUERIES, KEYS, COLUMNS = Dimension

# The leading axes of the fields of `Operands`, `Context` and a mask. Any further ones stay whole.
TABLE: dict[str, tuple[Dimension, ...]] = {
    "query": (BATCH, QUERIES, HEADS),
    "key": (BATCH, KEYS, HEADS),
    "value": (BATCH, KEYS, HEADS),
    "bias": (BATCH, HEADS, QUERIES, COLUMNS),
    "slopes": (HEADS,),
    "sinks": (HEADS,),
    "scale": (),
    "mask": (BATCH, HEADS, QUERIES, COLUMNS),
    "query_data": (BATCH, QUERIES),
    "key_data": (BATCH, KEYS),
    "row_data": (BATCH,),
    "tables": (),
    "block_tables": (BATCH, HEADS),
    "offset": (BATCH,),
    "seeds": (),
    "head_noise": (BATCH, HEADS),
    "heads": (HEADS,),
}


def leading(name: str) -> tuple[Dimension, ...]:
    return TABLE[name.rpartition(".")[2].partition("[")[0]]


def is_dense(name: str) -> bool:
    return COLUMNS in leading(name)


def of(name: str, x: Array) -> dict[Dimension, int]:
    """Which axis of the array counts what. Axes along which a dense array or a block-sparse table
    broadcasts are left out."""
    broadcasts = is_dense(name) or "block_tables" in name
    return {
        dimension: axis
        for axis, dimension in enumerate(leading(name))
        if x.shape[axis] > 1 or not broadcasts
    }


def by_name(operands: Operands, context: Context) -> dict[str, Array]:
    """The arrays that the call has, as ``query`` or ``visibility.key_data[0]``."""
    return {_name(path): x for path, x in jax.tree.leaves_with_path((operands, context))}


def map_arrays(
    function: Callable[[str, Array], object], operands: Operands, context: Context
) -> tuple[Operands, Context]:
    """Puts ``function(name, array)`` in each array's place."""
    return jax.tree.map_with_path(lambda path, x: function(_name(path), x), (operands, context))


def _name(path: tuple[object, ...]) -> str:
    return jax.tree_util.keystr(path[1:]).lstrip(".")
