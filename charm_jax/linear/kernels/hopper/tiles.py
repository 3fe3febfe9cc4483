"""What the kernels share: their arrays' layouts, and one warpgroup's copies and products.

An array is laid out in one of three ways. Inside a kernel the batch axis is gone.

- *By token*, as the caller's are: ``[B, T, heads, 128]``.
- *By chunk*, transposed: ``[B, N * chunks, the state's columns, 64 or 128]``, for updates and
  states. A product's left operand may stay in registers, so a scan holds its state transposed.
- A *vector*: ``[B, N, T]`` in float32.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from charm_jax._base.compat.mosaic import (
    Ref,
    gpu_accumulate,
    gpu_load,
    gpu_store_swizzled,
)
from charm_jax.kernels.pallas.arrays import swizzled
from charm_jax.kernels.pallas.launch import Launch
from charm_jax.kernels.pallas.scores import MATRIX, broadcast, keep_where
from charm_jax.kernels.pallas.tile_scheduler import (
    Index,
    TileIndex,
    TileScheduler,
    quotient_and_remainder,
)
from charm_jax.linear.kernels.interface import CHUNK

SIZE = 128  # Of a head's keys, and of its values.
DTYPE = jnp.bfloat16
SQUARE = CHUNK, CHUNK
HALVES = pl.ds(0, CHUNK), pl.ds(CHUNK, CHUNK)  # Of a head: a product has only 64 rows.

Refs = Mapping[str, Ref]
Operands = tuple[Array | Ref, Ref]


@dataclass(frozen=True)
class Sizes:
    batch: int
    chunks: int
    heads: int  # The values'.

    @classmethod
    def of(cls, vector: Array) -> "Sizes":
        batch, heads, tokens = vector.shape
        return cls(batch, tokens // CHUNK, heads)

    def by_token(self, heads: int | None = None) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((self.chunks * CHUNK, heads or self.heads, SIZE), DTYPE)

    def by_chunk(self, rows: int, columns: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((self.heads * self.chunks, rows, columns), DTYPE)

    def vector(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((self.heads, self.chunks * CHUNK), jnp.float32)


@dataclass(frozen=True)
class Chunk:
    """Finds one chunk of one value head in arrays of each layout."""

    sizes: Sizes
    head: Index
    index: Index

    @property
    def tokens(self) -> pl.Slice:
        return pl.ds(self.index * CHUNK, CHUNK)

    def by_token(self, ref: Ref) -> Ref:
        own, _ = quotient_and_remainder(self.head, self.sizes.heads // ref.shape[1])
        return ref.at[self.tokens, own]

    def by_chunk(self, ref: Ref) -> Ref:
        return ref.at[self.head * self.sizes.chunks + self.index]

    def vector(self, ref: Ref) -> Ref:
        return ref.at[self.head, self.tokens]


def launch(
    name: str,
    body: Callable[[TileIndex, Refs, Refs, Refs], None],
    batch: int,
    grid: tuple[int, int],
    inputs: Mapping[str, Array],
    results: Mapping[str, jax.ShapeDtypeStruct],
    scratch: Mapping[str, object],
) -> dict[str, Array]:
    """Runs ``body(tile index, inputs, results, scratch)`` in thread blocks of one warpgroup, on a
    ``grid`` of (heads, parts of a head). Neighbouring heads start together, and share keys in L2.
    """

    def run(index: TileIndex, _: Array, *refs: Refs) -> None:
        body(index, *refs)
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)

    call = Launch(
        name=f"linear_attention_{name}",
        body=run,
        batch=batch,
        scheduler=TileScheduler(*grid, bytes_per_head=0),
        warpgroups=1,
        results=results,
        scratch=dict(scratch),
        interpret=False,
    )
    return call(dict(inputs), {})


def buffer(*shape: int) -> pl.MemoryRef:
    return swizzled(shape, DTYPE)


def start_loads(sources: Refs, buffers: Refs, barrier: Ref) -> None:
    """Starts a TMA copy of each source into the buffer of its name."""
    for name, source in sources.items():
        plgpu.copy_gmem_to_smem(source, buffers[name], barrier)


def stage(buffer: Ref, matrix: Array) -> None:
    """Puts a matrix in shared memory, for products or TMA to read."""
    plgpu.commit_smem()  # For its barrier: every warp has read what the buffer held.
    gpu_store_swizzled(buffer, matrix.astype(DTYPE))
    plgpu.commit_smem()


def send(matrix: Array, buffer: Ref, target: Ref) -> None:
    """Stores a result by TMA. A store straight from registers would write half sectors."""
    stage(buffer, matrix)
    plgpu.copy_smem_to_gmem(buffer, target)


def read(buffer: Ref) -> Array:
    return plgpu.layout_cast(buffer[...], MATRIX).astype(jnp.float32)


def transposed(buffer: Ref) -> Ref:
    return buffer.transpose((1, 0))


def product(*terms: Operands, plus: Array | None = None) -> Array:
    """The sum of ``left @ right`` over the terms, in float32."""

    def multiply(total: Ref) -> None:
        for left, right in terms:
            plgpu.wgmma(total, left, right)

    def from_zero(total: Ref) -> Array:
        multiply(total)
        return total[...]

    if plus is None:
        found = pl.run_scoped(from_zero, plgpu.ACC((CHUNK, terms[0][1].shape[1]), jnp.float32))
    else:
        found, _ = gpu_accumulate(multiply, plus, interpret=False)
    return lax.optimization_barrier(found)  # Keeps its uses below the wait for it.


def split(x: Array) -> tuple[Array, Array]:
    """Two bfloat16 matrices whose sum has 16 of ``x``'s bits."""
    high = x.astype(DTYPE)
    return high, (x - high.astype(jnp.float32)).astype(DTYPE)


def row_vector(ref: Ref) -> Array:
    """A number for each row of a matrix."""
    return gpu_load(ref, MATRIX.reduce(1))


def column_vector(ref: Ref) -> Array:
    return gpu_load(ref, MATRIX.reduce(0))


def scale_rows(matrix: Array, vector: Array) -> Array:
    return matrix * broadcast(vector, matrix.shape, 0)


def scale_columns(matrix: Array, vector: Array) -> Array:
    return matrix * broadcast(vector, matrix.shape, 1)


def coordinates() -> tuple[Array, Array]:
    """The row and the column of each element of a square."""
    rows, columns = (plgpu.broadcasted_iota(jnp.int32, SQUARE, i, layout=MATRIX) for i in (0, 1))
    # The hidden zero keeps a mask from being computed before a loop, and held in registers.
    return rows + lax.optimization_barrier(jnp.int32(0)), columns


def pair_decays(log_enter: Ref, diagonal: bool) -> Array:
    """D, with or without its diagonal of ones."""
    later, earlier = row_vector(log_enter), column_vector(log_enter)
    decays = jnp.exp(broadcast(later, SQUARE, 0) - broadcast(earlier, SQUARE, 1))
    rows, columns = coordinates()
    return keep_where(rows >= columns if diagonal else rows > columns, decays)
