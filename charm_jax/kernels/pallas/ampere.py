"""The kernels for Ampere and Ada: one warpgroup a thread block, which copies the next step's
columns by ``cp.async`` while it multiplies this step's by ``mma``."""

import abc
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import jax
from jax import Array
from jax.experimental import pallas as pl

from charm_jax._base.compat.mosaic import Ref, gpu_copy_async, gpu_mma, gpu_wait_for_copies
from charm_jax.kernels.pallas import backward, decoding, forward
from charm_jax.kernels.pallas.order import Index, quotient_and_remainder
from charm_jax.kernels.pallas.scores import Block, filled, spread
from charm_jax.kernels.pallas.sweep import (
    Arrays,
    Inputs,
    Share,
    State,
    Sweep,
    Task,
    buffers,
    by_rank,
    copy_of,
)


class Loop(Protocol):
    """Runs ``state = body(block, state, masked)`` for each of a task's blocks."""

    def __call__(self, body: Callable[[Block, State, bool], State], state: State) -> State: ...


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Flat:
    """A matrix ``[..., tokens, heads, size]`` stored with its heads side by side, since Mosaic
    GPU's ``cp.async`` takes a block only from the last two axes."""

    data: Any
    heads: int = field(metadata={"static": True})

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.data.shape[:-1], self.heads, self.data.shape[-1] // self.heads)

    @property
    def dtype(self) -> Any:
        return self.data.dtype

    @property
    def at(self) -> "Flat":
        return self

    def __getitem__(self, index: tuple[Any, Array]) -> Any:
        (tokens, head), size = index, self.shape[-1]
        return self.data.at[tokens, pl.ds(head * size, size)]


class Scratch(NamedTuple):
    rows: Arrays
    columns: Arrays  # two copies; the columns' vectors are read from global memory


class DoubleBuffered(Sweep):
    @abc.abstractmethod
    def compute(self, share: Share, loop: Loop) -> None: ...

    @property
    def computing_warpgroups(self) -> int:
        return 1

    def __call__(self, inputs: Inputs, earlier: Sequence[Mapping[str, Array]]) -> dict[str, Array]:
        def flatten(x: Array) -> Any:
            return Flat(x.reshape(*x.shape[:2], -1), x.shape[2]) if x.ndim == 4 else x

        return super().__call__(jax.tree.map(flatten, inputs), earlier)

    def scratch(self, inputs: Inputs) -> Scratch:
        return Scratch(
            buffers(by_rank(inputs.rows)[0], 1, self.blocks.rows),
            buffers(_columns(inputs)[0], 2, self.blocks.columns),
        )

    def run(self, task: Callable[[], Task], warpgroup: Array, scratch: Scratch) -> None:
        task().share(0, lambda share, rows: self._begin(share, rows, scratch))

    def _begin(self, share: Share, rows: Arrays, scratch: Scratch) -> None:
        task = share.task
        matrices, vectors = _columns(task.inputs)

        def slot(index: Index) -> dict[str, Ref]:
            return copy_of(scratch.columns, quotient_and_remainder(index, 2)[1])

        def fetch(index: Index) -> None:
            self._copy(task.columns(matrices, index), slot(index))

        def loop(body: Callable[[Block, State, bool], State], state: State) -> State:
            def step(index: Array, state: State, masked: bool) -> State:
                # Its barrier also tells that every warp is done with the slot to be refilled.
                gpu_wait_for_copies(self.interpret)
                pl.when(index + 1 < task.steps)(lambda: fetch(index + 1))
                columns = slot(index) | task.columns(vectors, index)
                return body(share.block(index, copy_of(scratch.rows, 0), columns), state, masked)

            return task.loop(step, 0, state)

        self._copy(rows, copy_of(scratch.rows, 0))
        fetch(0)
        self.compute(share, loop)

    def _copy(self, sources: Arrays, destinations: Arrays) -> None:
        for name, source in sources.items():
            gpu_copy_async(source, destinations[name], self.interpret)

    # Both products go in strips, since mma's operands pass through the registers.

    def product(self, block: Block, row: str, column: str) -> Array:
        total, left, right = filled(block.shape, 0.0), block.rows[row], block.columns[column]
        for start in range(0, left.shape[1], 64):
            strip = (slice(None), pl.ds(start, 64))
            transposed = right.at[strip].transpose((1, 0))
            total = gpu_mma(total, left.at[strip], transposed, self.interpret)
        return total

    def accumulate(self, total: Array, factor: Array, matrix: Ref) -> Array:
        for start in range(0, factor.shape[1], 16):
            strip = factor[:, start : start + 16]
            total = gpu_mma(total, strip, matrix.at[pl.ds(start, 16)], self.interpret)
        return total


def _columns(inputs: Inputs) -> tuple[dict[str, Ref], dict[str, Ref]]:
    return by_rank({name: x for arrays in inputs.columns for name, x in arrays.items()})


class Forward(forward.Softmaxes, DoubleBuffered):
    def prepare_boundary(self, block: Block) -> None:
        """Before the values of a block that needs the mask are multiplied."""

    def compute(self, share: Share, loop: Loop) -> None:
        dtype = share.task.inputs.rows["query"].dtype

        def step(
            block: Block, state: tuple[Array, forward.Softmax], masked: bool
        ) -> tuple[Array, forward.Softmax]:
            out, softmax = state
            products = self.product(block, "query", "key")
            softmax, decay, weights = forward.absorb(block, products, softmax, masked)
            out *= spread(decay, out.shape)
            if masked:
                self.prepare_boundary(block)
            return self.accumulate(out, weights.astype(dtype), block.columns["value"]), softmax

        forward.finish(share, *loop(step, forward.start(share)))


class Decoding(Forward):
    def prepare_boundary(self, block: Block) -> None:
        decoding.clear_unseen_values(block, block.columns["value"])


class Backward(backward.Sums, DoubleBuffered):
    def compute(self, share: Share, loop: Loop) -> None:
        def step(block: Block, sums: dict[str, Array], masked: bool) -> dict[str, Array]:
            factors = backward.factors(
                block, lambda side: self.product(block, side, side), masked, "value" in sums
            )
            return {
                name: self.accumulate(sums[name], factors[side], block.columns[side])
                for name, side in backward.SIDE.items()
                if name in sums
            }

        backward.finish(share, loop(step, backward.start(share)))
