"""Blackwell's warp specialization. Each step passes through four stages, each on warps of its own.

1. Loading warps stream the columns into shared memory by TMA.
2. One warp issues the products of rows and columns: the *scores*, which are S and, backward, dP.
3. A consumer warpgroup for each 128 rows reads the scores into registers, and makes the left
   *factors* of the next products: P and, backward, dS.
4. One warp issues the products of the factors and the columns, which add to the *sums*: the output,
   or the gradients.

Scores, factors and sums lie apart in tensor memory. So the next scores are computed as soon as
these have been read, and nothing depends on the order in which the tensor cores finish.
`fused_in_place.py` lacks the room for that, and has stages of its own.
"""

import abc
import functools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from charm_jax._base.compat.mosaic import (
    Ref,
    gpu_proxy_fence,
    gpu_sync_warp,
    gpu_wait_for_tensor_memory,
)
from charm_jax.kernels.pallas.arrays import (
    Arrays,
    matrices_and_vectors,
    slot_of,
    smem_buffers,
)
from charm_jax.kernels.pallas.flash_kernel import FlashKernel
from charm_jax.kernels.pallas.scores import ScoreBlock
from charm_jax.kernels.pallas.smem_pipeline import SmemPipeline
from charm_jax.kernels.pallas.tile_scheduler import Index
from charm_jax.kernels.pallas.tuning import TENSOR_ROWS
from charm_jax.kernels.pallas.work_tile import KernelInputs, WarpgroupTile, WorkTile

# For each thread of (a consumer, the warpgroup that loads and multiplies), where there are three
# warpgroups. With two, every thread has the most that it can address anyway.
REGISTERS = 240, 24
MOST_CHANNELS = 128  # of a result that are in registers at a time


class Barriers(NamedTuple):
    """Between the stages. All but ``scores_read`` have a copy for each consumer."""

    scores_ready: Ref
    scores_read: Ref  # The scores are in registers.
    factors_ready: Ref  # The factors are stored.
    factors_read: Ref  # They have been multiplied.


class Scratch(NamedTuple):
    rows: Arrays  # with a slot for each consumer
    rows_loaded: Ref  # a barrier for each consumer
    pipelines: tuple[SmemPipeline, ...]  # of the columns' matrices, for the tensor cores
    vectors: SmemPipeline | None  # of the columns, which only the consumers read
    barriers: Any  # `Barriers`, unless a kernel has other stages
    tmem: Any


Role = Callable[[WorkTile, Scratch], None]  # one warp's whole work


