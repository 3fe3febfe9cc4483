"""Hopper's forward loop.

Each step multiplies the queries by its own keys and the previous step's weights by their values,
so the tensor cores run the second product while the softmax of the first is computed. Warpgroups
start their products in turn, so one's softmax also runs under another's products.
"""

from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from charm_jax._base.compat.mosaic import Ref, gpu_accumulate
from charm_jax.kernels.pallas import forward
from charm_jax.kernels.pallas.forward import Absorbed, Softmax
from charm_jax.kernels.pallas.hopper.pipeline import Pipeline, Scratch, accumulator, finished
from charm_jax.kernels.pallas.order import Index, quotient_and_remainder
from charm_jax.kernels.pallas.scores import spread
from charm_jax.kernels.pallas.sweep import Share

State = tuple[Array, Softmax, Array]  # the output, and the weights that it has yet to take in


class Forward(forward.Softmaxes, Pipeline):
    def compute(self, share: Share, warpgroup: Array, scratch: Scratch) -> None:
        task, (keys, values) = share.task, scratch.rings
        query = scratch.rows["query"].at[warpgroup]
        scores_type = accumulator((share.height, self.blocks.columns))
        _, following = quotient_and_remainder(warpgroup + 1, self.computing_warpgroups)

        def pass_turn() -> None:
            plgpu.barrier_arrive(scratch.turns.at[following])

        def absorb(index: Index, products: Array, softmax: Softmax, masked: bool) -> Absorbed:
            block = share.block(index, {}, keys.view(index))
            absorbed = lax.optimization_barrier(forward.absorb(block, products, softmax, masked))
            keys.release(index)

            # Waiting here ends the basic block. Otherwise ptxas moves the wait for the second
            # product above the softmax, and the two no longer overlap.
            @pl.when(index + 1 < task.steps)
            def _() -> None:
                keys.wait(index + 1)

            return absorbed

        def first_step(out: Array, softmax: Softmax) -> State:
            def alone(scores: Ref) -> Absorbed:
                plgpu.wgmma(scores, query, keys.view(0)["key"].transpose((1, 0)))
                pass_turn()
                return absorb(0, finished(scores, 0), softmax, task.boundary_steps is not None)

            keys.wait(0)
            plgpu.barrier_wait(scratch.turns.at[warpgroup])
            updated, decay, weights = pl.run_scoped(alone, scores_type)
            return out * spread(decay, out.shape), updated, weights.astype(query.dtype)

        def step(index: Array, state: State, masked: bool) -> State:
            out, softmax, previous = state
            value = values.wait(index - 1)["value"]

            def overlapped(scores: Ref) -> tuple[Array, Absorbed]:
                def both(total: Ref) -> Absorbed:
                    plgpu.wgmma(total, previous, value)
                    pass_turn()
                    return absorb(index, finished(scores, 1), softmax, masked)

                # With no other accumulator made in between, ptxas need not zero this one.
                plgpu.wgmma(scores, query, keys.view(index)["key"].transpose((1, 0)))
                return gpu_accumulate(both, out, interpret=self.interpret)

            plgpu.barrier_wait(scratch.turns.at[warpgroup])
            out, (updated, decay, weights) = pl.run_scoped(overlapped, scores_type)
            out = lax.optimization_barrier(out)
            values.release(index - 1)
            return out * spread(decay, out.shape), updated, weights.astype(query.dtype)

        start = forward.start(share)
        pl.when(following == 0)(pass_turn)
        plgpu.barrier_wait(scratch.rows_loaded.at[warpgroup])
        out, softmax, weights = task.loop(step, 1, first_step(*start))
        value = values.wait(task.steps - 1)["value"]
        out = pl.run_state(lambda total: plgpu.wgmma(total, weights, value))(plgpu.ACC.init(out))
        values.release(task.steps - 1)
        forward.finish(share, lax.optimization_barrier(out), softmax)
