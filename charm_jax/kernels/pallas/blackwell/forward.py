"""Blackwell's forward loop.

The output stays in tensor memory, where rescaling it costs a load and a store. So a row keeps its
old maximum until its weights grow large, and a warp rescales only when one of its rows has moved.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from charm_jax._base.compat.mosaic import Ref, gpu_any_in_warp, gpu_wait_for_tensor_memory
from charm_jax.kernels.pallas import forward
from charm_jax.kernels.pallas.arrays import (
    Arrays,
)
from charm_jax.kernels.pallas.blackwell import warp_specialization
from charm_jax.kernels.pallas.blackwell.warp_specialization import (
    BlackwellKernel,
    Scratch,
    tmem_matrix,
)
from charm_jax.kernels.pallas.forward import SoftmaxState
from charm_jax.kernels.pallas.scores import ScoreBlock, broadcast
from charm_jax.kernels.pallas.tile_scheduler import Index
from charm_jax.kernels.pallas.work_tile import KernelInputs, WarpgroupTile

# By how many doublings weights may outgrow their row's maximum. In float16 they start from 2^12.
SLACK = {jnp.dtype(jnp.float16): 3.0, jnp.dtype(jnp.bfloat16): 8.0}
STRIP = 32  # channels that are rescaled at a time


class TensorMemory(NamedTuple):
    """The consumers' weights and outputs lie side by side."""

    scores: Ref
    weights: Ref
    outs: Ref


class Forward(BlackwellKernel, forward.ForwardPass):
    def tmem(self, inputs: KernelInputs) -> TensorMemory:
        warpgroups, width = self.consumer_warpgroups, self.blocks.columns
        size = self.results["out"].size
        assert size is not None
        return TensorMemory(
            tmem_matrix(width),
            tmem_matrix(warpgroups * width, inputs.rows["query"].dtype),
            tmem_matrix(warpgroups * size),
        )

    def _own(self, tmem_matrix: Ref, warpgroup: Index) -> Ref:
        width = tmem_matrix.shape[1] // self.consumer_warpgroups
        return tmem_matrix.at[:, pl.ds(warpgroup * width, width)]

    def multiply(self, scratch: Scratch, rows: Arrays, columns: Arrays) -> None:
        keys = columns["key"].transpose((1, 0))
        plgpu.tcgen05_mma(scratch.tmem.scores, rows["query"], keys, accumulate=False)

    def accumulate(self, scratch: Scratch, warpgroup: int, columns: Arrays, step: Array) -> None:
        _, weights, out = (self._own(x, warpgroup) for x in scratch.tmem)
        plgpu.tcgen05_mma(out, weights, columns["value"])

    def prepare_values(
        self, block: ScoreBlock, scratch: Scratch, step: Array, masked: bool
    ) -> None:
        """Runs in each step, before the weights multiply the values."""

    def compute(self, warpgroup_tile: WarpgroupTile, warpgroup: Array, scratch: Scratch) -> None:
        factors, out = (self._own(x, warpgroup) for x in scratch.tmem[1:])
        factors_read = scratch.barriers.factors_read.at[warpgroup]

        def rescale(correction: Array) -> None:
            for start in range(0, out.shape[1], STRIP):
                strip = out.at[:, pl.ds(start, STRIP)]
                scaled = self.load(strip) * broadcast(correction, strip.shape, 0, self.layout)
                gpu_wait_for_tensor_memory("load")
                plgpu.async_store_tmem(strip, scaled)

        def step(index: Array, softmax: SoftmaxState, masked: bool) -> SoftmaxState:
            block = warp_specialization.begin_step(warpgroup_tile, warpgroup, scratch, index)
            products = self.load(scratch.tmem.scores)
            warp_specialization.release_scores(scratch)
            products, slack = lax.optimization_barrier(products), SLACK[factors.dtype]
            softmax, correction, weights = forward.online_softmax(
                block, products, softmax, masked, slack
            )
            softmax, weights = lax.optimization_barrier((softmax, weights.astype(factors.dtype)))
            plgpu.barrier_wait(factors_read)
            plgpu.async_store_tmem(factors, weights)
            pl.when(gpu_any_in_warp(correction != 1, self.layout.reduce(1)))(
                lambda: rescale(correction)
            )
            self.prepare_values(block, scratch, index, masked)
            warp_specialization.end_step(warpgroup, scratch, index)
            return softmax

        plgpu.barrier_arrive(factors_read)  # There are no weights yet.
        for channels, strip in warp_specialization.channel_strips(
            warpgroup_tile, "out", len(warpgroup_tile.earlier)
        ):
            start, softmax = forward.initial_state(strip)
            plgpu.async_store_tmem(out.at[:, channels], start)
            plgpu.commit_tmem()  # Its barrier also keeps the next strip's loads from starting.
        softmax = warpgroup_tile.work.loop(step, 0, softmax)
        plgpu.barrier_wait(factors_read)
        for channels, strip in warp_specialization.channel_strips(warpgroup_tile, "out"):
            forward.epilogue(strip, self.load(out.at[:, channels]), softmax)
