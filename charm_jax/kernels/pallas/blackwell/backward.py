"""Blackwell's backward loop. The products are its limit, so one warpgroup computes."""

from typing import Any, NamedTuple

from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from charm_jax._base.compat.mosaic import Ref
from charm_jax.kernels.pallas import backward
from charm_jax.kernels.pallas.arrays import (
    Arrays,
)
from charm_jax.kernels.pallas.backward import K_OR_Q, V_OR_DO
from charm_jax.kernels.pallas.blackwell import warp_specialization
from charm_jax.kernels.pallas.blackwell.warp_specialization import (
    BlackwellKernel,
    Scratch,
    tmem_matrix,
)
from charm_jax.kernels.pallas.work_tile import KernelInputs, WarpgroupTile

STRIP = 64  # columns that are in registers at a time


class TensorMemory(NamedTuple):
    scores: dict[str, Ref]  # by operand: S and dP
    factors: dict[str, Ref]  # by operand: dS and P
    sums: dict[str, Ref]  # by gradient
    exchange: Any = ()


class Backward(BlackwellKernel, backward.BackwardPass):
    prefetches_earlier = True

    def tmem(self, inputs: KernelInputs) -> TensorMemory:
        width, dtype = self.blocks.columns, inputs.rows[K_OR_Q].dtype
        sizes = {name: x.size for name, x in self.results.items() if x.size and not x.of_columns}
        return TensorMemory(
            {
                operand: tmem_matrix(width)
                for operand in (K_OR_Q, V_OR_DO)
                if operand in inputs.rows
            },
            {backward.OPERAND_OF[name]: tmem_matrix(width, dtype) for name in sizes},
            {name: tmem_matrix(size) for name, size in sizes.items()},
        )

    def multiply(self, scratch: Scratch, rows: Arrays, columns: Arrays) -> None:
        for operand, scores in scratch.tmem.scores.items():
            plgpu.tcgen05_mma(
                scores, rows[operand], columns[operand].transpose((1, 0)), accumulate=False
            )

    def accumulate(self, scratch: Scratch, warpgroup: int, columns: Arrays, step: Array) -> None:
        for name, total in scratch.tmem.sums.items():
            operand = backward.OPERAND_OF[name]
            factor = self.factor(scratch.tmem, operand)
            plgpu.tcgen05_mma(total, factor, columns[operand], accumulate=step > 0)

    def factor(self, tmem: TensorMemory, operand: str) -> Ref:
        return tmem.factors[operand]

    def store(
        self, tmem: TensorMemory, columns: slice | pl.Slice, factors: dict[str, Array]
    ) -> None:
        for operand, buffer in tmem.factors.items():
            plgpu.async_store_tmem(buffer.at[:, columns], factors[operand])

    def compute(self, warpgroup_tile: WarpgroupTile, warpgroup: Array, scratch: Scratch) -> None:
        tmem, factors_read = scratch.tmem, scratch.barriers.factors_read.at[0]

        def step(index: Array, _: None, masked: bool) -> None:
            block = warp_specialization.begin_step(warpgroup_tile, warpgroup, scratch, index)
            strips = block.strips(STRIP)
            for place, strip in enumerate(strips):
                columns = pl.ds(place * STRIP, STRIP)
                scores = {
                    operand: self.load(x.at[:, columns]) for operand, x in tmem.scores.items()
                }
                if strip is strips[-1]:
                    warp_specialization.release_scores(scratch)
                scores = lax.optimization_barrier(scores)
                factors = backward.factors(strip, scores.__getitem__, masked, tmem.sums)
                if strip is strips[0]:
                    factors = lax.optimization_barrier(factors)
                    plgpu.barrier_wait(factors_read)
                self.store(tmem, columns, factors)
            warp_specialization.end_step(warpgroup, scratch, index)

        plgpu.barrier_arrive(factors_read)  # There are no factors yet.
        warpgroup_tile.work.loop(step, 0, None)
        plgpu.barrier_wait(factors_read)
        self.write_sums(warpgroup_tile, tmem.sums)

    def write_sums(self, warpgroup_tile: WarpgroupTile, sums: Arrays) -> None:
        for name, total in sums.items():
            for channels, strip in warp_specialization.channel_strips(warpgroup_tile, name):
                backward.epilogue(strip, {name: self.load(total.at[:, channels])})
