"""Hopper's backward loop. One warpgroup's arithmetic runs under the other's products."""

from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from charm_jax._base.compat.mosaic import Ref
from charm_jax.kernels.pallas import backward
from charm_jax.kernels.pallas.hopper.pipeline import Pipeline, Scratch, accumulator, finished
from charm_jax.kernels.pallas.scores import Block
from charm_jax.kernels.pallas.sweep import Share, copy_of


class Backward(backward.Sums, Pipeline):
    reads_earlier_last = True

    def compute(self, share: Share, warpgroup: Array, scratch: Scratch) -> None:
        [ring] = scratch.rings

        def step(index: Array, sums: dict[str, Array], masked: bool) -> dict[str, Array]:
            # The barrier stops LLVM from keeping every wgmma's descriptor in registers.
            rows = copy_of(scratch.rows, lax.optimization_barrier(warpgroup))
            block = share.block(index, rows, ring.wait(index))
            factors = _factors(block, masked, with_weights="value" in sums)

            def accumulate(refs: dict[str, Ref]) -> None:
                for name, ref in refs.items():
                    side = backward.SIDE[name]
                    plgpu.wgmma(ref, factors[side], block.columns[side])

            sums = pl.run_state(accumulate)({name: plgpu.ACC.init(x) for name, x in sums.items()})
            ring.release(index)
            return sums

        plgpu.barrier_wait(scratch.rows_loaded.at[warpgroup])
        sums = share.task.loop(step, 0, backward.start(share))
        backward.finish(share, lax.optimization_barrier(sums))


def _factors(block: Block, masked: bool, with_weights: bool) -> dict[str, Array]:
    sides = [side for side in ("inner", "outer") if side in block.rows]

    def scoped(*products: Ref) -> dict[str, Array]:
        for product, side in zip(products, sides, strict=True):
            plgpu.wgmma(product, block.rows[side], block.columns[side].transpose((1, 0)))

        def product_of(side: str) -> Array:
            place = sides.index(side)
            return finished(products[place], len(sides) - 1 - place)

        return backward.factors(block, product_of, masked, with_weights)

    return pl.run_scoped(scoped, *(accumulator(block.shape) for _ in sides))
