"""Evaluates a kernel's index maps, to list the block that each device touches at each grid step."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import pallas as pl

from cais_jax.switch.rules import Event
from charm_jax._base.checks import whole_number

BlockShape = tuple[int | None, ...]


@dataclasses.dataclass(frozen=True)
class Remote:
    """A ``pl.BlockSpec`` for a block that may be on another device, its home.

    As an input it is ``ld.cais`` of that block of the home's operand. As an output it is
    ``red.cais``: the block starts at zero at every step, and is then added into the home's result.

    Attributes:
        block_shape: A size for each axis, or None for a size of one that the kernel doesn't see.
        index_map: ``(device, *grid) -> (home, *block indices)``.
    """

    block_shape: Sequence[int | None]
    index_map: Callable[..., Any]

    def __post_init__(self) -> None:
        if not isinstance(self.block_shape, Sequence) or not callable(self.index_map):
            raise TypeError(
                "Remote takes a block's shape and then its index map, as in "
                "Remote((128, 64), lambda device, i, j: (i, j, 0))"
            )
        object.__setattr__(self, "block_shape", tuple(self.block_shape))


Spec = Remote | pl.BlockSpec


@dataclasses.dataclass(frozen=True, eq=False)
class Operand:
    """One input or output of a kernel, with its index map evaluated for every device and step.

    A remote array is laid out at its home block after block, and each block starts on a new line.

    Attributes:
        event: `Event.LOAD` or `Event.REDUCE` for a `Remote` operand, and None for a local one.
        homes: ``[device, step]``: the device that holds the block.
        indices: ``[device, step, axis]``: the block's indices in that device's array.
    """

    name: str
    array: jax.ShapeDtypeStruct
    block_shape: BlockShape
    event: Event | None
    homes: np.ndarray
    indices: np.ndarray

    @property
    def block_sizes(self) -> tuple[int, ...]:
        return tuple(size or 1 for size in self.block_shape)

    @property
    def block_counts(self) -> tuple[int, ...]:
        """The blocks along each axis."""
        return tuple(
            -(-n // size) for n, size in zip(self.array.shape, self.block_sizes, strict=True)
        )

    @functools.cached_property
    def block_numbers(self) -> np.ndarray:
        """``[device, step]``: the block's row-major index in its home's array."""
        return _row_major(self.indices, self.block_counts)

    @functools.cached_property
    def grouped(self) -> np.ndarray:
        """``[step]``: whether the address is the same on every device, which makes a group."""
        return ((self.homes == self.homes[0]) & (self.block_numbers == self.block_numbers[0])).all(
            0
        )

    @functools.cached_property
    def crosses_switch(self) -> np.ndarray:
        """``[device, step]``: whether the block is another device's, and so crosses the switch."""
        return self.homes != np.arange(len(self.homes))[:, None]

    @functools.cached_property
    def slots(self) -> np.ndarray:
        """``[device, step]``: how many earlier steps of this device had the same home.

        That is the block's place in the buffer of what this device sends to that home.
        """
        slots = np.zeros_like(self.homes)
        for home in range(len(self.homes)):
            slots += np.where(self.homes == home, (self.homes == home).cumsum(1) - 1, 0)
        return slots

    def block_lines(self, line_bytes: int) -> int:
        return lines_in(self.block_shape, self.array, line_bytes)

    def lines(self, line_bytes: int) -> np.ndarray:
        """``[device, step]``: the lines touched, which are fewer where the array ends."""
        sizes = np.array(self.block_sizes, np.int64)
        extent = np.minimum(sizes, np.array(self.array.shape, np.int64) - self.indices * sizes)
        return (
            _row_major(extent - 1, self.block_sizes) * self.array.dtype.itemsize // line_bytes + 1
        )


