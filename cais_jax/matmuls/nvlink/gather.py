"""The all-gather and matmul: each device pulls its peers' rows while it multiplies.

In every thread block one warp, the *courier*, copies a share of each peer's rows into the gathered
array. Tiles are computed in the same order, from this device's own rows on. Pushing the rows would
make every thread block wait for a peer's, which can deadlock beside a collective that holds some
multiprocessors.
"""

import functools

import jax
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from cais_jax.matmuls.nvlink import peers as waits
from cais_jax.matmuls.nvlink.gemm import Gemm, Scratch, Tile, specialise
from cais_jax.matmuls.nvlink.support import DEPTH, ROWS
from charm_jax._base.compat.mosaic import Ref
from charm_jax.kernels.pallas.arrays import swizzled
from charm_jax.kernels.pallas.tile_scheduler import quotient_and_remainder


def all_gather_matmul(gemm: Gemm, x: Array, w: Array, dtype: DTypeLike) -> tuple[Array, Array]:
    """The gathered rows' product with ``w``, and those rows."""
    rows, scratch = gemm.peers.count * len(x), gemm.scratch(x.dtype, dtype, exits=1)
    results = [jax.ShapeDtypeStruct((rows, gemm.features), dtype)]
    if gemm.peers.count == 1:
        alone = functools.partial(_alone, gemm)
        return gemm.launch("matmul", alone, [x, w], results, scratch)[0], x
    results.append(jax.ShapeDtypeStruct((rows, gemm.depth), x.dtype))
    scratch |= {"parcel": swizzled((ROWS, DEPTH), x.dtype), "fetched": plgpu.Barrier()}
    body = functools.partial(_kernel, gemm)
    product, gathered = gemm.launch("all_gather_matmul", body, [x, w], results, scratch)
    return product, gathered


def _alone(gemm: Gemm, x: Ref, w: Ref, out: Ref, scratch: Scratch) -> None:
    def load(tile: Tile, turn: Array) -> None:
        gemm.load(scratch, turn, x, tile.band * ROWS, w, tile)

    specialise(lambda: gemm.each_tile(load), lambda: _multiply(gemm, out, scratch))


def _kernel(gemm: Gemm, x: Ref, w: Ref, out: Ref, gathered: Ref, scratch: Scratch) -> None:
    peers = gemm.peers
    # Each visit has a counter of its own. With one for all, a fast thread block's second signal
    # would stand in for a slow one's first.
    arrived = pl.get_global(plgpu.SemaphoreType.REGULAR((peers.count,)))
    read_by_peers = arrived.at[0]  # The first visit, to this device's rows, awaits nothing.

    def carry(distance: int, parcel: Array, _: Array) -> None:
        band, step = quotient_and_remainder(parcel, gemm.steps)
        columns = pl.ds(step * DEPTH, DEPTH)
        source = peers.memory(x.at[pl.ds(band * ROWS, ROWS), columns], distance)
        rows = pl.ds(gemm.first_row(peers.rank(distance), band), ROWS)
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)
        plgpu.copy_gmem_to_smem(source, scratch["parcel"], scratch["fetched"])
        plgpu.barrier_wait(scratch["fetched"])
        plgpu.copy_smem_to_gmem(scratch["parcel"], gathered.at[rows, columns])

    def courier() -> None:
        for distance in (*range(1, peers.count), 0):  # No tile waits for this device's own.
            gemm.deal(gemm.bands * gemm.steps, functools.partial(carry, distance))
            waits.await_stores()
            if distance:
                plgpu.semaphore_signal(arrived.at[distance], memory_scope="gpu")
                peers.signal(read_by_peers, distance)
        waits.await_peers(read_by_peers, (peers.count - 1) * gemm.blocks)

    def load(tile: Tile, turn: Array) -> None:
        def of_a_peer() -> None:
            waits.await_own_blocks(arrived.at[tile.visit], gemm.blocks)
            row = gemm.first_row(peers.rank(tile.visit), tile.band)
            gemm.load(scratch, turn, gathered, row, w, tile)

        own = functools.partial(gemm.load, scratch, turn, x, tile.band * ROWS, w, tile)
        lax.cond(tile.visit == 0, own, of_a_peer)

    def load_and_carry() -> None:
        @plgpu.warp_map
        def _(warp: Array) -> None:
            pl.when(warp == 0)(lambda: gemm.each_tile(load))
            pl.when(warp == 1)(courier)

    specialise(load_and_carry, lambda: _multiply(gemm, out, scratch))


def _multiply(gemm: Gemm, out: Ref, scratch: Scratch) -> None:
    def send(buffer: Ref, place: tuple[pl.Slice, pl.Slice]) -> None:
        plgpu.copy_smem_to_gmem(buffer, out.at[place])

    def one(tile: Tile, turn: Array) -> None:
        row = gemm.first_row(gemm.peers.rank(tile.visit), tile.band)
        gemm.store(scratch, gemm.multiply(scratch, turn), row, tile, send)

    gemm.each_tile(one)
    plgpu.wait_smem_to_gmem(0, wait_read_only=True)