class BlackwellKernel(FlashKernel):
    layout: ClassVar = plgpu.Layout.TCGEN05
    producer_warpgroups = 1
    prefetches_earlier: ClassVar[bool] = False
    vector_stages: ClassVar[int] = 4

    @abc.abstractmethod
    def tmem(self, inputs: KernelInputs) -> Any:
        """The types of the scores, the factors and the sums in tensor memory."""

    @abc.abstractmethod
    def multiply(self, scratch: Scratch, rows: Arrays, columns: Arrays) -> None:
        """Issues the products that give the scores."""

    @abc.abstractmethod
    def compute(self, warpgroup_tile: WarpgroupTile, warpgroup: Array, scratch: Scratch) -> None:
        """A consumer's loop. In each step it reads the scores, and stores the factors once the
        previous ones have been multiplied."""

    @abc.abstractmethod
    def accumulate(self, scratch: Scratch, warpgroup: int, columns: Arrays, step: Array) -> None:
        """Issues the products that add to a warpgroup's sums."""

    @property
    def consumer_warpgroups(self) -> int:
        return self.blocks.rows // TENSOR_ROWS

    def kept_rows(self, inputs: KernelInputs) -> Arrays:
        """The rows' matrices that stay in shared memory."""
        return matrices_and_vectors(inputs.rows)[0]

    def pipelines(self, inputs: KernelInputs) -> tuple[SmemPipeline, ...]:
        """The types of those for the columns' matrices: one for each group."""
        groups = map(matrices_and_vectors, inputs.columns)
        return tuple(self.pipeline(matrices, self.blocks.stages) for matrices, _ in groups)

    def pipeline(self, arrays: Arrays, stages: int, freed: Any = None) -> SmemPipeline:
        """By default, a slot is ``freed`` by one commit of the products that read it."""
        return SmemPipeline(
            smem_buffers(arrays, stages, self.blocks.columns),
            plgpu.Barrier(num_arrivals=len(arrays), num_barriers=stages),
            freed or tensor_core_barrier(stages),
        )

    def barriers(self) -> Any:
        each = tensor_core_barrier(self.consumer_warpgroups)
        return Barriers(each, tensor_core_barrier(), each, each)

    def scratch(self, inputs: KernelInputs) -> Scratch:
        warpgroups, rows, vectors = (
            self.consumer_warpgroups,
            self.kept_rows(inputs),
            _vectors(inputs),
        )
        freed = plgpu.Barrier(num_arrivals=warpgroups, num_barriers=self.vector_stages)
        return Scratch(
            smem_buffers(rows, warpgroups, TENSOR_ROWS),
            plgpu.Barrier(num_arrivals=len(rows), num_barriers=warpgroups) if rows else None,
            self.pipelines(inputs),
            self.pipeline(vectors, self.vector_stages, freed) if vectors else None,
            self.barriers(),
            self.tmem(inputs),
        )

    def run(self, get_work: Callable[[], WorkTile], warpgroup: Array, scratch: Scratch) -> None:
        register_bound = self.consumer_warpgroups + self.producer_warpgroups > 2

        def begin(warpgroup_tile: WarpgroupTile, matrices: Arrays) -> None:
            own = slot_of(scratch.rows, warpgroup)
            for name, buffer in own.items():
                plgpu.copy_gmem_to_smem(matrices[name], buffer, scratch.rows_loaded.at[warpgroup])
            epilogue_buffers = warpgroup_tile.reusable_buffers(own)
            self.compute(
                replace(warpgroup_tile, epilogue_buffers=epilogue_buffers), warpgroup, scratch
            )
            gpu_wait_for_tensor_memory("load")
            if epilogue_buffers:
                plgpu.wait_smem_to_gmem(0, wait_read_only=True)

        @pl.when(warpgroup < self.consumer_warpgroups)
        def _() -> None:
            if register_bound:
                plgpu.set_max_registers(REGISTERS[0], action="increase")
            get_work().run_warpgroup(warpgroup, begin)

        def start(role: Role) -> None:
            own = get_work()
            pl.when(own.steps > 0)(lambda: role(own, scratch))

        @pl.when(warpgroup == self.consumer_warpgroups)
        def _() -> None:
            if register_bound:
                plgpu.set_max_registers(REGISTERS[1], action="decrease")

            @plgpu.warp_map
            def _(warp: Array) -> None:
                roles = self._first_loader, *self.multiplying_roles(), self._second_loader
                for index, role in enumerate(roles):
                    pl.when(warp == index)(functools.partial(start, role))

    def _first_loader(self, work: WorkTile, scratch: Scratch) -> None:
        @each_step(work)
        def _(step: Array) -> None:
            self.load_first(work, scratch, step)
            if scratch.vectors:
                vectors = work.columns(_vectors(work.inputs), step)
                scratch.vectors.refill(step, vectors, gpu_proxy_fence)

        if self.prefetches_earlier:  # while the last few steps are computed
            work.prefetch_earlier()

    def _second_loader(self, work: WorkTile, scratch: Scratch) -> None:
        each_step(work)(functools.partial(self.load_rest, work, scratch))

    def load_first(self, work: WorkTile, scratch: Scratch, step: Array) -> None:
        """Loads a step's matrices of the first group of columns."""
        matrices, _ = matrices_and_vectors(work.inputs.columns[0])
        scratch.pipelines[0].refill(step, work.columns(matrices, step), None)

    def load_rest(self, work: WorkTile, scratch: Scratch, step: Array) -> None:
        """Loads the values on a warp of their own, so that the keys never wait for a slot of
        theirs."""
        for pipeline, arrays in zip(scratch.pipelines[1:], work.inputs.columns[1:], strict=True):
            pipeline.refill(step, work.columns(matrices_and_vectors(arrays)[0], step), None)

    def multiplying_roles(self) -> tuple[Role, Role]:
        return self.issue_scores, self.issue_sums

    # A warp's last commit must be one that somebody waits for, so slots are freed before the last
    # warpgroup is told.

    def issue_scores(self, work: WorkTile, scratch: Scratch) -> None:
        """The warpgroups take turns at one buffer of scores, which keeps them half a step apart."""
        pipeline, barriers, warpgroups = (
            scratch.pipelines[0],
            scratch.barriers,
            self.consumer_warpgroups,
        )
        plgpu.barrier_arrive(barriers.scores_read)
        for warpgroup in range(warpgroups):
            plgpu.barrier_wait(scratch.rows_loaded.at[warpgroup])

        @each_step(work)
        def _(step: Array) -> None:
            columns = pipeline.wait(step)
            for warpgroup in range(warpgroups):
                wait_to_multiply(barriers.scores_read)
                self.multiply(scratch, slot_of(scratch.rows, warpgroup), columns)
                if warpgroup == warpgroups - 1 and len(scratch.pipelines) > 1:
                    plgpu.tcgen05_commit_arrive(pipeline.freed.at[pipeline.slot(step)])
                plgpu.tcgen05_commit_arrive(barriers.scores_ready.at[warpgroup])

    def issue_sums(self, work: WorkTile, scratch: Scratch) -> None:
        pipeline, barriers, warpgroups = (
            scratch.pipelines[-1],
            scratch.barriers,
            self.consumer_warpgroups,
        )

        @each_step(work)
        def _(step: Array) -> None:
            columns = pipeline.wait(step)
            for warpgroup in range(warpgroups):
                wait_to_multiply(barriers.factors_ready.at[warpgroup])
                self.accumulate(scratch, warpgroup, columns, step)
                if warpgroup == warpgroups - 1:
                    plgpu.tcgen05_commit_arrive(pipeline.freed.at[pipeline.slot(step)])
                plgpu.tcgen05_commit_arrive(barriers.factors_read.at[warpgroup])

    def write_without_steps(self, warpgroup_tile: WarpgroupTile) -> None:
        for name in matrices_and_vectors(warpgroup_tile.results)[0]:
            for _, strip in channel_strips(warpgroup_tile, name):
                super().write_without_steps(strip)  # type: ignore[safe-super]

    def load(self, tmem_matrix: Ref) -> Array:
        return plgpu.async_load_tmem(tmem_matrix, layout=self.layout)


