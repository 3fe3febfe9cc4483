"""The matmul and reduce-scatter: each tile of partial sums is stored straight into its home.

A home has a slot for each sender, and XLA then adds the slots in a fixed order. Adding by TMA
would give other bits on every run. It would also make every thread block wait for the homes to
clear their sums, which can deadlock beside a collective that holds some multiprocessors.
"""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from cais_jax.matmuls.nvlink import peers as waits
from cais_jax.matmuls.nvlink.gemm import MULTIPLIERS, Gemm, Scratch, Tile, specialise
from cais_jax.matmuls.nvlink.support import ROWS
from charm_jax._base.compat.mosaic import Ref


def matmul_reduce_scatter(gemm: Gemm, x: Array, w: Array, partial_dtype: DTypeLike) -> Array:
    """This device's rows of the sum of ``x @ w``, in float32."""
    shard = gemm.bands * ROWS
    slots = jax.ShapeDtypeStruct((gemm.peers.count * shard, gemm.features), partial_dtype)
    scratch = gemm.scratch(x.dtype, partial_dtype, exits=2)
    body = functools.partial(_kernel, gemm)
    [terms] = gemm.launch("matmul_reduce_scatter", body, [x, w], [slots], scratch)
    return terms.reshape(-1, shard, gemm.features).sum(0, dtype=jnp.float32)


def _kernel(gemm: Gemm, x: Ref, w: Ref, slots: Ref, scratch: Scratch) -> None:
    """Each device starts with the next one's rows and ends with its own, so the links are evenly
    loaded and the last tiles stay at home."""
    peers = gemm.peers
    landed = pl.get_global(plgpu.SemaphoreType.REGULAR) if peers.count > 1 else None

    def load(tile: Tile, turn: Array) -> None:
        gemm.load(scratch, turn, x, gemm.first_row(peers.rank(tile.visit + 1), tile.band), w, tile)

    def push(tile: Tile, turn: Array) -> None:
        def send(buffer: Ref, place: tuple[pl.Slice, pl.Slice]) -> None:
            for visit in range(peers.count):
                target = peers.memory(slots.at[place], visit + 1)
                copy = functools.partial(plgpu.copy_smem_to_gmem, buffer, target)
                pl.when(tile.visit == visit)(copy)

        row = (peers.rank() * gemm.bands + tile.band) * ROWS
        gemm.store(scratch, gemm.multiply(scratch, turn), row, tile, send)

    def multiply() -> None:
        gemm.each_tile(push)
        waits.await_stores()
        if landed is not None:
            for distance in range(1, peers.count):
                peers.signal(landed, distance)
            senders = (peers.count - 1) * gemm.blocks * MULTIPLIERS
            pl.when(lax.axis_index("warpgroup") == 0)(lambda: waits.await_peers(landed, senders))

    specialise(lambda: gemm.each_tile(load), multiply)
