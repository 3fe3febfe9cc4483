"""The tiled matmul inside both kernels.

There is at most one thread block for each multiprocessor, and the result's tiles are dealt to them
in turn. In each, one warpgroup loads by TMA, and two multiply half of a tile's rows each. A fourth
would not fit the registers beside tiles 256 wide.
"""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from cais_jax.matmuls.nvlink.peers import Peers
from cais_jax.matmuls.nvlink.support import DEPTH, ROWS
from charm_jax._base import compat
from charm_jax._base.compat.mosaic import Ref, gpu_kernel, gpu_store_swizzled
from charm_jax.kernels.pallas.arrays import swizzled
from charm_jax.kernels.pallas.tile_scheduler import quotient_and_remainder

HALF, MOST_COLUMNS = ROWS // 2, 256
STAGES = 4
MULTIPLIERS = LOADER = 2  # The warpgroups that multiply come first.
MULTIPLIER_REGISTERS, LOADER_REGISTERS = 232, 40

Scratch = Mapping[str, Ref]


class Tile(NamedTuple):
    visit: Array  # Homes are visited in turn, and this counts them.
    band: Array  # Of `ROWS` rows, among that home's.
    column: Array


@dataclass(frozen=True)
class Gemm:
    """``[groups, devices, rows, depth] @ [depth, features]``, with the first three axes as one.

    ``rows`` is a multiple of `ROWS`, and the two widths of `DEPTH`. The last tile of a band may
    reach past ``features``, where TMA reads zeros and writes nothing.
    """

    peers: Peers
    groups: int
    rows: int
    depth: int
    features: int
    multiprocessors: int

    @property
    def bands(self) -> int:
        return self.groups * self.rows // ROWS

    @property
    def steps(self) -> int:
        return self.depth // DEPTH

    @property
    def columns(self) -> int:
        return min(self.features, MOST_COLUMNS)

    @property
    def across(self) -> int:
        return math.ceil(self.features / self.columns)

    @property
    def tiles(self) -> int:
        return self.peers.count * self.bands * self.across

    @property
    def blocks(self) -> int:
        return min(self.multiprocessors, self.tiles)

    def first_row(self, home: Array, band: Array) -> Array:
        """Where a band begins in an array that has every home's rows."""
        group, band = quotient_and_remainder(band, self.rows // ROWS)
        return (group * self.peers.count + home) * self.rows + band * ROWS

    def deal(self, count: int, body: Callable[[Array, Array], None]) -> None:
        """Runs ``body(item, turn)`` on this thread block's share of so many items."""
        block = lax.axis_index("block")
        turns, _ = quotient_and_remainder(count - block + self.blocks - 1, self.blocks)
        pl.loop(jnp.int32(0), turns)(lambda turn: body(block + turn * self.blocks, turn))

    def each_tile(self, body: Callable[[Tile, Array], None]) -> None:
        """A home's tiles go down each column, so that a wave shares few of the weights."""

        def run(number: Array, turn: Array) -> None:
            visit, rest = quotient_and_remainder(number, self.bands * self.across)
            column, band = quotient_and_remainder(rest, self.bands)
            body(Tile(visit, band, column), turn)

        self.deal(self.tiles, run)

    def scratch(self, dtype: DTypeLike, result_dtype: DTypeLike, exits: int) -> dict[str, Any]:
        """The pipeline, and for each multiplier so many buffers through which results leave."""
        piece = 128 // jnp.dtype(result_dtype).itemsize
        return {
            "left": swizzled((STAGES, ROWS, DEPTH), dtype),
            "right": swizzled((STAGES, DEPTH, self.columns), dtype),
            "exits": swizzled((MULTIPLIERS, exits, HALF, piece), result_dtype),
            "loaded": plgpu.Barrier(num_arrivals=2, num_barriers=STAGES),
            "freed": plgpu.Barrier(num_arrivals=MULTIPLIERS, num_barriers=STAGES),
        }

    def load(self, scratch: Scratch, turn: Array, x: Ref, row: Array, w: Ref, tile: Tile) -> None:
        """Streams the band of ``x`` that begins at ``row``, and the tile's columns of ``w``."""
        rows, columns = pl.ds(row, ROWS), pl.ds(tile.column * self.columns, self.columns)

        @pl.loop(jnp.int32(0), jnp.int32(self.steps))
        def _(step: Array) -> None:
            lap, slot = quotient_and_remainder(turn * self.steps + step, STAGES)
            pl.when(lap > 0)(lambda: plgpu.barrier_wait(scratch["freed"].at[slot]))
            depth, loaded = pl.ds(step * DEPTH, DEPTH), scratch["loaded"].at[slot]
            plgpu.copy_gmem_to_smem(x.at[rows, depth], scratch["left"].at[slot], loaded)
            plgpu.copy_gmem_to_smem(w.at[depth, columns], scratch["right"].at[slot], loaded)

    def multiply(self, scratch: Scratch, turn: Array) -> Array:
        """This warpgroup's half of a tile. A slot is freed while the next product runs."""
        half = pl.ds(lax.axis_index("warpgroup") * HALF, HALF)

        def slot_of(step: Array | int) -> Array:
            return quotient_and_remainder(turn * self.steps + step, STAGES)[1]

        def free(step: Array | int) -> None:
            plgpu.barrier_arrive(scratch["freed"].at[slot_of(step)])

        def accumulate(total: Ref) -> Array:
            @pl.loop(jnp.int32(0), jnp.int32(self.steps))
            def _(step: Array) -> None:
                slot = slot_of(step)
                plgpu.barrier_wait(scratch["loaded"].at[slot])
                plgpu.wgmma(total, scratch["left"].at[slot, half], scratch["right"].at[slot])
                plgpu.wgmma_wait(1)
                pl.when(step > 0)(lambda: free(step - 1))

            return total[...]

        product = pl.run_scoped(accumulate, plgpu.ACC((HALF, self.columns), jnp.float32))
        free(self.steps - 1)
        return product

    def store(
        self,
        scratch: Scratch,
        product: Array,
        row: Array,
        tile: Tile,
        send: Callable[[Ref, tuple[pl.Slice, pl.Slice]], None],
    ) -> None:
        """Hands half a tile to ``send(buffer, its rows and columns in the result)``, in pieces."""
        warpgroup = lax.axis_index("warpgroup")
        exits, rows = scratch["exits"].at[warpgroup], pl.ds(row + warpgroup * HALF, HALF)
        count, _, width = exits.shape
        product, pieces = product.astype(exits.dtype), self.columns // width
        count = math.gcd(count, pieces)  # The next tile starts with the first buffer again.
        for piece in range(pieces):
            buffer, start = exits.at[piece % count], piece * width
            plgpu.wait_smem_to_gmem(count - 1, wait_read_only=True)
            gpu_store_swizzled(buffer, product[:, start : start + width])
            plgpu.commit_smem()
            send(buffer, (rows, pl.ds(tile.column * self.columns + start, width)))

    def launch(
        self,
        name: str,
        body: Callable[..., None],
        operands: Sequence[Array],
        results: Sequence[jax.ShapeDtypeStruct],
        scratch: Mapping[str, Any],
    ) -> list[Array]:
        """Runs ``body(*operands, *results, scratch)`` on every warpgroup."""
        mesh = plgpu.Mesh(
            grid=(self.blocks,),
            grid_names=("block",),
            num_threads=MULTIPLIERS + 1,
            thread_name="warpgroup",
            kernel_name=name,
        )

        def kernel(*refs: Ref) -> None:
            pl.run_scoped(functools.partial(body, *refs), scratch, collective_axes="warpgroup")

        # Pallas's own rule for `vmap` would add thread blocks, which could wait forever.
        @jax.custom_jvp
        @jax.custom_batching.sequential_vmap
        def call(*operands: Array) -> list[Array]:
            how = plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Lane)
            options: dict[str, Any] = {"name": name, "compiler_params": how}
            found = gpu_kernel(kernel, mesh, operands, results, {}, False, **options)
            return compat.vary(list(found), compat.varying_axes(operands))

        call.defjvp(_refuse_derivative)
        return call(*operands)


def specialise(load: Callable[[], None], multiply: Callable[[], None]) -> None:
    """Gives each warpgroup its role and its share of the registers."""
    warpgroup = lax.axis_index("warpgroup")

    @pl.when(warpgroup == LOADER)
    def _() -> None:
        plgpu.set_max_registers(LOADER_REGISTERS, action="decrease")
        load()

    @pl.when(warpgroup < LOADER)
    def _() -> None:
        plgpu.set_max_registers(MULTIPLIER_REGISTERS, action="increase")
        multiply()


def _refuse_derivative(*_: object) -> Any:
    raise NotImplementedError("mode='nvlink' has no second derivatives; use mode='auto'")
