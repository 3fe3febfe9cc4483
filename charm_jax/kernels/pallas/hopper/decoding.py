"""Hopper's decoding loop. Memory is the limit, so one warpgroup computes, a thing at a time."""

from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from charm_jax._base.compat.mosaic import Ref
from charm_jax.kernels.pallas import decoding, forward
from charm_jax.kernels.pallas.forward import Softmax
from charm_jax.kernels.pallas.hopper.pipeline import Pipeline, Scratch, accumulator, finished
from charm_jax.kernels.pallas.scores import spread
from charm_jax.kernels.pallas.sweep import Share


class Decoding(forward.Softmaxes, Pipeline):
    def compute(self, share: Share, warpgroup: Array, scratch: Scratch) -> None:
        (keys, values), query = scratch.rings, scratch.rows["query"].at[warpgroup]

        def step(index: Array, state: tuple[Array, Softmax], masked: bool) -> tuple[Array, Softmax]:
            out, softmax = state
            block = share.block(index, {}, keys.wait(index))

            def multiply(scores: Ref) -> Array:
                plgpu.wgmma(scores, query, block.columns["key"].transpose((1, 0)))
                return finished(scores, 0)

            products = pl.run_scoped(multiply, accumulator(block.shape))
            absorbed = forward.absorb(block, products, softmax, masked)
            softmax, decay, weights = lax.optimization_barrier(absorbed)
            value = values.wait(index)["value"]
            if masked:
                decoding.clear_unseen_values(block, value)
                plgpu.commit_smem()
            keys.release(index)
            total = plgpu.ACC.init(out * spread(decay, out.shape))
            out = pl.run_state(lambda x: plgpu.wgmma(x, weights.astype(query.dtype), value))(total)
            values.release(index)
            return out, softmax

        plgpu.barrier_wait(scratch.rows_loaded.at[warpgroup])
        forward.finish(share, *share.task.loop(step, 0, forward.start(share)))
