"""What the layers keep between decoding steps: keys and values, or recurrent states."""

import dataclasses
from typing import NamedTuple

from jax import Array
from jax.sharding import PartitionSpec as P
from jax.typing import DTypeLike

from charm_models.parallel.parallelism import Layout

CACHE_LAYOUT: Layout = "striped"  # Of the KV cache, and so of a prompt while it is read.
CacheArrays = dict[str, Array]


class CacheShape(NamedTuple):
    """One layer's part of an array of the cache: its shape on a device, and its sharding."""

    shape: tuple[int, ...]
    dtype: DTypeLike
    spec: P


@dataclasses.dataclass(eq=False)
class Cache:
    """This device's part of the cache, while one block runs.

    Attributes:
        arrays: Those that each type of layer lists in its ``cache_shapes``, with a leading axis
            for the layers of that type.
        lengths: ``[B]``, while prompts are read: how many tokens of each row are to be kept. Keys
            past them can be overwritten later, but a recurrent state must stop there.
    """

    arrays: CacheArrays
    lengths: Array | None = None
    written: frozenset[str] = frozenset()

    def holding(self, arrays: CacheArrays) -> "Cache":
        """A cache of these arrays, for the next block to write to."""
        return Cache(dict(arrays), self.lengths)

    def read(self, name: str) -> Array:
        if name not in self.arrays:
            raise ValueError(
                f"the cache has no {name}, as no layer of the config's layer_types keeps them;"
                " sample from model(tokens)"
            )
        return self.arrays[name]

    def write(self, name: str, array: Array) -> None:
        if name in self.written:
            raise ValueError("the cache holds one Attention a block; sample from model(tokens)")
        self.arrays, self.written = self.arrays | {name: array}, self.written | {name}
