"""Any ``dot_general`` without batch axes, as the ``[..., K] @ [K, F]`` that the matmuls take."""

import dataclasses
import math
from collections.abc import Sequence

from jax import Array, lax


@dataclasses.dataclass(frozen=True)
class Contraction:
    """Reshapes a ``dot_general``'s operands to ``[..., K]`` and ``[K, F]``, and its result back.

    Attributes:
        of_rows, of_weight: The contracted axes of the activations and of the weight.
        rows_first: Whether the activations are the left operand.
    """

    of_rows: tuple[int, ...]
    of_weight: tuple[int, ...]
    rows_first: bool = True

    def free_axes(self, rank: int) -> list[int]:
        """The activations' axes that are not contracted."""
        return _others(rank, self.of_rows)

    def rows(self, x: Array) -> Array:
        free = self.free_axes(x.ndim)
        return lax.collapse(lax.transpose(x, (*free, *self.of_rows)), len(free))

    def matrix(self, w: Array) -> Array:
        order = self.of_weight, _others(w.ndim, self.of_weight)
        shape = [math.prod(w.shape[axis] for axis in part) for part in order]
        return lax.transpose(w, (*order[0], *order[1])).reshape(shape)

    def result(self, product: Array, weight_shape: Sequence[int]) -> Array:
        """``rows(x) @ matrix(w)`` in the shape that ``dot_general`` gives."""
        features = [weight_shape[axis] for axis in _others(len(weight_shape), self.of_weight)]
        leading = product.ndim - 1
        y = product.reshape((*product.shape[:-1], *features))
        if self.rows_first:
            return y
        return lax.transpose(y, (*range(leading, y.ndim), *range(leading)))


def _others(rank: int, axes: Sequence[int]) -> list[int]:
    return [axis for axis in range(rank) if axis not in axes]
