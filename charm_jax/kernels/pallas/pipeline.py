"""The frame that the forward and backward kernels share.

A thread block keeps a block of one side's tokens, its rows, in shared memory. One warpgroup only
loads: it streams the other side's blocks, the columns, through rings of buffers by TMA. Each of
the other warpgroups computes on 64 of the rows.
"""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from charm_jax.kernels.interface import Rules
from charm_jax.kernels.pallas import work
from charm_jax.kernels.pallas.launch import Launch, quotient_and_remainder
from charm_jax.kernels.pallas.pending_compat import gpu_load, gpu_store
from charm_jax.kernels.pallas.scores import MATRIX, PER_ROW, Block, filled
from charm_jax.kernels.pallas.tuning import WARPGROUP_ROWS, Blocks

# Registers a thread of (a computing warpgroup, the loading one), by the number that compute.
# With one, every thread has the most that it can address anyway.
REGISTERS = {2: (240, 24), 3: (160, 32)}

# How much of an H100's 50 MB of L2 the columns of the heads in flight may fill.
CACHED_BYTES = 24 * 2**20

# Matrices are [B, tokens, heads, size] and vectors [B, heads, tokens]; B and heads may be 1.
Arrays = Mapping[str, Any]


class Inputs(NamedTuple):
    rows: Arrays
    columns: tuple[Arrays, ...]  # one ring each
    work: Any  # see `work.work_lists`
    slopes: Any  # [1, N]


class Ring(NamedTuple):
    """Step s of a stream lives in slot ``s % stages``."""

    buffers: Arrays
    loaded: Any  # completes when all of a slot's copies have landed
    freed: Any  # completes when every computing warpgroup has released the slot

    def slot(self, step: Any) -> Array:
        return quotient_and_remainder(step, self.loaded.shape[0])[1]

    def view(self, step: Any) -> dict[str, Any]:
        slot = self.slot(step)
        return {name: buffer.at[slot] for name, buffer in self.buffers.items()}

    def wait(self, step: Any) -> dict[str, Any]:
        plgpu.barrier_wait(self.loaded.at[self.slot(step)])
        return self.view(step)

    def release(self, step: Any) -> None:
        """Only once every wgmma that reads the slot has been waited for."""
        plgpu.barrier_arrive(self.freed.at[self.slot(step)])


class Scratch(NamedTuple):
    rows: Arrays
    rows_loaded: Any
    rings: tuple[Ring, ...]
    turns: Any


@dataclass(frozen=True)
class Warpgroup:
    """What a computing warpgroup has to work with."""

    sweep: "Sweep"
    index: Array
    vectors: Arrays  # of its rows, in registers
    results: Arrays  # its part of each, in global memory
    carried: frozenset[str]  # the results that already hold a value
    boundary_steps: Any  # the first so many steps need the mask
    steps: Any
    slope: Callable[[Any], Array] | None
    scratch: Scratch

    def wait_for_rows(self) -> None:
        plgpu.barrier_wait(self.scratch.rows_loaded.at[self.index])

    def block(self, step: Any, columns: Arrays) -> Block:
        # The barrier stops LLVM from keeping every wgmma's descriptor in registers between steps.
        index = lax.optimization_barrier(self.index)
        rows = {name: x.at[index] for name, x in self.scratch.rows.items()} | dict(self.vectors)
        slope = self.slope
        shape = (WARPGROUP_ROWS, self.sweep.blocks.columns)
        return Block(shape, self.sweep.rules, rows, columns, slope and (lambda: slope(step)))

    def loop(self, body: Callable[[Any, Any, bool], Any], start: int, state: Any) -> Any:
        """``state = body(step, state, masked)`` from ``start``, as two loops without a branch."""
        middle = start
        if self.boundary_steps is not None:
            middle = jnp.maximum(self.boundary_steps, start)
            state = lax.fori_loop(jnp.int32(start), middle, lambda i, x: body(i, x, True), state)
        bounds = (jnp.asarray(bound, jnp.int32) for bound in (middle, self.steps))
        return lax.fori_loop(*bounds, lambda i, x: body(i, x, False), state)

    def read(self, name: str) -> Array:
        ref = self.results[name]
        return gpu_load(ref, MATRIX if len(ref.shape) == 2 else PER_ROW)

    def write(self, name: str, value: Array) -> None:
        gpu_store(self.results[name], value)

    def add(self, name: str, matrix: Array) -> None:
        """Adds to a carried result, in strips: a wide matrix does not fit the registers twice."""
        if name not in self.carried:
            return self.write(name, matrix)
        for start in range(0, matrix.shape[1], 128):
            strip = matrix[:, start : start + 128]
            ref = self.results[name].at[:, pl.ds(start, strip.shape[1])]
            gpu_store(ref, gpu_load(ref, MATRIX) + strip)


