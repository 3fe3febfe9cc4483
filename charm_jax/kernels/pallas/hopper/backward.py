"""Hopper's loop for dQ alone, or for dK and dV. It has no overlap within a warpgroup: one
consumer's arithmetic runs under the other's products."""

from collections.abc import Iterable

from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from charm_jax._base.compat.mosaic import Ref
from charm_jax.kernels.pallas import backward
from charm_jax.kernels.pallas.arrays import (
    slot_of,
)
from charm_jax.kernels.pallas.backward import K_OR_Q, V_OR_DO
from charm_jax.kernels.pallas.hopper.warp_specialization import (
    HopperKernel,
    Scratch,
    accumulator,
    wait_for_product,
)
from charm_jax.kernels.pallas.scores import ScoreBlock
from charm_jax.kernels.pallas.work_tile import WarpgroupTile


class Backward(backward.BackwardPass, HopperKernel):
    prefetches_earlier = True

    def compute(self, warpgroup_tile: WarpgroupTile, warpgroup: Array, scratch: Scratch) -> None:
        [pipeline] = scratch.pipelines

        def step(index: Array, sums: dict[str, Array], masked: bool) -> dict[str, Array]:
            # The barrier stops LLVM from keeping every wgmma's descriptor in registers.
            rows = slot_of(scratch.rows, lax.optimization_barrier(warpgroup))
            block = warpgroup_tile.score_block(index, rows, pipeline.wait(index))
            factors = _factors(block, masked, sums)

            def accumulate(refs: dict[str, Ref]) -> None:
                for name, ref in refs.items():
                    operand = backward.OPERAND_OF[name]
                    plgpu.wgmma(ref, factors[operand], block.columns[operand])

            sums = pl.run_state(accumulate)({name: plgpu.ACC.init(x) for name, x in sums.items()})
            pipeline.release(index)
            return sums

        plgpu.barrier_wait(scratch.rows_loaded.at[warpgroup])
        sums = warpgroup_tile.work.loop(step, 0, backward.initial_state(warpgroup_tile))
        backward.epilogue(warpgroup_tile, lax.optimization_barrier(sums))


def _factors(block: ScoreBlock, masked: bool, names: Iterable[str]) -> dict[str, Array]:
    operands = [operand for operand in (K_OR_Q, V_OR_DO) if operand in block.rows]

    def scoped(*products: Ref) -> dict[str, Array]:
        for product, operand in zip(products, operands, strict=True):
            plgpu.wgmma(product, block.rows[operand], block.columns[operand].transpose((1, 0)))

        def product_of(operand: str) -> Array:
            place = operands.index(operand)
            return wait_for_product(products[place], len(operands) - 1 - place)

        return backward.factors(block, product_of, masked, names)

    return pl.run_scoped(scoped, *(accumulator(block.shape) for _ in operands))
