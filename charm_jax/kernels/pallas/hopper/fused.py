"""Hopper's one-kernel backward pass, in five products a block.

Rows are keys, and dK and dV are summed in registers. dQ needs dS from both warpgroups, so they
trade it through shared memory, and each multiplies out half of the block's dQ and adds it to global
memory by TMA. That happens a step late, so that neither has to wait for the other.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from charm_jax._base.compat.mosaic import Ref, gpu_store_swizzled
from charm_jax.kernels.pallas import backward
from charm_jax.kernels.pallas.arrays import (
    slot_of,
    swizzled,
)
from charm_jax.kernels.pallas.backward import K_OR_Q, V_OR_DO
from charm_jax.kernels.pallas.hopper.warp_specialization import (
    HopperKernel,
    Scratch,
    accumulator,
    wait_for_product,
)
from charm_jax.kernels.pallas.scores import ScoreBlock, filled
from charm_jax.kernels.pallas.tile_scheduler import Index, quotient_and_remainder
from charm_jax.kernels.pallas.tuning import WARPGROUP_ROWS
from charm_jax.kernels.pallas.work_tile import KernelInputs, WarpgroupTile

HALF = 64  # A warpgroup's half of a block's dQ is this square.


class Exchange(NamedTuple):
    """The shared memory through which the two consumers trade dS."""

    factors: Ref  # dS, transposed: [step % 2, warpgroup, keys, queries]
    posted: Ref  # completes when both have written a step's dS, and read the one before
    halves: Ref  # dQ on its way out: [warpgroup, HALF, HALF]


class Fused(backward.BackwardPass, HopperKernel):
    prefetches_earlier = True

    def exchange(self, inputs: KernelInputs) -> Exchange:
        shape = (2, 2, WARPGROUP_ROWS, self.blocks.columns)
        return Exchange(
            swizzled(shape, inputs.rows[K_OR_Q].dtype),
            plgpu.Barrier(num_arrivals=2),
            swizzled((2, HALF, HALF), jnp.float32),
        )

    def compute(self, warpgroup_tile: WarpgroupTile, warpgroup: Array, scratch: Scratch) -> None:
        [pipeline], work, exchange = scratch.pipelines, warpgroup_tile.work, scratch.exchange
        half_type = accumulator((HALF, HALF))

        def half(index: Index) -> tuple[Any, Any]:
            """The queries and the channels of a warpgroup's half of dQ."""
            own = pl.ds(index * HALF, HALF)
            return (own, slice(None)) if self.blocks.columns > HALF else (slice(None), own)

        def slot(step: Index) -> Ref:
            return exchange.factors.at[quotient_and_remainder(step + 1, 2)[1]]

        def post(step: Index, strips: list[Array]) -> None:
            for index, factor in enumerate(strips):
                gpu_store_swizzled(slot(step).at[warpgroup, :, pl.ds(index * HALF, HALF)], factor)

        def multiply_half(total: Ref, step: Index) -> None:
            queries, channels = half(lax.optimization_barrier(warpgroup))
            factors = slot(step)
            for source in range(2):
                left = factors.at[source, :, queries].transpose((1, 0))
                plgpu.wgmma(total, left, scratch.rows[K_OR_Q].at[source, :, channels])

        def target(step: Index) -> Ref:
            return work.columns(work.column_results, jnp.maximum(step, 0))["query"]

        def send_half(total: Array, step: Index, target: Ref) -> None:
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)
            gpu_store_swizzled(exchange.halves.at[warpgroup], total * work.gradient_scale())
            plgpu.commit_smem()
            plgpu.barrier_arrive(exchange.posted)
            plgpu.copy_smem_to_gmem(
                exchange.halves.at[warpgroup],
                target.at[half(warpgroup)],
                predicate=jnp.greater_equal(step, 0),
                reduction_op="add",
            )

        def step(index: Array, sums: dict[str, Array], masked: bool) -> dict[str, Array]:
            # The barrier stops LLVM from keeping every wgmma's descriptor in registers.
            rows = slot_of(scratch.rows, lax.optimization_barrier(warpgroup))
            block = warpgroup_tile.score_block(index, rows, pipeline.wait(index))

            def accumulate(totals: dict[str, Ref]) -> None:
                *strips, last = block.strips(HALF)
                factors = []
                for strip in strips:
                    factors.append(_logit_gradients(strip, totals["value"], masked))
                    plgpu.wgmma(totals["key"], factors[-1], strip.columns[K_OR_Q])
                factors.append(_logit_gradients(last, totals["value"], masked))

                def rest(total: Ref) -> None:
                    multiply_half(total, index - 1)
                    plgpu.wgmma(totals["key"], factors[-1], last.columns[K_OR_Q])
                    post(index, factors)
                    send_half(wait_for_product(total, 1), index - 1, previous)

                previous = target(index - 1)  # Ahead of its use: it is read from global memory.
                plgpu.barrier_wait(exchange.posted)
                pl.run_scoped(rest, half_type)

            sums = pl.run_state(accumulate)({name: plgpu.ACC.init(x) for name, x in sums.items()})
            pipeline.release(index)
            return sums

        def last_half(total: Ref) -> None:
            plgpu.barrier_wait(exchange.posted)
            multiply_half(total, work.steps - 1)
            send_half(wait_for_product(total, 0), work.steps - 1, target(work.steps - 1))

        # The first step multiplies out these zeros and sends nothing, which spares it a copy of
        # the loop's code.
        zeros = filled((HALF, HALF), 0.0).astype(exchange.factors.dtype)
        post(-1, [zeros] * (self.blocks.columns // HALF))
        plgpu.commit_smem()
        plgpu.barrier_arrive(exchange.posted)
        for source in range(2):
            plgpu.barrier_wait(scratch.rows_loaded.at[source])
        sums = work.loop(step, 0, backward.initial_state(warpgroup_tile))
        pl.run_scoped(last_half, half_type)
        plgpu.barrier_wait(exchange.posted)  # Now dK may leave through the keys' buffer.
        backward.epilogue(warpgroup_tile, lax.optimization_barrier(sums))
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)


def _logit_gradients(block: ScoreBlock, d_value: Ref, masked: bool) -> Array:
    """Gives a block's dS, and adds to dV on the way. The exponentials are computed under the
    product for dP, and dS under the one that adds to dV."""

    def scoped(scores: Ref, d_weights: Ref) -> Array:
        for product, operand in ((scores, K_OR_Q), (d_weights, V_OR_DO)):
            plgpu.wgmma(product, block.rows[operand], block.columns[operand].transpose((1, 0)))
        weights = backward.weights(block, wait_for_product(scores, 1), masked, register_bound=True)
        plgpu.wgmma(d_value, backward.rounded(block, weights.after_dropout), block.columns[V_OR_DO])
        return backward.rounded(
            block, backward.logit_gradients(block, weights, wait_for_product(d_weights, 1), masked)
        )

    return pl.run_scoped(scoped, *[accumulator(block.shape)] * 2)
