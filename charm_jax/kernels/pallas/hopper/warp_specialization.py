"""Hopper's warp specialization. One warpgroup, the producer, only streams the columns into shared
memory by TMA. Each of the others is a consumer, which computes 64 of the rows."""

import abc
import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from charm_jax._base.compat.mosaic import Ref
from charm_jax.kernels.pallas.arrays import (
    Arrays,
    matrices_and_vectors,
    slot_of,
    smem_buffers,
)
from charm_jax.kernels.pallas.flash_kernel import FlashKernel
from charm_jax.kernels.pallas.smem_pipeline import SmemPipeline
from charm_jax.kernels.pallas.tuning import WARPGROUP_ROWS
from charm_jax.kernels.pallas.work_tile import KernelInputs, WarpgroupTile, WorkTile

# Registers for each thread of (a consumer, the producer), by the number of consumers.
# With one, every thread has the most that it can address anyway.
REGISTERS = {2: (240, 24), 3: (160, 32)}


class Scratch(NamedTuple):
    """A thread block's shared memory and barriers."""

    rows: Arrays  # a slot for each consumer
    rows_loaded: Ref  # a barrier for each consumer
    pipelines: tuple[SmemPipeline, ...]  # one for each group of the columns
    turns: Ref  # a barrier for each consumer, by which they take turns on the tensor cores
    exchange: Any  # see `HopperKernel.exchange`


class HopperKernel(FlashKernel):
    producer_warpgroups = 1
    reads_past_ends = True
    prefetches_earlier: ClassVar[bool] = False  # for a kernel that reads earlier results last

    @abc.abstractmethod
    def compute(self, warpgroup_tile: WarpgroupTile, warpgroup: Array, scratch: Scratch) -> None:
        """A consumer's main loop and epilogue. It must wait for ``scratch.rows_loaded``, and wait
        for and release every step of every pipeline."""

    @property
    def consumer_warpgroups(self) -> int:
        return self.blocks.rows // WARPGROUP_ROWS

    def scratch(self, inputs: KernelInputs) -> Scratch:
        warpgroups, stages = self.consumer_warpgroups, self.blocks.stages
        matrices, _ = matrices_and_vectors(inputs.rows)
        pipelines = tuple(
            SmemPipeline(
                smem_buffers(arrays, stages, self.blocks.columns),
                plgpu.Barrier(num_arrivals=len(arrays), num_barriers=stages),
                plgpu.Barrier(num_arrivals=warpgroups, num_barriers=stages),
            )
            for arrays in inputs.columns
        )
        return Scratch(
            smem_buffers(matrices, warpgroups, WARPGROUP_ROWS),
            plgpu.Barrier(num_arrivals=len(matrices), num_barriers=warpgroups),
            pipelines,
            plgpu.Barrier(num_barriers=warpgroups),
            self.exchange(inputs),
        )

    def exchange(self, inputs: KernelInputs) -> Any:
        """Any more scratch, through which the consumers work together."""
        return ()

    def run(self, get_work: Callable[[], WorkTile], warpgroup: Array, scratch: Scratch) -> None:
        registers = REGISTERS.get(self.consumer_warpgroups)

        def begin(warpgroup_tile: WarpgroupTile, matrices: Arrays) -> None:
            for name, source in matrices.items():
                buffer = scratch.rows[name].at[warpgroup]
                plgpu.copy_gmem_to_smem(source, buffer, scratch.rows_loaded.at[warpgroup])
            epilogue_buffers = (
                {}
                if self.interpret
                else warpgroup_tile.reusable_buffers(slot_of(scratch.rows, warpgroup))
            )
            self.compute(
                replace(warpgroup_tile, epilogue_buffers=epilogue_buffers), warpgroup, scratch
            )
            if epilogue_buffers:
                plgpu.wait_smem_to_gmem(0, wait_read_only=True)

        def consume() -> None:
            if registers:
                plgpu.set_max_registers(registers[0], action="increase")
            get_work().run_warpgroup(warpgroup, begin)

        def produce() -> None:
            if registers:
                plgpu.set_max_registers(registers[1], action="decrease")
            work = get_work()
            self.load_columns(work, scratch.pipelines)
            if self.prefetches_earlier:  # while the last few steps are computed
                pl.when(work.steps > 0)(work.prefetch_earlier)

        lax.cond(warpgroup < self.consumer_warpgroups, consume, produce)

    def load_columns(self, work: WorkTile, pipelines: tuple[SmemPipeline, ...]) -> None:
        """The producer's loop. Each pipeline is filled one step behind the one before it, which is
        the order in which they are used: the keys of step s + 1, then the values of step s."""

        def refill(group: int, step: Array) -> None:
            sources = work.columns(work.inputs.columns[group], step)
            _, vectors = matrices_and_vectors(sources)  # Consumers read those by plain loads.
            pipelines[group].refill(step, sources, plgpu.commit_smem if vectors else None)

        @pl.loop(jnp.int32(0), jnp.int32(work.steps + len(pipelines) - 1))
        def _(tick: Array) -> None:
            for group in range(len(pipelines)):
                step = tick - group
                pl.when((step >= 0) & (step < work.steps))(functools.partial(refill, group, step))


def accumulator(shape: tuple[int, int]) -> Any:
    return plgpu.ACC(shape, jnp.float32)


def wait_for_product(accumulator: Ref, still_running: int) -> Array:
    """An accumulator's value, once only the last so many wgmmas are in flight.

    The barrier keeps the compiler from moving the value's uses above the wait.
    """
    return lax.optimization_barrier(plgpu.wgmma_accumulator_load(accumulator, wait_n=still_running))
