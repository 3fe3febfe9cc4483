"""`Launch`: a kernel with its grid and evaluated index maps, which Pallas runs on one device."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, Ref
from jax.experimental import pallas as pl
from jax.experimental.pallas.tpu import PrefetchScalarGridSpec

from cais_jax.switch.operands import Operand, Remote, Spec, block_shape_of, evaluate, lines_in
from cais_jax.switch.rules import Event

# Every port's requests are a constant of the compiled program, at 24 bytes each.
MAX_REQUESTS = 1 << 24
MAX_THREAD_BLOCKS = 1 << 20


class Argument(NamedTuple):
    name: str
    spec: Spec
    array: jax.ShapeDtypeStruct


@dataclasses.dataclass(frozen=True, eq=False)
class Launch:
    """Each step of ``grid`` is a thread block. ``kernel`` takes a ref for each operand."""

    kernel: Callable[..., None]
    grid: tuple[int, ...]
    devices: int
    inputs: tuple[Operand, ...]
    outputs: tuple[Operand, ...]

    @classmethod
    def of(
        cls,
        kernel: Callable[..., None],
        grid: tuple[int, ...],
        devices: int,
        inputs: Sequence[Argument],
        outputs: Sequence[Argument],
        line_bytes: int,
    ) -> "Launch":
        _check_size(math.prod(grid), devices, (*inputs, *outputs), line_bytes)
        return cls(
            kernel,
            grid,
            devices,
            tuple(evaluate(*each, Event.LOAD, grid, devices) for each in inputs),
            tuple(evaluate(*each, Event.REDUCE, grid, devices) for each in outputs),
        )

    @property
    def steps(self) -> int:
        return math.prod(self.grid)

    @property
    def remote(self) -> list[Operand]:
        """The `Remote` operands: the inputs, and then the outputs."""
        return [operand for operand in (*self.inputs, *self.outputs) if operand.event is not None]

    @property
    def grouped(self) -> np.ndarray:
        """``[step]``: whether the thread blocks of that number form a group, for any operand."""
        return np.any([np.zeros(self.steps, bool), *(each.grouped for each in self.remote)], 0)

    def __call__(self, device: Array, inputs: Sequence[Array]) -> list[Array]:
        """Runs the grid on one device, in Pallas's interpreter, with no communication.

        A remote input has been loaded already, as ``[home, block number, *block]``. A remote output
        is returned unsummed, as ``[home, slot, *block]``, for the caller to send.
        """
        operands = (*self.inputs, *self.outputs)
        tables = [jnp.asarray(_table(operand), jnp.int32)[device] for operand in operands]
        specs = [self._spec(number, operand) for number, operand in enumerate(operands)]

        def thread_block(*refs: Ref) -> None:
            refs = refs[len(tables) :]
            for ref, operand in zip(refs, operands, strict=True):
                if operand.event == Event.REDUCE:
                    ref[...] = jnp.zeros(ref.shape, ref.dtype)
            self.kernel(*refs)

        shapes = [self.staged(operand) for operand in self.outputs]
        # Only this kind of grid lets index maps read arrays, and the interpreter takes it anywhere.
        count = len(self.inputs)
        grid = PrefetchScalarGridSpec(len(tables), self.grid, specs[:count], specs[count:])
        return pl.pallas_call(thread_block, shapes, grid_spec=grid, interpret=True)(
            *tables, *inputs
        )

    def _spec(self, number: int, operand: Operand) -> pl.BlockSpec:
        rank, sizes = len(self.grid), operand.block_shape

        def index_map(*arguments: Any) -> tuple[Array | int, ...]:
            step = 0
            for index, size in zip(arguments[:rank], self.grid, strict=True):
                step = step * size + index
            table = arguments[rank + number]
            if operand.event is None:
                return tuple(table[step, axis + 1] for axis in range(len(sizes)))
            return table[step, 0], table[step, 1], *(0,) * len(sizes)

        return pl.BlockSpec(sizes if operand.event is None else (None, None, *sizes), index_map)

    def staged(self, operand: Operand) -> jax.ShapeDtypeStruct:
        """The shape of the local buffer that stands in for an operand: see `__call__`."""
        if operand.event is None:
            return operand.array
        loads = operand.event == Event.LOAD
        places = math.prod(operand.block_counts) if loads else int(operand.slots.max()) + 1
        shape = (self.devices, places, *operand.block_sizes)
        return jax.ShapeDtypeStruct(shape, operand.array.dtype)


def _table(operand: Operand) -> np.ndarray:
    """``[device, step, :]``: the home, and then the block's place in what Pallas is given."""
    if operand.event is None:
        return np.concatenate([operand.homes[..., None], operand.indices], -1)
    places = operand.block_numbers if operand.event == Event.LOAD else operand.slots
    return np.stack([operand.homes, places], -1)


def _check_size(steps: int, devices: int, arguments: Sequence[Argument], line_bytes: int) -> None:
    lines = sum(
        lines_in(block_shape_of(*each), each.array, line_bytes)
        for each in arguments
        if isinstance(each.spec, Remote)
    )
    if (requests := lines * steps * (devices - 1)) > MAX_REQUESTS:
        raise ValueError(
            f"this kernel makes {requests:,} requests and the emulation takes {MAX_REQUESTS:,}; "
            f"raise line_bytes to {line_bytes * -(-requests // MAX_REQUESTS)} or more"
        )
    if steps * devices > MAX_THREAD_BLOCKS:
        raise ValueError(
            f"{devices} devices with {steps:,} steps each are more than the {MAX_THREAD_BLOCKS:,} "
            "thread blocks that the emulation takes; use larger blocks"
        )