def lines_in(block_shape: BlockShape, array: jax.ShapeDtypeStruct, line_bytes: int) -> int:
    return -(-math.prod(size or 1 for size in block_shape) * array.dtype.itemsize // line_bytes)


def _row_major(indices: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    return indices @ np.array([math.prod(shape[i + 1 :]) for i in range(len(shape))], np.int64)


def block_shape_of(name: str, spec: Spec, array: jax.ShapeDtypeStruct) -> BlockShape:
    if not isinstance(spec, Spec):
        raise TypeError(f"{name} is {spec!r}; give a pl.BlockSpec or a cais_jax.Remote")
    sizes = array.shape if spec.block_shape is None else spec.block_shape
    if len(sizes) != array.ndim:
        raise ValueError(
            f"{name} has blocks of {tuple(sizes)} but its array is {array.shape} on each device; "
            f"give a size for each of its {array.ndim} axes"
        )
    plain = (size.block_size if isinstance(size, pl.Blocked) else size for size in sizes)
    return tuple(
        None
        if size is None or isinstance(size, pl.Squeezed)
        else whole_number(f"a size in the block of {name}", size)
        for size in plain
    )


def evaluate(
    name: str,
    spec: Spec,
    array: jax.ShapeDtypeStruct,
    event: Event,
    grid: tuple[int, ...],
    devices: int,
) -> Operand:
    """Runs the index map for every device and step, and checks where it points."""
    remote, block_shape = isinstance(spec, Remote), block_shape_of(name, spec, array)
    if remote and array.dtype.kind == "c":
        raise ValueError("the switch carries no complex numbers; send real and imaginary parts")
    points = list(itertools.product(*(np.arange(n, dtype=np.int32) for n in (devices, *grid))))
    index_map = spec.index_map or (lambda *_: (0,) * array.ndim)
    table = _tabulate(name, index_map, points, array.ndim, remote)
    table = table.reshape(devices, math.prod(grid), remote + array.ndim)
    homes = table[..., 0] if remote else np.indices(table.shape[:2])[0]
    indices = table[..., remote:]
    operand = Operand(name, array, block_shape, event if remote else None, homes, indices)

    def first(wrong: np.ndarray | np.bool_) -> tuple[str, tuple[int, ...]]:
        device, *step = map(int, points[wrong.argmax()])
        found = tuple(table.reshape(len(points), -1)[wrong.argmax()].tolist())
        return f"on device {device} at step {tuple(step)}, the index map of {name}", found

    if (wrong := (homes < 0) | (homes >= devices)).any():
        where, (home, *_) = first(wrong)
        raise ValueError(
            f"{where} gives the home {home}, but the axis has {devices} devices; "
            f"return a home from 0 to {devices - 1} first, perhaps with % {devices}"
        )
    if (
        wrong := ((indices < 0) | (indices >= np.array(operand.block_counts, np.int64))).any(-1)
    ).any():
        where, found = first(wrong)
        raise ValueError(
            f"{where} gives the block {found[remote:]}, but one device's {array.shape} array has "
            f"{operand.block_counts} blocks of {block_shape}; count in blocks, from 0 on each "
            "device, or shrink the grid"
        )
    return operand


def _tabulate(
    name: str,
    index_map: Callable[..., Any],
    points: Sequence[tuple[np.int32, ...]],
    rank: int,
    remote: bool,
) -> np.ndarray:
    arguments = ", ".join(["device", *"ijklmnopqr"[: len(points[0]) - 1]])
    form = f"lambda {arguments}: ({'home, then ' * remote}{rank} block indices)"
    try:
        # An index map may call jax.numpy, which must then run at once and on no mesh.
        no_mesh = jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ()))
        with jax.ensure_compile_time_eval(), no_mesh:
            rows = [index_map(*point) for point in points]
            table = np.array([row if isinstance(row, Sequence) else (row,) for row in rows])
    except jax.errors.JAXTypeError as error:
        raise ValueError(
            f"the index map of {name} reads a traced value, but requests are listed while tracing; "
            "use only its arguments and constants"
        ) from error
    except TypeError as error:
        raise TypeError(f"the index map of {name} failed ({error}); write it {form}") from error
    if table.shape[1:] != (remote + rank,) or (table.size and table.dtype.kind not in "iu"):
        returned = tuple(table[0].tolist())
        raise ValueError(f"the index map of {name} returns {returned}; give whole numbers: {form}")
    return table.astype(np.int64)
