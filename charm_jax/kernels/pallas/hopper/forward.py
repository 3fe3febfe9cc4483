"""Hopper's forward loop, with the two overlaps of FlashAttention-3 (Shah et al., 2024).

Within a warpgroup, step s issues two products at once: Q times its own keys, and step s - 1's
weights times their values. The softmax of the first is computed while the tensor cores run the
second.
Between warpgroups there is a ping-pong: they issue their products in turn, so that one's softmax
also runs under another's products.
"""

from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from charm_jax._base.compat.mosaic import Ref, gpu_accumulate
from charm_jax.kernels.pallas import forward
from charm_jax.kernels.pallas.forward import SoftmaxState, SoftmaxUpdate
from charm_jax.kernels.pallas.hopper.warp_specialization import (
    HopperKernel,
    Scratch,
    accumulator,
    wait_for_product,
)
from charm_jax.kernels.pallas.scores import broadcast
from charm_jax.kernels.pallas.tile_scheduler import Index, quotient_and_remainder
from charm_jax.kernels.pallas.work_tile import WarpgroupTile

State = tuple[Array, SoftmaxState, Array]  # the output, the softmax, the last step's weights


class Forward(forward.ForwardPass, HopperKernel):
    def compute(self, warpgroup_tile: WarpgroupTile, warpgroup: Array, scratch: Scratch) -> None:
        work, (keys, values) = warpgroup_tile.work, scratch.pipelines
        query = scratch.rows["query"].at[warpgroup]
        scores_type = accumulator((warpgroup_tile.height, self.blocks.columns))
        _, next_warpgroup = quotient_and_remainder(warpgroup + 1, self.consumer_warpgroups)

        def pass_turn() -> None:
            plgpu.barrier_arrive(scratch.turns.at[next_warpgroup])

        def softmax_of(
            index: Index, products: Array, softmax: SoftmaxState, masked: bool
        ) -> SoftmaxUpdate:
            # It needs no row matrix. The barrier keeps its reads of the slot above the release.
            block = warpgroup_tile.score_block(index, {}, keys.view(index))
            update = lax.optimization_barrier(
                forward.online_softmax(block, products, softmax, masked)
            )
            keys.release(index)

            # Waiting here ends the basic block. Otherwise ptxas moves the wait for the second
            # product above the softmax, and the two no longer overlap.
            @pl.when(index + 1 < work.steps)
            def _() -> None:
                keys.wait(index + 1)

            return update

        def first_step(out: Array, softmax: SoftmaxState) -> State:
            def scores_only(scores_ref: Ref) -> SoftmaxUpdate:
                plgpu.wgmma(scores_ref, query, keys.view(0)["key"].transpose((1, 0)))
                pass_turn()
                return softmax_of(
                    0, wait_for_product(scores_ref, 0), softmax, work.masked_steps is not None
                )

            keys.wait(0)
            plgpu.barrier_wait(scratch.turns.at[warpgroup])
            updated, correction, weights = pl.run_scoped(scores_only, scores_type)
            return out * broadcast(correction, out.shape), updated, weights.astype(query.dtype)

        def step(index: Array, state: State, masked: bool) -> State:
            out, softmax, previous_weights = state
            # The last step's `softmax_of` has waited for this step's keys.
            value = values.wait(index - 1)["value"]

            def issue_scores(scores_ref: Ref) -> tuple[Array, SoftmaxUpdate]:
                # With no other accumulator made in between, ptxas need not zero this one.
                plgpu.wgmma(scores_ref, query, keys.view(index)["key"].transpose((1, 0)))

                def issue_output(total: Ref) -> SoftmaxUpdate:
                    plgpu.wgmma(total, previous_weights, value)
                    pass_turn()
                    return softmax_of(index, wait_for_product(scores_ref, 1), softmax, masked)

                return gpu_accumulate(issue_output, out, interpret=self.interpret)

            plgpu.barrier_wait(scratch.turns.at[warpgroup])
            out, (updated, correction, weights) = pl.run_scoped(issue_scores, scores_type)
            out = lax.optimization_barrier(out)
            values.release(index - 1)
            return out * broadcast(correction, out.shape), updated, weights.astype(query.dtype)

        start = forward.initial_state(warpgroup_tile)
        pl.when(next_warpgroup == 0)(pass_turn)  # The last warpgroup gives the first its turn.
        plgpu.barrier_wait(scratch.rows_loaded.at[warpgroup])
        out, softmax, weights = work.loop(step, 1, first_step(*start))
        value = values.wait(work.steps - 1)["value"]
        out = pl.run_state(lambda total: plgpu.wgmma(total, weights, value))(plgpu.ACC.init(out))
        values.release(work.steps - 1)
        forward.epilogue(warpgroup_tile, lax.optimization_barrier(out), softmax)
