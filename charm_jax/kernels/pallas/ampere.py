"""The kernels for Ampere and Ada: one warpgroup a thread block, which copies the next step's
columns by ``cp.async`` while it multiplies this step's by ``mma``."""

import abc
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import jax
from jax import Array
from jax.experimental import pallas as pl

from charm_jax._base.compat.mosaic import Ref, gpu_copy_async, gpu_mma, gpu_wait_for_copies
from charm_jax.kernels.pallas import backward, decoding, forward
from charm_jax.kernels.pallas.arrays import (
    Arrays,
    matrices_and_vectors,
    slot_of,
    smem_buffers,
)
from charm_jax.kernels.pallas.flash_kernel import FlashKernel
from charm_jax.kernels.pallas.scores import ScoreBlock, broadcast, filled
from charm_jax.kernels.pallas.tile_scheduler import Index, quotient_and_remainder
from charm_jax.kernels.pallas.work_tile import KernelInputs, State, WarpgroupTile, WorkTile


class Loop(Protocol):
    """Runs ``state = body(block, state, masked)`` for each step of a work tile."""

    def __call__(self, body: Callable[[ScoreBlock, State, bool], State], state: State) -> State: ...


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class FlatMatrix:
    """A matrix ``[..., tokens, heads, size]`` stored with its heads side by side, since Mosaic
    GPU's ``cp.async`` takes a block only from the last two axes."""

    data: Any
    heads: int = field(metadata={"static": True})

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.data.shape[:-1], self.heads, self.data.shape[-1] // self.heads)

    @property
    def dtype(self) -> Any:
        return self.data.dtype

    @property
    def at(self) -> "FlatMatrix":
        return self

    def __getitem__(self, index: tuple[Any, Array]) -> Any:
        (tokens, head), size = index, self.shape[-1]
        return self.data.at[tokens, pl.ds(head * size, size)]


class Scratch(NamedTuple):
    rows: Arrays
    columns: Arrays  # two copies; the columns' vectors are read from global memory


class AmpereKernel(FlashKernel):
    """Double-buffers the columns. A subclass's `compute` passes its step to the loop it is
    given."""

    @abc.abstractmethod
    def compute(self, warpgroup_tile: WarpgroupTile, loop: Loop) -> None: ...

    @property
    def consumer_warpgroups(self) -> int:
        return 1

    def __call__(
        self, inputs: KernelInputs, earlier: Sequence[Mapping[str, Array]]
    ) -> dict[str, Array]:
        def flatten(x: Array) -> Any:
            return FlatMatrix(x.reshape(*x.shape[:2], -1), x.shape[2]) if x.ndim == 4 else x

        return super().__call__(jax.tree.map(flatten, inputs), earlier)

    def scratch(self, inputs: KernelInputs) -> Scratch:
        return Scratch(
            smem_buffers(matrices_and_vectors(inputs.rows)[0], 1, self.blocks.rows),
            smem_buffers(_columns(inputs)[0], 2, self.blocks.columns),
        )

    def run(self, get_work: Callable[[], WorkTile], warpgroup: Array, scratch: Scratch) -> None:
        get_work().run_warpgroup(
            0, lambda warpgroup_tile, rows: self._begin(warpgroup_tile, rows, scratch)
        )

    def _begin(self, warpgroup_tile: WarpgroupTile, rows: Arrays, scratch: Scratch) -> None:
        work = warpgroup_tile.work
        matrices, vectors = _columns(work.inputs)

        def slot(index: Index) -> dict[str, Ref]:
            return slot_of(scratch.columns, quotient_and_remainder(index, 2)[1])

        def fetch(index: Index) -> None:
            self._copy(work.columns(matrices, index), slot(index))

        def loop(body: Callable[[ScoreBlock, State, bool], State], state: State) -> State:
            def step(index: Array, state: State, masked: bool) -> State:
                # Its barrier also tells that every warp is done with the slot to be refilled.
                gpu_wait_for_copies(self.interpret)
                pl.when(index + 1 < work.steps)(lambda: fetch(index + 1))
                columns = slot(index) | work.columns(vectors, index)
                return body(
                    warpgroup_tile.score_block(index, slot_of(scratch.rows, 0), columns),
                    state,
                    masked,
                )

            return work.loop(step, 0, state)

        self._copy(rows, slot_of(scratch.rows, 0))
        fetch(0)
        self.compute(warpgroup_tile, loop)

    def _copy(self, sources: Arrays, destinations: Arrays) -> None:
        for name, source in sources.items():
            gpu_copy_async(source, destinations[name], self.interpret)

    # Both products go in strips, since mma's operands pass through the registers.

    def product(self, block: ScoreBlock, row: str, column: str) -> Array:
        """The rows' matrix of one name times the transpose of the columns' of another."""
        total, left, right = filled(block.shape, 0.0), block.rows[row], block.columns[column]
        for start in range(0, left.shape[1], 64):
            strip = (slice(None), pl.ds(start, 64))
            transposed = right.at[strip].transpose((1, 0))
            total = gpu_mma(total, left.at[strip], transposed, self.interpret)
        return total

    def accumulate(self, total: Array, factor: Array, matrix: Ref) -> Array:
        """``total + factor @ matrix``."""
        for start in range(0, factor.shape[1], 16):
            strip = factor[:, start : start + 16]
            total = gpu_mma(total, strip, matrix.at[pl.ds(start, 16)], self.interpret)
        return total


def _columns(inputs: KernelInputs) -> tuple[dict[str, Ref], dict[str, Ref]]:
    return matrices_and_vectors(
        {name: x for arrays in inputs.columns for name, x in arrays.items()}
    )


class Forward(forward.ForwardPass, AmpereKernel):
    def prepare_masked_block(self, block: ScoreBlock) -> None:
        """Runs in each masked step, before the weights multiply the values."""

    def compute(self, warpgroup_tile: WarpgroupTile, loop: Loop) -> None:
        dtype = warpgroup_tile.work.inputs.rows["query"].dtype

        def step(
            block: ScoreBlock, state: tuple[Array, forward.SoftmaxState], masked: bool
        ) -> tuple[Array, forward.SoftmaxState]:
            out, softmax = state
            products = self.product(block, "query", "key")
            softmax, correction, weights = forward.online_softmax(block, products, softmax, masked)
            out *= broadcast(correction, out.shape)
            if masked:
                self.prepare_masked_block(block)
            return self.accumulate(out, weights.astype(dtype), block.columns["value"]), softmax

        forward.epilogue(warpgroup_tile, *loop(step, forward.initial_state(warpgroup_tile)))


class Decoding(Forward):
    def prepare_masked_block(self, block: ScoreBlock) -> None:
        decoding.clear_unseen_values(block, block.columns["value"])


class Backward(backward.BackwardPass, AmpereKernel):
    def compute(self, warpgroup_tile: WarpgroupTile, loop: Loop) -> None:
        def step(block: ScoreBlock, sums: dict[str, Array], masked: bool) -> dict[str, Array]:
            factors = backward.factors(
                block, lambda operand: self.product(block, operand, operand), masked, sums
            )
            return {
                name: self.accumulate(sums[name], factors[operand], block.columns[operand])
                for name, operand in backward.OPERAND_OF.items()
                if name in sums
            }

        backward.epilogue(warpgroup_tile, loop(step, backward.initial_state(warpgroup_tile)))
