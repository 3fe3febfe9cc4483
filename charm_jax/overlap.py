"""Makes XLA run transfers behind compute.

Left alone, XLA:GPU hoists an unrolled loop's permutes to the front and runs most of them
synchronously. A step overlaps when its permutes form one launch (`permute_together`) and their
results meet those of its compute, with every other live buffer, in one `fence`.
"""

from collections.abc import Sequence
from typing import Any, TypeVar

import jax
from jax import lax

from charm_jax import compat

AxisName = str | tuple[str, ...]
Pairs = Sequence[tuple[int, int]]
Tree = TypeVar("Tree")


def axis_tuple(axis_name: AxisName) -> tuple[str, ...]:
    return (axis_name,) if isinstance(axis_name, str) else tuple(axis_name)


def is_mesh_axis(axis_name: AxisName) -> bool:
    """Whether ``shard_map`` binds the axis, rather than ``jax.vmap(axis_name=...)``."""
    return set(axis_tuple(axis_name)) <= set(jax.sharding.get_abstract_mesh().manual_axes)


def permute_together(
    trees: Sequence[Any], pairs: Sequence[Pairs], axis_name: AxisName
) -> list[Any]:
    """``ppermute``s each pytree by its own (source, target) pairs, all in flight at once."""

    def send(*values: Any) -> list[Any]:
        return [lax.ppermute(x, axis_name, p) for x, p in zip(values, pairs, strict=True)]

    if not trees:
        return []
    # A launch can't be batched over its own axis, and a vmapped axis has nothing to overlap.
    return compat.one_launch(send)(*trees) if is_mesh_axis(axis_name) else send(*trees)


def fence(tree: Tree) -> Tree:
    """Nothing that reads a leaf starts before all the leaves exist."""
    return lax.optimization_barrier(tree)
