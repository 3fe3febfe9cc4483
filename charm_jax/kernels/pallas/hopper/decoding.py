"""Hopper's decoding loop. Memory bandwidth is the limit, so one consumer does, with no overlap."""

from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from charm_jax._base.compat.mosaic import Ref
from charm_jax.kernels.pallas import decoding, forward
from charm_jax.kernels.pallas.forward import SoftmaxState
from charm_jax.kernels.pallas.hopper.warp_specialization import (
    HopperKernel,
    Scratch,
    accumulator,
    wait_for_product,
)
from charm_jax.kernels.pallas.scores import broadcast
from charm_jax.kernels.pallas.work_tile import WarpgroupTile


class Decoding(forward.ForwardPass, HopperKernel):
    def compute(self, warpgroup_tile: WarpgroupTile, warpgroup: Array, scratch: Scratch) -> None:
        (keys, values), query = scratch.pipelines, scratch.rows["query"].at[warpgroup]

        def step(
            index: Array, state: tuple[Array, SoftmaxState], masked: bool
        ) -> tuple[Array, SoftmaxState]:
            out, softmax = state
            block = warpgroup_tile.score_block(index, {}, keys.wait(index))

            def multiply(scores: Ref) -> Array:
                plgpu.wgmma(scores, query, block.columns["key"].transpose((1, 0)))
                return wait_for_product(scores, 0)

            products = pl.run_scoped(multiply, accumulator(block.shape))
            update = forward.online_softmax(block, products, softmax, masked)
            softmax, correction, weights = lax.optimization_barrier(update)
            value = values.wait(index)["value"]
            if masked:
                decoding.clear_unseen_values(block, value)
                plgpu.commit_smem()
            keys.release(index)
            total = plgpu.ACC.init(out * broadcast(correction, out.shape))
            out = pl.run_state(lambda x: plgpu.wgmma(x, weights.astype(query.dtype), value))(total)
            values.release(index)
            return out, softmax

        plgpu.barrier_wait(scratch.rows_loaded.at[warpgroup])
        forward.epilogue(
            warpgroup_tile,
            *warpgroup_tile.work.loop(step, 0, forward.initial_state(warpgroup_tile)),
        )
