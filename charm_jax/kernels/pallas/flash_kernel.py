"""The base class of every kernel: it lays out the grid, and gives each thread block its work tile.

A concrete kernel inherits it twice over. A pass (`ForwardPass`, `BackwardPass`) says what is
computed, and an architecture (`HopperKernel`, `BlackwellKernel`, `AmpereKernel`) how blocks are
loaded and multiplied.
"""

import abc
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from charm_jax._base.compat.mosaic import Ref, gpu_load
from charm_jax.kernels.interface import KernelConfig, TileArrays
from charm_jax.kernels.pallas import work_lists
from charm_jax.kernels.pallas.arrays import Arrays, any_matrix
from charm_jax.kernels.pallas.launch import Launch
from charm_jax.kernels.pallas.scores import MATRIX
from charm_jax.kernels.pallas.tile_scheduler import TileIndex, TileScheduler
from charm_jax.kernels.pallas.tuning import Blocks
from charm_jax.kernels.pallas.work_tile import KernelInputs, WarpgroupTile, WorkTile


class Result(NamedTuple):
    """Describes one output of a kernel."""

    size: int | None  # A matrix's head size; None for a vector.
    dtype: DTypeLike = jnp.float32
    # Whether it has an entry for each column, as dQ has where rows are keys. Every thread block
    # then adds to it, so the caller must give it a starting value.
    of_columns: bool = False


@dataclass(frozen=True)
class FlashKernel(abc.ABC):
    """A kernel with a thread block for each example, head of the results and block of rows.

    Under grouped-query attention the two sides have unlike numbers of heads. Where the columns have
    more, a thread block visits each column block once for every head of its group. Where they have
    fewer, several thread blocks read the same columns.
    """

    name: str
    config: KernelConfig
    blocks: Blocks
    heads: int  # of the results
    results: Mapping[str, Result]
    interpret: bool
    slices: int = 1  # how many of those heads make up a real one; see `wide_heads.py`

    layout: ClassVar[Any] = MATRIX  # how a warpgroup's registers hold a matrix
    producer_warpgroups: ClassVar[int] = 0  # those that only move data
    reads_past_ends: ClassVar[bool] = False  # Whether loads past the columns' end give zeros.
    # For each result, the rows' input whose shared memory the epilogue may stage it in.
    epilogue_reuses: ClassVar[Mapping[str, str]]
    # For each of the rows' matrices, the columns' matrix with which it gives scores.
    multiplied_by: ClassVar[Mapping[str, str]]
    operand_of: ClassVar[Mapping[str, str]]  # For each result, the columns' matrix that it sums.

    @property
    @abc.abstractmethod
    def consumer_warpgroups(self) -> int:
        """How many warpgroups compute. They split the block's rows evenly."""

    @abc.abstractmethod
    def scratch(self, inputs: KernelInputs) -> Any:
        """The types of the shared memory and the barriers that `run` is given."""

    @abc.abstractmethod
    def run(self, get_work: Callable[[], WorkTile], warpgroup: Array, scratch: Any) -> None:
        """The kernel's body, which every warpgroup runs. Each calls ``get_work`` within its own
        branch, since values that are computed before a branch get spilled."""

    @abc.abstractmethod
    def write_without_steps(self, warpgroup_tile: WarpgroupTile) -> None:
        """Writes the results of rows from which the mask hides every column."""

    def __call__(
        self, inputs: KernelInputs, earlier: Sequence[Mapping[str, Array]]
    ) -> dict[str, Array]:
        """`launch`, after any rearranging of the arrays that a subclass needs."""
        return self.launch(inputs, earlier)

    def launch(
        self, inputs: KernelInputs, earlier: Sequence[Mapping[str, Array]]
    ) -> dict[str, Array]:
        """Launches the kernel, and gives its results merged with those of ``earlier`` tiles. The
        first of those are updated in place, where they have their result's dtype."""
        batch, length = any_matrix(inputs.rows).shape[:2]
        first, *rest = earlier or [{}]
        carry = {name: x for name, x in first.items() if x.dtype == self.results[name].dtype}
        read_only = {name: x for name, x in first.items() if name not in carry}

        def body(
            index: TileIndex, warpgroup: Array, refs: KernelInputs, out: Arrays, scratch: Any
        ) -> None:
            in_place = frozenset(carry)
            self.run(lambda: self._work_tile(index, refs, out, in_place), warpgroup, scratch)

        def shape(name: str, result: Result) -> tuple[int, ...]:
            if result.of_columns:
                return carry[name].shape[1:]
            return (length, self.heads, result.size) if result.size else (self.heads, length)

        launch = Launch(
            self.name,
            body,
            batch,
            self.scheduler(inputs),
            self.consumer_warpgroups + self.producer_warpgroups,
            {
                name: jax.ShapeDtypeStruct(shape(name, x), x.dtype)
                for name, x in self.results.items()
            },
            self.scratch(inputs),
            self.interpret,
        )
        return launch(inputs._replace(earlier=(read_only, *rest)), carry)

    def read(self, ref: Ref) -> Array:
        """Loads some rows' vector or matrix from global memory. A matrix becomes float32."""
        if len(ref.shape) == 1:
            return gpu_load(ref, self.layout.reduce(1))
        return gpu_load(ref, self.layout).astype(jnp.float32)

    def scheduler(self, inputs: KernelInputs) -> TileScheduler:
        matrices = [x for arrays in inputs.columns for x in arrays.values() if len(x.shape) == 4]
        _, tokens, heads, _ = matrices[0].shape
        bytes_per_token = [2 * x.shape[3] for x in matrices]
        bytes_per_token += [4 * x.size for x in self.results.values() if x.of_columns and x.size]
        return TileScheduler(
            self.heads,
            any_matrix(inputs.rows).shape[1] // self.blocks.rows,
            tokens * heads * sum(bytes_per_token) // self.heads,
            max(1, self.heads // heads),
        )

    def _work_tile(
        self, index: TileIndex, inputs: KernelInputs, out: Arrays, in_place: frozenset[str]
    ) -> WorkTile:
        columns, column_heads, _ = any_matrix(inputs.columns[0]).shape
        visits = max(1, column_heads * self.slices // self.heads)
        rank = index.rank  # Picks a work list, or with no mask the row block itself.
        if inputs.work_list is None:
            row_block, masked_steps, steps = rank, None, columns // self.blocks.columns * visits
        else:
            row_blocks = any_matrix(inputs.rows).shape[0] // self.blocks.rows
            if inputs.work_list.shape[0] > row_blocks:  # Each head has lists of its own.
                rank += index.head * row_blocks
            inputs = inputs._replace(work_list=inputs.work_list.at[rank])
            row_block = inputs.work_list[work_lists.ROW_BLOCK]
            masked_steps = inputs.work_list[work_lists.MASKED_COUNT] * visits
            steps = inputs.work_list[work_lists.TOTAL_COUNT] * visits
        of_columns = {name: x for name, x in out.items() if self.results[name].of_columns}
        return WorkTile(
            self,
            inputs,
            {name: x for name, x in out.items() if name not in of_columns},
            of_columns,
            in_place,
            index.head,
            row_block * self.blocks.rows,
            visits,
            masked_steps,
            steps,
        )


def scalars(tile: TileArrays) -> dict[str, Array]:
    """The arrays that a kernel reads a number at a time, each with a batch axis of 1."""
    given = {"slopes": tile.slopes, "scales": tile.scales}
    return {name: x[None] for name, x in given.items() if x is not None}
