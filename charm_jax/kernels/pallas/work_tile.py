"""What one thread block, and one warpgroup within it, see of a kernel's arrays.

These objects exist only while a kernel is traced. They slice refs and build loops, so that a main
loop need not know about heads, work lists or the results of earlier launches.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from charm_jax._base.compat.mosaic import Ref, gpu_store, gpu_store_swizzled
from charm_jax.kernels.pallas import table_bits, work_lists
from charm_jax.kernels.pallas.arrays import Arrays, any_matrix, matrices_and_vectors, tokens_of_head
from charm_jax.kernels.pallas.scores import ScoreBlock
from charm_jax.kernels.pallas.tile_scheduler import Index, quotient_and_remainder

if TYPE_CHECKING:
    from charm_jax.kernels.pallas.flash_kernel import FlashKernel

State = TypeVar("State")


class KernelInputs(NamedTuple):
    rows: Arrays
    # In groups that are loaded together. The forward pass has the keys, and then the values.
    columns: tuple[Arrays, ...]
    work_list: Any  # All of `work_lists.build`'s, or within a `WorkTile` its own; None if unmasked.
    scalars: Arrays
    earlier: tuple[Arrays, ...] = ()  # Other launches' results for the same rows, to merge with.


@dataclass(frozen=True)
class WorkTile:
    """One thread block's work: a block of rows of one head, against the column blocks that its
    work list names. All its refs are in global memory."""

    kernel: "FlashKernel"
    inputs: KernelInputs
    results: Arrays
    column_results: Arrays  # see `Result.of_columns`
    in_place: frozenset[str]  # the results that start out holding an earlier launch's value
    head: Array
    first_row: Array
    visits: int  # to each column block: one for each of the columns' heads that these rows meet
    masked_steps: Array | None  # The first so many steps need the mask; None if there is no mask.
    steps: Index

    @property
    def slice_index(self) -> Array:
        """Which slice of a wide head's results this tile computes."""
        return quotient_and_remainder(self.head, self.kernel.slices)[1]

    def rows(self, arrays: Arrays, start: Index, count: int) -> dict[str, Ref]:
        """Of each array, ``count`` of this work tile's rows from ``start`` on."""
        tokens, heads = pl.ds(self.first_row + start, count), self.kernel.heads
        return {name: tokens_of_head(x, tokens, self.head, heads) for name, x in arrays.items()}

    def earlier(self, start: Index, count: int) -> list[dict[str, Ref]]:
        """The same rows of each earlier launch's results."""
        first, *rest = self.inputs.earlier
        carry = {name: x for name, x in self.results.items() if name in self.in_place}
        return [self.rows(arrays, start, count) for arrays in ({**first, **carry}, *rest) if arrays]

    def prefetch_earlier(self) -> None:
        """Starts to bring those into L2, for an epilogue that adds to them."""
        for arrays in self.earlier(0, self.kernel.blocks.rows):
            for result in arrays.values():
                plgpu.async_prefetch(result)

    def columns(self, arrays: Arrays, step: Index) -> dict[str, Ref]:
        """Of each array, the block of columns that a step visits."""
        entry, head = self._entry_and_head(step)
        work_list, width = self.inputs.work_list, self.kernel.blocks.columns
        block = entry if work_list is None else work_list[work_lists.COLUMN_BLOCKS + entry]
        tokens = pl.ds(block * width, width)
        heads = self.kernel.heads // self.kernel.slices * self.visits
        return {name: tokens_of_head(x, tokens, head, heads) for name, x in arrays.items()}

    def alibi_slope(self, step: Index) -> Array | None:
        slopes = self.inputs.scalars.get("slopes")
        return None if slopes is None else slopes[self._entry_and_head(step)[1]]

    def table_words(self, step: Index) -> dict[str, Ref]:
        """A step's words of each block-sparse table that has them: see `table_bits.py`."""
        found, scalars = {}, self.inputs.scalars
        for name in table_bits.names(self.kernel.config).values():
            if name in scalars:
                (heads, row_blocks, *_), (entry, head) = (
                    scalars[name].shape,
                    self._entry_and_head(step),
                )
                row_block, _ = quotient_and_remainder(self.first_row, self.kernel.blocks.rows)
                found[name] = scalars[name].at[
                    head if heads > 1 else 0,
                    quotient_and_remainder(row_block, row_blocks)[1],  # Decoding's splits share.
                    self.inputs.work_list[work_lists.COLUMN_BLOCKS + entry],
                ]
        return found

    def gradient_scale(self) -> Array | float:
        """The softmax scale, as a factor of dQ and dK."""
        scales, scale = self.inputs.scalars.get("scales"), self.kernel.config.scale
        return scale if scales is None else scales[1] * scale

    def _entry_and_head(self, step: Index) -> tuple[Array, Array]:
        """A step's place in the work list, and the head of the columns that it visits."""
        entry, visit = quotient_and_remainder(step, self.visits)
        head, _ = quotient_and_remainder(self.head, self.kernel.slices)
        return entry, head * self.visits + visit

    def loop(self, body: Callable[[Array, State, bool], State], start: int, state: State) -> State:
        """Runs ``state = body(step, state, masked)`` for each step from ``start`` on. The steps
        that need the mask come first and have a loop of their own, so the others carry no code for
        it."""
        first = middle = jnp.int32(start)
        if self.masked_steps is not None:
            middle = jnp.maximum(self.masked_steps, first)
            state = lax.fori_loop(first, middle, lambda i, x: body(i, x, True), state)
        return lax.fori_loop(middle, jnp.int32(self.steps), lambda i, x: body(i, x, False), state)

    def run_warpgroup(
        self, warpgroup: Index, compute: Callable[["WarpgroupTile", Arrays], None]
    ) -> None:
        """Calls ``compute(the warpgroup's part, its rows' matrices in global memory)``. If the mask
        leaves this tile no step to take, it only writes the results."""
        height = self.kernel.blocks.rows // self.kernel.consumer_warpgroups
        start = warpgroup * height

        def warpgroup_tile(vectors: Arrays) -> WarpgroupTile:
            results = self.rows(self.results, start, height)
            return WarpgroupTile(self, height, vectors, results, self.earlier(start, height), start)

        def with_steps() -> None:
            matrices, vectors = matrices_and_vectors(self.rows(self.inputs.rows, start, height))
            compute(
                warpgroup_tile({name: self.kernel.read(x) for name, x in vectors.items()}), matrices
            )

        def without_steps() -> None:  # Results that are all in place are right as they stand.
            if any(self.inputs.earlier) or not self.in_place.issuperset(self.results):
                self.kernel.write_without_steps(warpgroup_tile({}))

        if self.masked_steps is None:
            with_steps()
        else:
            lax.cond(self.steps > 0, with_steps, without_steps)