class Task(NamedTuple):
    """One thread block's share of the work."""

    head: Array
    first_row: Array
    boundary_steps: Any
    steps: Any
    work: Any


@dataclass(frozen=True)
class Sweep:
    """A kernel with a thread block for each example, head of the results and block of rows.

    Where the columns have more heads than the results, a thread block visits each column block
    once for every head of its group. Where they have fewer, thread blocks share them.
    """

    name: str
    compute: Callable[[Warpgroup], None]  # called only when there is a step to take
    rules: Rules
    blocks: Blocks
    heads: int
    results: Mapping[str, tuple[int | None, float]]  # size (None: a vector), value if no work
    interpret: bool
    reads_carry_last: bool = False

    def __call__(self, inputs: Inputs, carry: Mapping[str, Array]) -> dict[str, Array]:
        batch, length = _a_matrix(inputs.rows).shape[:2]
        shapes = {
            name: (self.heads, length) if size is None else (length, self.heads, size)
            for name, (size, _) in self.results.items()
        }
        launch = Launch(
            self.name,
            lambda *arguments: self._body(frozenset(carry), *arguments),
            batch,
            self.heads * (length // self.blocks.rows),
            self.blocks.warpgroups + 1,
            shapes,
            self._scratch(inputs),
            self.interpret,
        )
        return launch(inputs, carry)

    def _scratch(self, inputs: Inputs) -> Scratch:
        warpgroups, stages = self.blocks.warpgroups, self.blocks.stages
        matrices = {name: x for name, x in inputs.rows.items() if x.ndim == 4}
        rings = tuple(
            Ring(
                _buffers(arrays, stages, self.blocks.columns),
                plgpu.Barrier(num_arrivals=len(arrays), num_barriers=stages),
                plgpu.Barrier(num_arrivals=warpgroups, num_barriers=stages),
            )
            for arrays in inputs.columns
        )
        return Scratch(
            _buffers(matrices, warpgroups, WARPGROUP_ROWS),
            plgpu.Barrier(num_arrivals=len(matrices), num_barriers=warpgroups),
            rings,
            plgpu.Barrier(num_barriers=warpgroups),
        )

    def _body(
        self,
        carried: frozenset[str],
        thread_block: Array,
        warpgroup: Array,
        inputs: Inputs,
        results: Arrays,
        scratch: Scratch,
    ) -> None:
        registers = REGISTERS.get(self.blocks.warpgroups)

        def compute() -> None:
            if registers:
                plgpu.set_max_registers(registers[0], action="increase")
            task = self._task(thread_block, inputs)
            self._compute(task, warpgroup, inputs, results, carried, scratch)

        def load() -> None:
            if registers:
                plgpu.set_max_registers(registers[1], action="decrease")
            task = self._task(thread_block, inputs)
            self._load(task, inputs, scratch)
            if self.reads_carry_last:
                self._prefetch(task, [results[name] for name in sorted(carried)])

        lax.cond(warpgroup < self.blocks.warpgroups, compute, load)

    def _task(self, thread_block: Array, inputs: Inputs) -> Task:
        """Heads go in sections whose columns fit in L2; within one, the longest lists first."""
        row_blocks = _a_matrix(inputs.rows).shape[0] // self.blocks.rows
        together = self._heads_in_section(inputs)
        section, within = quotient_and_remainder(thread_block, together * row_blocks)
        rank, head = quotient_and_remainder(within, together)
        head += section * together
        visits = self._visits(inputs)
        if inputs.work is None:
            column_blocks = _a_matrix(inputs.columns[0]).shape[0] // self.blocks.columns
            return Task(head, rank * self.blocks.rows, None, column_blocks * visits, None)
        entries = inputs.work.at[rank]
        return Task(
            head,
            entries[work.ROW_BLOCK] * self.blocks.rows,
            entries[work.BOUNDARY_COUNT] * visits,
            entries[work.TOTAL_COUNT] * visits,
            entries,
        )

    def _heads_in_section(self, inputs: Inputs) -> int:
        matrices = [x for arrays in inputs.columns for x in arrays.values() if len(x.shape) == 3]
        streamed = sum(2 * x.shape[0] * x.shape[1] * x.shape[2] for x in matrices)
        sharing = max(1, self.heads // matrices[0].shape[1])
        most = max(sharing, CACHED_BYTES * self.heads // streamed)
        return max(n for n in range(1, min(most, self.heads) + 1) if self.heads % n == 0)

    def _visits(self, inputs: Inputs) -> int:
        return max(1, _a_matrix(inputs.columns[0]).shape[1] // self.heads)

    def _step(self, task: Task, inputs: Inputs, step: Any) -> tuple[Array, Array, int]:
        """A step's place in the work list, and its head among so many."""
        visits = self._visits(inputs)
        entry, visit = quotient_and_remainder(step, visits)
        return entry, task.head * visits + visit, self.heads * visits

    def _load(self, task: Task, inputs: Inputs, scratch: Scratch) -> None:
        """Each ring runs one step behind the one before it, which is the order of their use."""

        def load(ring: int, step: Array) -> None:
            entry, head, heads = self._step(task, inputs, step)
            block = entry if task.work is None else task.work[work.COLUMN_BLOCKS + entry]
            tokens = pl.ds(block * self.blocks.columns, self.blocks.columns)
            arrays = inputs.columns[ring]
            sources = {name: _part(x, tokens, head, heads) for name, x in arrays.items()}
            _refill(scratch.rings[ring], step, sources)

        @pl.loop(jnp.int32(0), jnp.asarray(task.steps + len(scratch.rings) - 1, jnp.int32))
        def _(tick: Array) -> None:
            for ring in range(len(scratch.rings)):
                step = tick - ring
                pl.when((step >= 0) & (step < task.steps))(functools.partial(load, ring, step))

    def _prefetch(self, task: Task, results: list[Any]) -> None:
        """Brings the rows' results into L2 while the last few steps are computed."""
        tokens = pl.ds(task.first_row, self.blocks.rows)

        @pl.when(task.steps > 0)
        def _() -> None:
            for result in results:
                plgpu.async_prefetch(_part(result, tokens, task.head, self.heads))

    def _compute(
        self,
        task: Task,
        index: Array,
        inputs: Inputs,
        results: Arrays,
        carried: frozenset[str],
        scratch: Scratch,
    ) -> None:
        tokens = pl.ds(task.first_row + index * WARPGROUP_ROWS, WARPGROUP_ROWS)
        mine = {name: _part(x, tokens, task.head, self.heads) for name, x in results.items()}

        def slope(step: Any) -> Array:
            return inputs.slopes[self._step(task, inputs, step)[1]]

        def busy() -> None:
            rows = {}
            for name, array in inputs.rows.items():
                source = _part(array, tokens, task.head, self.heads)
                if name in scratch.rows:
                    buffer = scratch.rows[name].at[index]
                    plgpu.copy_gmem_to_smem(source, buffer, scratch.rows_loaded.at[index])
                else:
                    rows[name] = gpu_load(source, PER_ROW)
            slopes = None if inputs.slopes is None else slope
            self.compute(
                Warpgroup(
                    self, index, rows, mine, carried, task.boundary_steps, task.steps, slopes,
                    scratch,
                )
            )  # fmt: skip

        def idle() -> None:
            for name, (_, value) in self.results.items():
                if name not in carried:
                    gpu_store(mine[name], filled(mine[name].shape, value))

        if task.work is None:
            busy()
        else:
            lax.cond(task.steps > 0, busy, idle)


def _refill(ring: Ring, step: Array, sources: Arrays) -> None:
    slot = ring.slot(step)

    @pl.when(step >= ring.loaded.shape[0])
    def _() -> None:
        plgpu.barrier_wait(ring.freed.at[slot])
        # Vectors were read by ordinary loads, which only a proxy fence orders before a TMA write.
        if any(len(source.shape) == 1 for source in sources.values()):
            plgpu.commit_smem()

    for name, source in sources.items():
        plgpu.copy_gmem_to_smem(source, ring.buffers[name].at[slot], ring.loaded.at[slot])


def _part(ref: Any, tokens: Any, head: Array, heads: int) -> Any:
    """Some tokens of one head out of ``heads``, which share the array's heads evenly."""
    is_matrix = len(ref.shape) == 3
    own, _ = quotient_and_remainder(head, heads // ref.shape[1 if is_matrix else 0])
    return ref.at[tokens, own] if is_matrix else ref.at[own, tokens]


def _a_matrix(arrays: Arrays) -> Any:
    return max(arrays.values(), key=lambda x: len(x.shape))


def _buffers(arrays: Arrays, copies: int, tokens: int) -> dict[str, Any]:
    swizzled = (plgpu.TilingTransform((8, 64)), plgpu.SwizzleTransform(128))
    return {
        name: plgpu.SMEM((copies, tokens, x.shape[-1]), x.dtype, transforms=swizzled)
        if x.ndim == 4
        else plgpu.SMEM((copies, tokens), x.dtype)
        for name, x in arrays.items()
    }


def accumulator(shape: tuple[int, ...]) -> Any:
    return plgpu.ACC(shape, jnp.float32)


def finished(accumulator: Any, still_running: int) -> Array:
    """An accumulator's value, once only the last so many wgmmas are in flight.

    The barrier keeps the compiler from moving the value's uses above the wait.
    """
    return jax.lax.optimization_barrier(
        plgpu.wgmma_accumulator_load(accumulator, wait_n=still_running)
    )
