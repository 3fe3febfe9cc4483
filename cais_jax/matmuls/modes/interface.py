"""What a mode provides to the collective matmuls."""

import abc
from collections.abc import Callable, Sequence
from typing import ClassVar

import jax.numpy as jnp
from jax import Array, lax

from cais_jax.matmuls.local import GatherOperands, ScatterOperands
from cais_jax.matmuls.options import Arrays, MatmulOptions

# This device's rows of the reduce-scatter, and the all-gather's products.
StepResults = tuple[Array | None, Arrays]


class Implementation(abc.ABC):
    """One way to run collective matmuls. Only `step` is required; the rest have defaults.

    Every method is called inside ``shard_map``, on one device's arrays.

    Attributes:
        default_tiles: The bands into which `matmul_norm_matmul` and `fuse` cut a device's rows,
            unless told. More than one only shrinks the matmuls on today's links.
        takes_tiles: Whether the mode accepts more than one band.
        uses_switch: Whether it takes a `Switch`.
    """

    default_tiles: ClassVar[int] = 1
    takes_tiles: ClassVar[bool] = True
    uses_switch: ClassVar[bool] = False

    @abc.abstractmethod
    def step(
        self, options: MatmulOptions, scatter: ScatterOperands | None, gather: GatherOperands | None
    ) -> StepResults:
        """Runs a matmul and reduce-scatter, an all-gather and matmul, or both side by side.

        The two are independent of each other. Returns this device's rows of the sum, in the
        accumulator's dtype, or None without ``scatter``; and the gathered rows' product with each
        weight, followed by the gathered rows themselves if ``gather.keep``. Any axis may be empty.
        """

    def check(  # noqa: B027
        self, options: MatmulOptions, operands: Sequence[Array], results: Sequence[jnp.dtype]
    ) -> None:
        """Raises if the mode can't run a forward pass on these operands, with results of these
        dtypes, on the current mesh."""

    def scatter_beside(
        self, options: MatmulOptions, scatter: ScatterOperands, work: Callable[[Arrays], Arrays]
    ) -> tuple[Array, Arrays]:
        """Runs a matmul and reduce-scatter, and also ``work(scatter.xs)``. Returns both results.

        ``work`` computes the weights' gradients in the backward pass of an all-gather matmul. It
        is as large as the matmul and communicates nothing, so a mode may hide the transfer there.
        """
        total, _ = self.step(options, scatter, None)
        assert total is not None
        return total, work(scatter.xs)

    def concatenates_weights(self, gathered_rows: int, depth: int) -> bool:
        """Whether several ``[depth, F]`` weights on one all-gather should reach `step` as one."""
        return False

    def splits_all_reduce(self, options: MatmulOptions, scatter: ScatterOperands) -> bool:
        """Whether `matmul_all_reduce` runs as `step` and then `all_gather`, or as ``lax.psum``."""
        return True

    def all_gather(self, options: MatmulOptions, shard: Array, invariant: bool) -> Array:
        """The all-gather along axis 0 that ends a split all-reduce.

        With ``invariant``, the result must be typed as equal on all devices, for ``check_vma``.
        """
        to = "invarying" if invariant else "varying"
        return lax.all_gather(shard, options.axis_name, tiled=True, to=to)

    def reduce_scatter(self, options: MatmulOptions, terms: Array) -> Array:
        """The transpose of `all_gather`, for the all-reduce's backward pass."""
        return lax.psum_scatter(terms, options.axis_name, tiled=True)
