"""The frame that every kernel shares.

A thread block keeps a block of one side's tokens, its rows, in shared memory, while blocks of the
other side, the columns, stream past. An architecture adds how they are loaded and multiplied.
"""

import abc
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from charm_jax.compat import gpu_load, gpu_store
from charm_jax.kernels.interface import Rules
from charm_jax.kernels.pallas import work
from charm_jax.kernels.pallas.launch import Launch, quotient_and_remainder
from charm_jax.kernels.pallas.scores import MATRIX, PER_ROW, Block, filled
from charm_jax.kernels.pallas.tuning import Blocks

# How much of L2 (50 MB on an H100, 40 on an A100) the columns of the heads in flight may fill.
CACHED_BYTES = 24 * 2**20

# Matrices are [B, tokens, heads, size] and vectors [B, heads, tokens]; B and heads may be 1.
# Inside a kernel they have lost B.
Arrays = Mapping[str, Any]


class Inputs(NamedTuple):
    rows: Arrays
    columns: tuple[Arrays, ...]  # in groups that are needed together
    work: Any  # see `work.work_lists`
    slopes: Any  # [1, N]


class Result(NamedTuple):
    size: int | None  # of a matrix's heads; None for a vector
    empty: float  # its value for rows that see nothing


@dataclass(frozen=True)
class Sweep(abc.ABC):
    """A kernel with a thread block for each example, head of the results and block of rows.

    Where the columns have more heads than the results, a thread block visits each column block
    once for every head of its group. Where they have fewer, thread blocks share them.
    """

    name: str
    rules: Rules
    blocks: Blocks
    heads: int
    results: Mapping[str, Result]
    interpret: bool

    loading_warpgroups: ClassVar[int] = 0

    @property
    @abc.abstractmethod
    def computing_warpgroups(self) -> int: ...

    @abc.abstractmethod
    def scratch(self, inputs: Inputs) -> Any:
        """The types of the shared memory and the barriers."""

    @abc.abstractmethod
    def run(self, task: Callable[[], "Task"], warpgroup: Array, scratch: Any) -> None:
        """The kernel's body."""

    def __call__(self, inputs: Inputs, carry: Mapping[str, Array]) -> dict[str, Array]:
        batch, length = _a_matrix(inputs.rows).shape[:2]

        def body(block: Array, warpgroup: Array, refs: Inputs, out: Arrays, scratch: Any) -> None:
            self.run(lambda: self._task(block, refs, out, frozenset(carry)), warpgroup, scratch)

        shapes = {
            name: (self.heads, length) if size is None else (length, self.heads, size)
            for name, (size, _) in self.results.items()
        }
        launch = Launch(
            self.name,
            body,
            batch,
            self.heads * (length // self.blocks.rows),
            self.computing_warpgroups + self.loading_warpgroups,
            shapes,
            self.scratch(inputs),
            self.interpret,
        )
        return launch(inputs, carry)

    def _task(self, block: Array, inputs: Inputs, out: Arrays, carried: frozenset[str]) -> "Task":
        """Heads go in sections whose columns fit in L2; within one, the longest lists first."""
        row_blocks = _a_matrix(inputs.rows).shape[0] // self.blocks.rows
        columns, column_heads, _ = _a_matrix(inputs.columns[0]).shape
        together = self._heads_in_section(inputs)
        section, within = quotient_and_remainder(block, together * row_blocks)
        rank, head = quotient_and_remainder(within, together)
        visits = max(1, column_heads // self.heads)
        if inputs.work is None:
            row_block, boundary_steps, steps = rank, None, columns // self.blocks.columns * visits
        else:
            inputs = inputs._replace(work=inputs.work.at[rank])
            row_block = inputs.work[work.ROW_BLOCK]
            boundary_steps = inputs.work[work.BOUNDARY_COUNT] * visits
            steps = inputs.work[work.TOTAL_COUNT] * visits
        head, first_row = section * together + head, row_block * self.blocks.rows
        return Task(self, inputs, out, carried, head, first_row, visits, boundary_steps, steps)

    def _heads_in_section(self, inputs: Inputs) -> int:
        matrices = [x for arrays in inputs.columns for x in arrays.values() if len(x.shape) == 3]
        streamed = sum(2 * x.shape[0] * x.shape[1] * x.shape[2] for x in matrices)
        sharing = max(1, self.heads // matrices[0].shape[1])
        most = max(sharing, CACHED_BYTES * self.heads // streamed)
        return max(n for n in range(1, min(most, self.heads) + 1) if self.heads % n == 0)


@dataclass(frozen=True)
class Task:
    """One thread block's share of the work. Its refs are in global memory."""

    sweep: Sweep
    inputs: Inputs
    results: Arrays
    carried: frozenset[str]  # the results that already hold a value
    head: Array
    first_row: Array
    visits: int  # to each column block
    boundary_steps: Any  # the first so many steps need the mask; None if nothing is masked
    steps: Any

    def rows(self, arrays: Arrays, start: Any, count: int) -> dict[str, Any]:
        tokens = pl.ds(self.first_row + start, count)
        return {name: _part(x, tokens, self.head, self.sweep.heads) for name, x in arrays.items()}

    def columns(self, arrays: Arrays, step: Any) -> dict[str, Any]:
        entry, head = self._entry_and_head(step)
        lists, width = self.inputs.work, self.sweep.blocks.columns
        block = entry if lists is None else lists[work.COLUMN_BLOCKS + entry]
        tokens, heads = pl.ds(block * width, width), self.sweep.heads * self.visits
        return {name: _part(x, tokens, head, heads) for name, x in arrays.items()}

    def slope(self, step: Any) -> Array | None:
        slopes = self.inputs.slopes
        return None if slopes is None else slopes[self._entry_and_head(step)[1]]

    def _entry_and_head(self, step: Any) -> tuple[Array, Array]:
        entry, visit = quotient_and_remainder(step, self.visits)
        return entry, self.head * self.visits + visit

    def loop(self, body: Callable[[Any, Any, bool], Any], start: int, state: Any) -> Any:
        """``state = body(step, state, masked)`` from ``start``, as two loops without a branch."""
        first = middle = jnp.int32(start)
        if self.boundary_steps is not None:
            middle = jnp.maximum(self.boundary_steps, first)
            state = lax.fori_loop(first, middle, lambda i, x: body(i, x, True), state)
        return lax.fori_loop(middle, jnp.int32(self.steps), lambda i, x: body(i, x, False), state)

    def share(self, index: Any, compute: Callable[["Share", Arrays], None]) -> None:
        """Calls ``compute(a warpgroup's share, its rows' matrices)`` if there is a step to take."""
        height = self.sweep.blocks.rows // self.sweep.computing_warpgroups
        results = self.rows(self.results, index * height, height)

        def busy() -> None:
            matrices, vectors = by_rank(self.rows(self.inputs.rows, index * height, height))
            loaded = {name: gpu_load(x, PER_ROW) for name, x in vectors.items()}
            compute(Share(self, height, loaded, results), matrices)

        def idle() -> None:
            for name, ref in results.items():
                if name not in self.carried:
                    gpu_store(ref, filled(ref.shape, self.sweep.results[name].empty))

        if self.boundary_steps is None:
            busy()
        else:
            lax.cond(self.steps > 0, busy, idle)


@dataclass(frozen=True)
class Share:
    """One warpgroup's rows."""

    task: Task
    height: int
    vectors: Arrays  # in registers
    results: Arrays  # in global memory

    def block(self, step: Any, matrices: Arrays, columns: Arrays) -> Block:
        sweep = self.task.sweep
        shape, rows = (self.height, sweep.blocks.columns), {**matrices, **self.vectors}
        return Block(shape, sweep.rules, rows, columns, self.task.slope(step))

    def read(self, name: str) -> Array:
        ref = self.results[name]
        return gpu_load(ref, MATRIX if len(ref.shape) == 2 else PER_ROW)

    def write(self, name: str, value: Array) -> None:
        gpu_store(self.results[name], value)

    def add(self, name: str, matrix: Array) -> None:
        """Adds to a carried result, in strips: a wide matrix does not fit the registers twice."""
        if name not in self.task.carried:
            return self.write(name, matrix)
        for start in range(0, matrix.shape[1], 128):
            strip = matrix[:, start : start + 128]
            ref = self.results[name].at[:, pl.ds(start, strip.shape[1])]
            gpu_store(ref, gpu_load(ref, MATRIX) + strip)


def by_rank(arrays: Arrays) -> tuple[dict[str, Any], dict[str, Any]]:
    """The matrices and the vectors."""
    rank = len(_a_matrix(arrays).shape)
    matrices = {name: x for name, x in arrays.items() if len(x.shape) == rank}
    return matrices, {name: x for name, x in arrays.items() if name not in matrices}


def buffers(arrays: Arrays, copies: int, tokens: int) -> dict[str, Any]:
    """Shared memory for some tokens of one head of each array."""
    swizzled = (plgpu.TilingTransform((8, 64)), plgpu.SwizzleTransform(128))
    return {
        name: plgpu.SMEM((copies, tokens, x.shape[-1]), x.dtype, transforms=swizzled)
        if len(x.shape) == 4
        else plgpu.SMEM((copies, tokens), x.dtype)
        for name, x in arrays.items()
    }


def copy_of(arrays: Arrays, index: Any) -> dict[str, Any]:
    return {name: buffer.at[index] for name, buffer in arrays.items()}


def _part(ref: Any, tokens: Any, head: Array, heads: int) -> Any:
    """Some tokens of one head out of ``heads``, which share the array's heads evenly."""
    is_matrix = len(ref.shape) == 3
    own, _ = quotient_and_remainder(head, heads // ref.shape[1 if is_matrix else 0])
    return ref.at[tokens, own] if is_matrix else ref.at[own, tokens]


def _a_matrix(arrays: Arrays) -> Any:
    return max(arrays.values(), key=lambda x: len(x.shape))
