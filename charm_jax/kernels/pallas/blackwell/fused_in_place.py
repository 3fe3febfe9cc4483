"""Blackwell's one-kernel backward pass for heads of 128, in steps of 128 queries.

Shared memory's bandwidth is the limit, and steps of 128 read K and V half as often as steps of 64.
But dK and dV leave tensor memory room for only two blocks of scores. So, as in FlashAttention-4,
each factor overwrites the scores that it is made from, and dQ overwrites dS:

| Block of tensor memory | Holds in turn | Its warp issues |
|---|---|---|
| the first | S, P | ``S = K Qᵀ``, ``dV += P dO`` |
| the second | dP, dS, dQ | ``dP = V dOᵀ``, ``dK += dS Q``, ``dQ = Kᵀ dS`` |

Rows are keys, so all of those are transposed. A warp awaits each product before it issues the next
into the same block, and meanwhile the tensor cores have the other warp's.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from charm_jax._base.compat.mosaic import (
    Ref,
    gpu_proxy_fence,
    gpu_store_swizzled,
    gpu_store_transposed,
    gpu_wait_for_tensor_memory,
)
from charm_jax.kernels.pallas import backward
from charm_jax.kernels.pallas.arrays import swizzled
from charm_jax.kernels.pallas.backward import K_OR_Q, V_OR_DO, Weights
from charm_jax.kernels.pallas.blackwell.backward import STRIP
from charm_jax.kernels.pallas.blackwell.fused import FusedBase
from charm_jax.kernels.pallas.blackwell.warp_specialization import (
    Role,
    Scratch,
    each_step,
    tensor_core_barrier,
    tmem_matrix,
    wait_to_multiply,
)
from charm_jax.kernels.pallas.smem_pipeline import SmemPipeline
from charm_jax.kernels.pallas.tile_scheduler import quotient_and_remainder
from charm_jax.kernels.pallas.tuning import TENSOR_ROWS
from charm_jax.kernels.pallas.work_tile import KernelInputs, WarpgroupTile, WorkTile

PIECE = 16  # queries whose dQ leaves at a time: a whole block's does not fit shared memory
MOST_VECTORS_BESIDE_THREE_PIECES = 9


class Memory(NamedTuple):
    first: Ref  # in tensor memory: S, or P
    second: Ref  # dP, or dS; dQ has dP's type
    sums: dict[str, Ref]  # dK and dV
    d_logits: Ref  # dS again, in shared memory, from where it can be a right operand
    pieces: Ref  # of dQ, on their way out: [slot, queries, channels]


class Turns(NamedTuple):
    """The barriers of one block of tensor memory."""

    scores_ready: Ref
    factor_ready: Ref
    factor_read: Ref


class Barriers(NamedTuple):
    first: Turns
    second: Turns
    d_query_ready: Ref
    d_query_read: Ref
    sums_ready: Ref


class FusedInPlace(FusedBase):
    vector_stages = 2

    def __call__(
        self, inputs: KernelInputs, earlier: Sequence[Mapping[str, Array]]
    ) -> dict[str, Array]:
        """dO becomes a group of its own, since it has room for only one stage."""
        [columns] = inputs.columns
        others = {name: x for name, x in columns.items() if name != V_OR_DO}
        return self.launch(inputs._replace(columns=(others, {V_OR_DO: columns[V_OR_DO]})), earlier)

    def pipelines(self, inputs: KernelInputs) -> tuple[SmemPipeline, ...]:
        queries = self.pipeline({K_OR_Q: inputs.columns[0][K_OR_Q]}, self.blocks.stages)
        return queries, self.pipeline(inputs.columns[1], 1, _barrier_for_both_warps())

    def barriers(self) -> Barriers:
        one = tensor_core_barrier()
        return Barriers(
            Turns(one, one, one), Turns(one, one, one), one, one, _barrier_for_both_warps()
        )

    def tmem(self, inputs: KernelInputs) -> Any:
        keys, queries = inputs.rows[K_OR_Q], self.blocks.columns
        block = plgpu.RefUnion(tmem_matrix(queries), tmem_matrix(queries, keys.dtype))
        slots = 3 if len(inputs.columns[0]) - 1 <= MOST_VECTORS_BESIDE_THREE_PIECES else 2
        return Memory(
            block,
            block,
            super().tmem(inputs).sums,
            swizzled((TENSOR_ROWS, queries), keys.dtype),
            plgpu.SMEM((slots, PIECE, keys.shape[-1]), jnp.float32),
        )

    def multiplying_roles(self) -> tuple[Role, Role]:
        return self._issue_first, self._issue_second

    def _issue_first(self, work: WorkTile, scratch: Scratch) -> None:
        (queries, d_outs), turns = scratch.pipelines, scratch.barriers.first
        (scores, weights), keys = scratch.tmem.first, scratch.rows[K_OR_Q].at[0]
        plgpu.barrier_wait(scratch.rows_loaded.at[0])

        @each_step(work)
        def _(step: Array) -> None:
            query = _loaded(queries, step).transpose((1, 0))
            plgpu.tcgen05_mma(scores, keys, query, accumulate=False)
            plgpu.tcgen05_commit_arrive(turns.scores_ready)
            _add_product(scratch.tmem.sums["value"], weights, d_outs, turns, step)

        plgpu.tcgen05_commit_arrive(scratch.barriers.sums_ready.at[0])

    def _issue_second(self, work: WorkTile, scratch: Scratch) -> None:
        (queries, d_outs), barriers, memory = scratch.pipelines, scratch.barriers, scratch.tmem
        product, d_logits = memory.second
        keys, values = (scratch.rows[name].at[0] for name in (K_OR_Q, V_OR_DO))
        plgpu.barrier_wait(scratch.rows_loaded.at[0])

        @each_step(work)
        def _(step: Array) -> None:
            d_out = _loaded(d_outs, step).transpose((1, 0))
            wait_to_multiply(barriers.d_query_read)
            plgpu.tcgen05_mma(product, values, d_out, accumulate=False)
            plgpu.tcgen05_commit_arrive(d_outs.freed.at[d_outs.slot(step)])
            plgpu.tcgen05_commit_arrive(barriers.second.scores_ready)
            _add_product(memory.sums["key"], d_logits, queries, barriers.second, step)
            plgpu.tcgen05_mma(product, keys.transpose((1, 0)), memory.d_logits, accumulate=False)
            plgpu.tcgen05_commit_arrive(barriers.d_query_ready)

        plgpu.tcgen05_commit_arrive(barriers.sums_ready.at[0])

    def compute(self, warpgroup_tile: WarpgroupTile, warpgroup: Array, scratch: Scratch) -> None:
        memory, barriers, vectors = scratch.tmem, scratch.barriers, scratch.vectors
        (scores, weights), (d_weights, d_logits) = memory.first, memory.second
        places = [pl.ds(start, STRIP) for start in range(0, self.blocks.columns, STRIP)]
        assert vectors is not None

        def read(strip: Ref) -> Array:
            """A factor takes half the room of its scores, so it only overwrites what is read."""
            loaded = self.load(strip)
            gpu_wait_for_tensor_memory("load")
            return lax.optimization_barrier(loaded)

        def step(index: Array, _: None, masked: bool) -> None:
            strips = warpgroup_tile.score_block(index, {}, vectors.wait(index)).strips(STRIP)
            plgpu.barrier_wait(barriers.first.scores_ready)
            held = []
            for strip, place in zip(strips, places, strict=True):
                found = backward.weights(strip, read(scores.at[:, place]), masked)
                factor = backward.rounded(strip, found.after_dropout)
                plgpu.async_store_tmem(weights.at[:, place], factor)
                held.append(lax.optimization_barrier(_packed(found)))
            gpu_wait_for_tensor_memory("store")
            plgpu.barrier_arrive(barriers.first.factor_ready)

            plgpu.barrier_wait(barriers.second.scores_ready)
            for strip, place, packed in zip(strips, places, held, strict=True):
                found = _unpacked(packed, self.config.dropout_rate > 0)
                factor = backward.logit_gradients(
                    strip, found, read(d_weights.at[:, place]), masked
                )
                factor = backward.rounded(strip, factor)
                plgpu.async_store_tmem(d_logits.at[:, place], factor)
                gpu_store_swizzled(memory.d_logits.at[:, place], factor, self.layout)
            gpu_proxy_fence()
            gpu_wait_for_tensor_memory("store")
            plgpu.barrier_arrive(barriers.second.factor_ready)
            vectors.release(index)

        warpgroup_tile.work.loop(step, 0, None)
        plgpu.barrier_wait(barriers.sums_ready.at[0])
        self.write_sums(warpgroup_tile, memory.sums)

    def store_d_query(self, work: WorkTile, scratch: Scratch) -> None:
        """Takes a block's dQ into registers at once, which frees its place for the next dP, and
        adds it to global memory a piece at a time."""
        product, pieces, barriers = scratch.tmem.second[0], scratch.tmem.pieces, scratch.barriers
        places = [pl.ds(start, PIECE) for start in range(0, self.blocks.columns, PIECE)]
        # With a channel in each thread, a warp holds 128 consecutive bytes of each query.
        layout, slots = plgpu.Layout.TCGEN05_TMEM_NATIVE(1), pieces.shape[0]
        scale = work.gradient_scale()
        plgpu.barrier_arrive(barriers.d_query_read)

        @each_step(work)
        def _(step: Array) -> None:
            target = work.columns(work.column_results, step)["query"]
            plgpu.barrier_wait(barriers.d_query_ready)
            parts = [plgpu.async_load_tmem(product.at[:, x], layout=layout) for x in places]
            gpu_wait_for_tensor_memory("load")
            plgpu.barrier_arrive(barriers.d_query_read)
            for number, (part, place) in enumerate(zip(parts, places, strict=True)):
                piece = pieces.at[quotient_and_remainder(step * len(places) + number, slots)[1]]
                plgpu.wait_smem_to_gmem(slots - 1, wait_read_only=True)
                gpu_store_transposed(piece, part * scale, layout)
                plgpu.commit_smem()
                plgpu.copy_smem_to_gmem(piece, target.at[place], reduction_op="add")

        plgpu.wait_smem_to_gmem(0, wait_read_only=True)


def _barrier_for_both_warps() -> Any:
    return plgpu.Barrier(num_arrivals=2, num_barriers=1, orders_tensor_core=True)


def _loaded(pipeline: SmemPipeline, step: Array) -> Ref:
    """A step's one matrix, once it has arrived."""
    wait_to_multiply(pipeline.loaded.at[pipeline.slot(step)])
    [matrix] = pipeline.view(step).values()
    return matrix


def _add_product(total: Ref, factor: Ref, columns: SmemPipeline, turns: Turns, step: Array) -> None:
    """Adds ``factor @ columns`` to a sum, and waits until the factor may be overwritten."""
    matrix = _loaded(columns, step)
    wait_to_multiply(turns.factor_ready)
    plgpu.tcgen05_mma(total, factor, matrix, accumulate=step > 0)
    plgpu.tcgen05_commit_arrive(columns.freed.at[columns.slot(step)])
    plgpu.tcgen05_commit_arrive(turns.factor_read)
    wait_to_multiply(turns.factor_read)


def _packed(weights: Weights) -> Array:
    """What dS needs of the weights, in one register each: those that dropout drops are negated."""
    if weights.dropout_mask is None:
        return weights.times_cap_slope
    return lax.select(weights.dropout_mask, weights.times_cap_slope, -weights.times_cap_slope)


def _unpacked(packed: Array, dropout: bool) -> Weights:
    if not dropout:
        return Weights(packed, packed, None)
    return Weights(jnp.maximum(packed, 0.0), jnp.abs(packed), packed > 0)
