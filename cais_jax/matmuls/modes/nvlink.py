"""``mode="nvlink"``: one Pallas kernel for each matmul and its collective, on Hopper GPUs.

The kernels, in `nvlink/`, take one pair of matrices of whole tiles. Here several weights are
joined, leading axes become rows, and sizes are padded.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
from jax import Array, lax

from cais_jax._base.dtypes import common
from cais_jax.matmuls.local import GatherOperands, ScatterOperands
from cais_jax.matmuls.modes.barrier import BarrierMode
from cais_jax.matmuls.modes.interface import Implementation, StepResults
from cais_jax.matmuls.nvlink import support
from cais_jax.matmuls.nvlink.support import DEPTH, ROWS
from cais_jax.matmuls.options import Arrays, MatmulOptions
from charm_jax.kernels.pallas.operands import pad_axis

if TYPE_CHECKING:
    from cais_jax.matmuls.nvlink.gemm import Gemm


class NvlinkMode(Implementation):
    def check(
        self, options: MatmulOptions, operands: Sequence[Array], results: Sequence[jnp.dtype]
    ) -> None:
        support.check(options, operands, results)

    def step(
        self, options: MatmulOptions, scatter: ScatterOperands | None, gather: GatherOperands | None
    ) -> StepResults:
        operands = [*(itertools.chain(*scatter) if scatter else ())]
        operands += [gather.shard, *gather.ws] if gather else []
        if any(x.size == 0 for x in operands):
            return BarrierMode().step(options, scatter, gather)
        total = _scatter(options, scatter) if scatter else None
        return total, _gather(options, gather) if gather else ()

    def concatenates_weights(self, gathered_rows: int, depth: int) -> bool:
        return True


@dataclass(frozen=True)
class _Rows:
    """Turns an array's leading axes into the kernels' rows, and back.

    The axes before the gathered one count *groups*, each with rows of every home. If those fill
    whole tiles, this is a reshape. Otherwise each home's rows are brought together and padded.
    """

    shape: tuple[int, ...]  # The leading axes of one device's shard.
    axis: int

    @property
    def _given(self) -> tuple[int, int]:
        return math.prod(self.shape[: self.axis]), math.prod(self.shape[self.axis :])

    @property
    def groups_and_rows(self) -> tuple[int, int]:
        groups, rows = self._given
        return (groups, rows) if rows % ROWS == 0 else (1, math.ceil(groups * rows / ROWS) * ROWS)

    def pack(self, x: Array) -> Array:
        (groups, rows), width = self._given, x.shape[-1]
        if rows % ROWS:
            x = x.reshape(groups, -1, rows, width).swapaxes(0, 1).reshape(-1, groups * rows, width)
            x = pad_axis(x, 1, ROWS)
        return pad_axis(x.reshape(-1, width), 1, DEPTH)

    def unpack(self, x: Array, width: int) -> Array:
        (groups, rows), x = self._given, x[:, :width]
        if rows % ROWS:
            x = x.reshape(-1, self.groups_and_rows[1], width)[:, : groups * rows]
            x = x.reshape(-1, groups, rows, width).swapaxes(0, 1)
        return x.reshape(*self.shape[: self.axis], -1, *self.shape[self.axis + 1 :], width)


def _scatter(options: MatmulOptions, operands: ScatterOperands) -> Array:
    from cais_jax.matmuls.nvlink.scatter import matmul_reduce_scatter

    w = jnp.concatenate(operands.ws)
    # Only a cotangent can be wider than the weights: that of a result in float32.
    x = jnp.concatenate([x.astype(w.dtype) for x in operands.xs], -1)
    shape = list(x.shape[:-1])
    shape[options.axis] //= options.devices
    rows = _Rows(tuple(shape), options.axis)
    gemm, padded = _gemm(options, rows, w)
    total = matmul_reduce_scatter(gemm, rows.pack(x), padded, options.partial_dtype or jnp.float32)
    return rows.unpack(total, w.shape[1])


def _gather(options: MatmulOptions, operands: GatherOperands) -> Arrays:
    from cais_jax.matmuls.nvlink.gather import all_gather_matmul

    w, rows = jnp.concatenate(operands.ws, 1), _Rows(operands.shard.shape[:-1], options.axis)
    gemm, padded = _gemm(options, rows, w)
    x = rows.pack(operands.shard.astype(w.dtype))
    wide, gathered = all_gather_matmul(gemm, x, padded, common(*operands.dtypes))
    wide = rows.unpack(wide, w.shape[1])
    parts = lax.split(wide, [each.shape[1] for each in operands.ws], wide.ndim - 1)
    products = tuple(x.astype(dtype) for x, dtype in zip(parts, operands.dtypes, strict=True))
    return (*products, rows.unpack(gathered, len(w))) if operands.keep else products


def _gemm(options: MatmulOptions, rows: _Rows, w: Array) -> tuple["Gemm", Array]:
    """The kernel's sizes, and the weight padded to them. Mosaic GPU is imported on first use."""
    from cais_jax.matmuls.nvlink.gemm import Gemm
    from cais_jax.matmuls.nvlink.peers import Peers

    w = pad_axis(pad_axis(w, 0, DEPTH), 1, DEPTH)
    peers = Peers(options.axis_name, options.devices)
    multiprocessors = support.multiprocessors(jax.sharding.get_abstract_mesh())
    assert multiprocessors
    return Gemm(peers, *rows.groups_and_rows, len(w), w.shape[1], multiprocessors), w
