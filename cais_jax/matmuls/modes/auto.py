"""``mode="auto"``: ``overlap`` for each step in which a cost model says that it gains.

Overlap hides the transfers, but pays for smaller matmuls, more launches and more passes over
memory. The model weighs the two at the rates of the GPU's topology preset. Where it sees no gain,
and on a CPU, the step runs as in ``barrier``.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from cais_jax._base.dtypes import accumulator, common
from cais_jax.matmuls.local import GatherOperands, ScatterOperands
from cais_jax.matmuls.modes.barrier import BarrierMode
from cais_jax.matmuls.modes.interface import Implementation, StepResults
from cais_jax.matmuls.modes.overlap import OverlapMode
from cais_jax.matmuls.options import Arrays, MatmulOptions
from charm_jax.cluster.topology import Topology
from charm_jax.sharding import meshes

# A matmul runs in waves of one block on each SM, with whichever of these blocks wastes least.
SMS = 132
BLOCKS = ((128, 256), (256, 128), (128, 192), (128, 128), (64, 128))


class Times(NamedTuple):
    """A step's modelled seconds in each of the two modes."""

    barrier: float
    overlap: float


class AutoMode(Implementation):
    def step(
        self, options: MatmulOptions, scatter: ScatterOperands | None, gather: GatherOperands | None
    ) -> StepResults:
        mode = OverlapMode() if _overlap_gains(options, scatter, gather) else BarrierMode()
        return mode.step(options, scatter, gather)

    def scatter_beside(
        self, options: MatmulOptions, scatter: ScatterOperands, work: Callable[[Arrays], Arrays]
    ) -> tuple[Array, Arrays]:
        rates = _rates()
        if rates is not None and _gains(scatter_beside_times(rates, options, scatter)):
            return OverlapMode().scatter_beside(options, scatter, work)
        return super().scatter_beside(options, scatter, work)

    def concatenates_weights(self, gathered_rows: int, depth: int) -> bool:
        """Only where the copy of the weights is no larger than their products."""
        return gathered_rows >= depth

    def splits_all_reduce(self, options: MatmulOptions, scatter: ScatterOperands) -> bool:
        return _overlap_gains(options, scatter, None)


def _overlap_gains(
    options: MatmulOptions, scatter: ScatterOperands | None, gather: GatherOperands | None
) -> bool:
    rates = _rates()
    return rates is not None and _gains(step_times(rates, options, scatter, gather))


def step_times(
    rates: Topology,
    options: MatmulOptions,
    scatter: ScatterOperands | None,
    gather: GatherOperands | None,
) -> Times:
    """Models `Implementation.step`.

    Besides its tiles, ``overlap`` pays to add up the partial sums and to copy each tile into place.
    """
    devices = options.devices
    whole = tile = 0.0
    sent: list[int] = []  # Bytes to one peer, for the scatter and for the gather.
    added = placed = 0
    strided = False
    if scatter:
        rows = _rows(scatter.xs[0]) // devices
        whole += _matmuls(rates, rows * devices, scatter.ws)
        tile += _matmuls(rates, rows, scatter.ws)
        sent.append(_term_bytes(options, scatter))
        added = (devices + 1) * sent[-1]
        strided = _strided(options, scatter.xs[0])
    if gather:
        rows = _rows(gather.shard)
        whole += _matmuls(rates, rows * devices, gather.ws)
        tile += _matmuls(rates, rows, gather.ws)
        sent.append(gather.shard.size * gather.shard.dtype.itemsize)
        widths = (w.shape[1] * d.itemsize for w, d in zip(gather.ws, gather.dtypes, strict=True))
        strided = _strided(options, gather.shard)
        placed = 2 * (rows * sum(widths) + gather.keep * sent[-1])
    turn = tile + placed / rates.memory_rate
    return Times(
        whole + sum(_collective(rates, devices, size, strided) for size in sent),
        (devices - 1) * _together(rates, turn, _transfer(rates, sum(sent)))
        + turn
        + added / rates.memory_rate,
    )


def scatter_beside_times(
    rates: Topology, options: MatmulOptions, scatter: ScatterOperands
) -> Times:
    """Models `Implementation.scatter_beside`, whose other work is as large as the matmul.

    Here ``overlap`` tiles nothing, and pays only to add up the partial sums.
    """
    devices, term = options.devices, _term_bytes(options, scatter)
    matmul = _matmuls(rates, _rows(scatter.xs[0]), scatter.ws)
    transfer = _transfer(rates, (devices - 1) * term)
    added = (devices + 1) * term / rates.memory_rate + rates.launch_seconds
    collective = _collective(rates, devices, term, _strided(options, scatter.xs[0]))
    return Times(2 * matmul + collective, matmul + _together(rates, matmul, transfer) + added)


def _rates() -> Topology | None:
    """The rates of the mesh's GPUs, or None on a CPU, where transfers can't overlap compute."""
    chip = meshes.chip_of(jax.sharding.get_abstract_mesh(), [])
    return Topology.from_nodes([0], chip.kind, chip.memory) if chip.is_gpu else None


def _gains(times: Times) -> bool:
    return times.overlap < times.barrier


def _rows(x: Array) -> int:
    return math.prod(x.shape[:-1])


def _term_bytes(options: MatmulOptions, scatter: ScatterOperands) -> int:
    """The bytes of the partial sum that goes to one peer."""
    dtype = options.partial_dtype or accumulator(common(*scatter.xs, *scatter.ws))
    rows = _rows(scatter.xs[0]) // options.devices
    return rows * scatter.ws[0].shape[1] * jnp.dtype(dtype).itemsize


def _matmuls(rates: Topology, rows: int, ws: Arrays) -> float:
    seconds = 0.0
    for w in ws:
        (depth, columns), size = w.shape, w.dtype.itemsize
        padded = min(
            math.ceil(math.ceil(rows / m) * math.ceil(columns / n) / SMS) * SMS * m * n
            for m, n in BLOCKS
        )
        # The rate is that of 16-bit operands, and halves as they double.
        arithmetic = padded * depth * max(size, 2) / rates.forward_flops
        memory = (rows * (depth + columns) + w.size) * size / rates.memory_rate
        seconds += max(arithmetic, memory) + rates.launch_seconds
    return seconds


def _strided(options: MatmulOptions, x: Array) -> bool:
    return math.prod(x.shape[: options.axis]) > 1


def _collective(rates: Topology, devices: int, shard: int, strided: bool) -> float:
    """The time of XLA's collective, which transposes unless it works along the outermost axis."""
    copied = 2 * (devices + 1) * shard * strided
    return _transfer(rates, (devices - 1) * shard) + copied / rates.memory_rate


def _transfer(rates: Topology, size: int) -> float:
    return rates.inside_latency + size / rates.inside_rate if size else 0.0


def _together(rates: Topology, compute: float, transfer: float) -> float:
    """The time of compute and a transfer that overlap, and so slow each other."""
    return max(compute, transfer) + rates.interference * min(compute, transfer)
