"""Blackwell's loops for heads of more than 256 channels; `pallas/wide_heads.py` has the plan. Only
the loads and the products that give the scores differ from those of narrower heads."""

import abc
import functools

from jax import Array
from jax.experimental.pallas import mosaic_gpu as plgpu

from charm_jax._base.compat.mosaic import Ref, gpu_proxy_fence
from charm_jax.kernels.pallas import decoding, wide_heads
from charm_jax.kernels.pallas.arrays import Arrays, matrices_and_vectors
from charm_jax.kernels.pallas.blackwell.backward import Backward
from charm_jax.kernels.pallas.blackwell.forward import Forward
from charm_jax.kernels.pallas.blackwell.warp_specialization import (
    BlackwellKernel,
    Scratch,
    each_step,
    tensor_core_barrier,
    wait_to_multiply,
)
from charm_jax.kernels.pallas.scores import ScoreBlock
from charm_jax.kernels.pallas.smem_pipeline import SmemPipeline
from charm_jax.kernels.pallas.tuning import TENSOR_ROWS, WIDEST_HEAD
from charm_jax.kernels.pallas.work_tile import KernelInputs, WorkTile


class BlackwellWideKernel(wide_heads.WideKernel, BlackwellKernel):
    """Its pipelines are that of the chunks, and that of the slices."""

    @abc.abstractmethod
    def scores(self, scratch: Scratch, name: str) -> Ref:
        """The tensor memory for the product of the rows' matrix of that name."""

    def kept_rows(self, inputs: KernelInputs) -> Arrays:
        """128 rows of two wide matrices don't fit, so their chunks are loaded in every step."""
        return super().kept_rows(inputs) if wide_heads.channels(inputs) <= WIDEST_HEAD else {}

    def pipelines(self, inputs: KernelInputs) -> tuple[SmemPipeline, ...]:
        if self.blocks.rows != TENSOR_ROWS:
            raise self.misfit()
        chunks = self.chunk_pipeline(inputs, bool(self.kept_rows(inputs)), tensor_core_barrier)
        slices, _ = matrices_and_vectors(self.slice_types(inputs))
        return chunks, self.pipeline(slices, self.blocks.stages)

    def load_first(self, work: WorkTile, scratch: Scratch, step: Array) -> None:
        for name in wide_heads.chunk_counts(work.inputs):
            load = functools.partial(self.load_chunk, work, scratch.pipelines[0], step, name)
            wide_heads.each_chunk(work, name, load)

    def load_rest(self, work: WorkTile, scratch: Scratch, step: Array) -> None:
        scratch.pipelines[1].refill(step, self.slice_of(work, step), None)

    def issue_scores(self, work: WorkTile, scratch: Scratch) -> None:
        chunks, barriers = scratch.pipelines[0], scratch.barriers
        plgpu.barrier_arrive(barriers.scores_read)
        if scratch.rows:
            plgpu.barrier_wait(scratch.rows_loaded.at[0])

        def add(step: Array, name: str, chunk: Array) -> None:
            index = wide_heads.first_chunk(work, step, name) + chunk
            wait_to_multiply(chunks.loaded.at[chunks.slot(index)])
            loaded = chunks.view(index)
            if scratch.rows:
                loaded["rows"] = wide_heads.chunk_of(scratch.rows[name].at[0], chunk)
            left, right = loaded["rows"], loaded["columns"].transpose((1, 0))
            plgpu.tcgen05_mma(self.scores(scratch, name), left, right, accumulate=chunk > 0)
            plgpu.tcgen05_commit_arrive(chunks.freed.at[chunks.slot(index)])

        @each_step(work)
        def _(step: Array) -> None:
            wait_to_multiply(barriers.scores_read)
            for name in wide_heads.chunk_counts(work.inputs):
                wide_heads.each_chunk(work, name, functools.partial(add, step, name))
            plgpu.tcgen05_commit_arrive(barriers.scores_ready.at[0])


class WideForward(BlackwellWideKernel, Forward):
    def scores(self, scratch: Scratch, name: str) -> Ref:
        return scratch.tmem.scores


class WideDecoding(WideForward):
    reads_past_ends = True

    def prepare_values(
        self, block: ScoreBlock, scratch: Scratch, step: Array, masked: bool
    ) -> None:
        values = scratch.pipelines[1].wait(step)["value"]  # A waiter must see every phase.
        if masked:
            decoding.clear_unseen_values(block, values)
            gpu_proxy_fence()


class WideBackward(BlackwellWideKernel, Backward):
    def scores(self, scratch: Scratch, name: str) -> Ref:
        return scratch.tmem.scores[name]
