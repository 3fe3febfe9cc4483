"""Hopper's loops for heads of more than 256 channels; `pallas/wide_heads.py` has the plan. The
products are several times longer than the softmax, so the two are not overlapped."""

import functools

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from charm_jax._base.compat.mosaic import Ref
from charm_jax.kernels.pallas import backward, decoding, forward, wide_heads
from charm_jax.kernels.pallas.arrays import matrices_and_vectors
from charm_jax.kernels.pallas.forward import SoftmaxState
from charm_jax.kernels.pallas.hopper.warp_specialization import (
    HopperKernel,
    Scratch,
    accumulator,
    wait_for_product,
)
from charm_jax.kernels.pallas.scores import ScoreBlock, broadcast
from charm_jax.kernels.pallas.smem_pipeline import SmemPipeline
from charm_jax.kernels.pallas.tuning import WARPGROUP_ROWS
from charm_jax.kernels.pallas.work_tile import KernelInputs, WarpgroupTile, WorkTile


class HopperWideKernel(wide_heads.WideKernel, HopperKernel):
    """Its pipelines are that of the chunks, and that of the slices and vectors."""

    def scratch(self, inputs: KernelInputs) -> Scratch:
        scratch = super().scratch(inputs._replace(columns=(self.slice_types(inputs),)))
        chunks = self.chunk_pipeline(
            inputs,
            keeps_rows=True,
            freed=lambda n: plgpu.Barrier(num_arrivals=self.consumer_warpgroups, num_barriers=n),
        )
        return scratch._replace(pipelines=(chunks, *scratch.pipelines))

    def load_columns(self, work: WorkTile, pipelines: tuple[SmemPipeline, ...]) -> None:
        chunks, slices = pipelines
        counts = wide_heads.chunk_counts(work.inputs)
        first = next(iter(counts))
        # A slice may have to wait for the end of the step before. It goes behind the chunks that
        # need not.
        ahead = min(counts[first], chunks.loaded.shape[0])

        def load_slice(step: Array) -> None:
            _, vectors = matrices_and_vectors(work.columns(work.inputs.columns[1], step))
            slices.refill(step, self.slice_of(work, step) | vectors, plgpu.commit_smem)

        def load(step: Array, name: str, chunk: Array) -> None:
            self.load_chunk(work, chunks, step, name, chunk)
            if name == first:
                pl.when(chunk == ahead - 1)(lambda: load_slice(step))

        @pl.loop(jnp.int32(0), jnp.int32(work.steps))
        def _(step: Array) -> None:
            for name in counts:
                wide_heads.each_chunk(work, name, functools.partial(load, step, name))

    def product(
        self, work: WorkTile, warpgroup: Array, scratch: Scratch, step: Array, name: str
    ) -> Array:
        """The rows' matrix of that name times a step's columns."""
        chunks, first = scratch.pipelines[0], wide_heads.first_chunk(work, step, name)

        def multiply(total: Ref) -> Array:
            def add(chunk: Array) -> None:
                left = wide_heads.chunk_of(scratch.rows[name].at[warpgroup], chunk)
                plgpu.wgmma(total, left, chunks.wait(first + chunk)["columns"].transpose((1, 0)))
                plgpu.wgmma_wait(1)
                pl.when(chunk > 0)(lambda: chunks.release(first + chunk - 1))

            wide_heads.each_chunk(work, name, add)
            return wait_for_product(total, 0)

        product = pl.run_scoped(multiply, accumulator((WARPGROUP_ROWS, self.blocks.columns)))
        chunks.release(first + wide_heads.chunk_counts(work.inputs)[name] - 1)
        return product


def _plus_product(total: Array, factor: Array, matrix: Ref) -> Array:
    return pl.run_state(lambda ref: plgpu.wgmma(ref, factor, matrix))(plgpu.ACC.init(total))


class WideForward(forward.ForwardPass, HopperWideKernel):
    def prepare_masked_block(self, block: ScoreBlock) -> None:
        """Runs in each masked step, before the weights multiply the values."""

    def compute(self, warpgroup_tile: WarpgroupTile, warpgroup: Array, scratch: Scratch) -> None:
        work, slices = warpgroup_tile.work, scratch.pipelines[1]

        def step(
            index: Array, state: tuple[Array, SoftmaxState], masked: bool
        ) -> tuple[Array, SoftmaxState]:
            out, softmax = state
            products = self.product(work, warpgroup, scratch, index, "query")
            block = warpgroup_tile.score_block(index, {}, slices.wait(index))
            softmax, correction, weights = forward.online_softmax(block, products, softmax, masked)
            softmax, correction, weights = lax.optimization_barrier(
                (softmax, correction, weights.astype(block.dtype))
            )
            if masked:
                self.prepare_masked_block(block)
            out *= broadcast(correction, out.shape)
            out = _plus_product(out, weights, block.columns["value"])
            slices.release(index)
            return out, softmax

        start = forward.initial_state(warpgroup_tile)
        plgpu.barrier_wait(scratch.rows_loaded.at[warpgroup])
        out, softmax = work.loop(step, 0, start)
        forward.epilogue(warpgroup_tile, lax.optimization_barrier(out), softmax)


class WideDecoding(WideForward):
    def prepare_masked_block(self, block: ScoreBlock) -> None:
        decoding.clear_unseen_values(block, block.columns["value"])
        plgpu.commit_smem()


class WideBackward(backward.BackwardPass, HopperWideKernel):
    prefetches_earlier = True

    def compute(self, warpgroup_tile: WarpgroupTile, warpgroup: Array, scratch: Scratch) -> None:
        work, slices = warpgroup_tile.work, scratch.pipelines[1]
        [gradient] = self.results
        operand = backward.OPERAND_OF[gradient]

        def step(index: Array, total: Array, masked: bool) -> Array:
            products = {
                name: self.product(work, warpgroup, scratch, index, name)
                for name in wide_heads.chunk_counts(work.inputs)
            }
            block = warpgroup_tile.score_block(index, {}, slices.wait(index))
            factors = backward.factors(block, products.__getitem__, masked, self.results)
            total = _plus_product(total, factors[operand], block.columns[operand])
            slices.release(index)
            return total

        plgpu.barrier_wait(scratch.rows_loaded.at[warpgroup])
        total = work.loop(step, 0, backward.initial_state(warpgroup_tile)[gradient])
        backward.epilogue(warpgroup_tile, {gradient: lax.optimization_barrier(total)})