def wait_to_multiply(barrier: Ref) -> None:
    """One lane issues the products. LLVM would give it a wait of its own, and it could then set
    off the barrier's next phase before the other lanes have seen this one."""
    plgpu.barrier_wait(barrier)
    gpu_sync_warp()


def begin_step(
    warpgroup_tile: WarpgroupTile, warpgroup: Array, scratch: Scratch, step: Index
) -> ScoreBlock:
    """Waits for a step's vectors and scores."""
    vectors = scratch.vectors.wait(step) if scratch.vectors else {}
    plgpu.barrier_wait(scratch.barriers.scores_ready.at[warpgroup])
    return warpgroup_tile.score_block(step, {}, vectors)


def release_scores(scratch: Scratch) -> None:
    gpu_wait_for_tensor_memory("load")
    plgpu.barrier_arrive(scratch.barriers.scores_read)


def end_step(warpgroup: Array, scratch: Scratch, step: Index) -> None:
    """Tells the warp that multiplies the factors that they are stored."""
    gpu_wait_for_tensor_memory("store")
    plgpu.barrier_arrive(scratch.barriers.factors_ready.at[warpgroup])
    if scratch.vectors:
        scratch.vectors.release(step)


def channel_strips(
    warpgroup_tile: WarpgroupTile, name: str, copies: int = 1
) -> Iterator[tuple[slice | pl.Slice, WarpgroupTile]]:
    """Cuts a result into strips of channels, narrow enough that ``copies`` of one fit the
    registers. Gives each strip's channels and a tile for it. The last tile also has the vectors to
    write."""
    size = warpgroup_tile.results[name].shape[1]

    def strip(arrays: Arrays, channels: slice | pl.Slice, vectors: bool = True) -> dict[str, Ref]:
        own = {name: arrays[name].at[:, channels]} if name in arrays else {}
        return own | {key: x for key, x in arrays.items() if vectors and len(x.shape) == 1}

    width = size if copies * size <= MOST_CHANNELS else 64
    for start in range(0, size, width):
        channels = pl.ds(start, width)
        yield (
            channels,
            replace(
                warpgroup_tile,
                results=strip(warpgroup_tile.results, channels, vectors=start + width == size),
                earlier=[strip(arrays, channels) for arrays in warpgroup_tile.earlier],
                epilogue_buffers=warpgroup_tile.epilogue_buffers
                if width == size
                else {},  # TMA can't take a part of one
            ),
        )


def each_step(work: WorkTile) -> Callable[[Callable[[Array], None]], None]:
    """A decorator that runs its function for each step."""
    return pl.loop(jnp.int32(0), jnp.int32(work.steps))


def tmem_matrix(columns: int, dtype: DTypeLike = jnp.float32) -> Any:
    packed = jnp.dtype(dtype).itemsize == 2 or None
    return plgpu.TMEM((TENSOR_ROWS, columns), dtype, packed=packed)


def tensor_core_barrier(copies: int = 1) -> Any:
    """A barrier for one arrival, which orders the tensor cores' work too."""
    return plgpu.Barrier(num_barriers=copies, orders_tensor_core=True)


def _vectors(inputs: KernelInputs) -> dict[str, Ref]:
    return {
        name: x for arrays in inputs.columns for name, x in matrices_and_vectors(arrays)[1].items()
    }