@dataclass(frozen=True)
class WarpgroupTile:
    """The rows of a work tile that one warpgroup computes, and the stores of its epilogue."""

    work: WorkTile
    height: int
    vectors: Arrays  # the rows', in registers
    results: Arrays  # in global memory
    earlier: Sequence[Arrays]  # likewise
    first_row: Index  # within the work tile
    epilogue_buffers: Arrays = field(default_factory=dict)  # from `reusable_buffers`

    def score_block(self, step: Index, row_matrices: Arrays, columns: Arrays) -> ScoreBlock:
        """All that is needed to turn a step's dot products into logits."""
        kernel = self.work.kernel
        shape, rows = (self.height, kernel.blocks.columns), {**row_matrices, **self.vectors}
        scales = self.work.inputs.scalars.get("scales")
        scale = None if scales is None else scales[0]
        slope = self.work.alibi_slope(step)
        dtype = any_matrix(self.work.inputs.rows).dtype
        words, origin = functools.partial(self.work.table_words, step), (self.first_row, 0)
        return ScoreBlock(
            shape, dtype, kernel.config, rows, columns, slope, scale, kernel.layout, words, origin
        )

    def reusable_buffers(self, row_buffers: Arrays) -> dict[str, Ref]:
        """For each 16-bit result, the shared memory of the input with its shape (Q's, for the
        output), which is free once the main loop ends. The epilogue stages the result there and
        stores it by TMA. A store straight from registers would write half of each 32-byte
        sector."""
        reuses = self.work.kernel.epilogue_reuses
        found = {name: row_buffers.get(reuses.get(name, "")) for name in self.results}
        return {
            name: buffer
            for (name, buffer), result in zip(found.items(), self.results.values(), strict=True)
            if buffer is not None and (buffer.shape, buffer.dtype) == (result.shape, result.dtype)
        }

    def write(self, name: str, value: Array) -> None:
        """Stores a result to global memory, through its epilogue buffer if it has one."""
        result, buffer = self.results[name], self.epilogue_buffers.get(name)
        if buffer is None:
            return gpu_store(result, value.astype(result.dtype))
        plgpu.commit_smem()  # for its barrier: every warp's products have read the buffer
        gpu_store_swizzled(buffer, value.astype(result.dtype), self.work.kernel.layout)
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(buffer, result)

    def add(self, name: str, matrix: Array) -> None:
        """Stores a matrix plus earlier launches' results. It goes in strips of 128 channels, since
        a wide matrix does not fit the registers twice."""
        if not (addends := [arrays[name] for arrays in self.earlier if name in arrays]):
            return self.write(name, matrix)
        for start in range(0, matrix.shape[1], 128):
            strip = matrix[:, start : start + 128]
            channels = (slice(None), pl.ds(start, strip.shape[1]))
            total = sum((self.work.kernel.read(addend.at[channels]) for addend in addends), strip)
            gpu_store(self.results[name].at[channels], total.astype(self.results[name].dtype))
