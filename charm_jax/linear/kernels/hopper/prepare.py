"""What the scans read of each chunk. None of it depends on the state."""

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from charm_jax._base.compat.mosaic import Ref, gpu_store_swizzled
from charm_jax.kernels.pallas.scores import filled, keep_where
from charm_jax.kernels.pallas.tile_scheduler import TileIndex
from charm_jax.linear.kernels.hopper import tiles
from charm_jax.linear.kernels.hopper.tiles import (
    HALVES,
    SIZE,
    SQUARE,
    Chunk,
    Refs,
    Sizes,
    buffer,
    product,
    transposed,
)
from charm_jax.linear.kernels.interface import CHUNK


def solve(
    key: Array, value: Array, log_enter: Array, beta: Array, keep_inverse: bool
) -> dict[str, Array]:
    """``minus_w`` by token and ``u`` by chunk, and if asked, the ``inverse`` of ``I + A``.

    The inverse is carried in two parts of bfloat16. Where keys repeat and beta nears 2, its entries
    alternate in sign and all but cancel, and one part alone would leave no digit of the state.
    """
    sizes = Sizes.of(beta)

    def body(index: TileIndex, inputs: Refs, results: Refs, scratch: Refs) -> None:
        chunk = Chunk(sizes, index.head, index.rank)
        sources = {name: chunk.by_token(inputs[name]) for name in ("key", "value")}
        tiles.start_loads(sources, scratch, scratch["loaded"])
        log_enter, beta = chunk.vector(inputs["log_enter"]), chunk.vector(inputs["beta"])
        factors = tiles.pair_decays(log_enter, diagonal=False)
        factors = tiles.scale_rows(factors, tiles.row_vector(beta))
        plgpu.barrier_wait(scratch["loaded"])
        keys, first, second = scratch["key"], scratch["first"], scratch["second"]
        inverse = _inverse(product((keys, transposed(keys))) * factors, first, second)

        if keep_inverse:
            for part, half in zip(_stage_parts(second, inverse), HALVES, strict=True):
                plgpu.copy_smem_to_gmem(part, chunk.by_chunk(results["inverse"]).at[half])
        weights = tiles.scale_columns(inverse, tiles.column_vector(beta))
        parts = _stage_parts(first, weights)
        weights = tiles.scale_columns(weights, -jnp.exp(tiles.column_vector(log_enter)))
        minus_w = product(*((part, keys) for part in tiles.split(weights)))
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)
        tiles.send(minus_w, keys, chunk.by_token(results["minus_w"]))
        for i, half in enumerate(HALVES):
            values = transposed(scratch["value"].at[:, half])
            u = product(*((values, transposed(part)) for part in parts))
            tiles.send(u, second.at[i], chunk.by_chunk(results["u"]).at[half])

    results = {"minus_w": sizes.by_token(), "u": sizes.by_chunk(SIZE, CHUNK)}
    if keep_inverse:
        results["inverse"] = sizes.by_chunk(2 * CHUNK, CHUNK)
    scratch = {
        "key": buffer(CHUNK, SIZE),
        "value": buffer(CHUNK, SIZE),
        "first": buffer(2, *SQUARE),
        "second": buffer(2, *SQUARE),
        "loaded": plgpu.Barrier(num_arrivals=2),
    }
    inputs = {"key": key, "value": value, "log_enter": log_enter, "beta": beta}
    grid = sizes.heads, sizes.chunks
    return tiles.launch("solve", body, sizes.batch, grid, inputs, results, scratch)


def _inverse(lower: Array, of_lower: Ref, of_inverse: Ref) -> Array:
    """``(I + lower)⁻¹``, by block substitution on the tensor cores.

    Say that T holds the inverses of the diagonal blocks of some size. In those of twice the size,
    the corner that joins two blocks is that of ``-T lower T``.
    """
    lower_high, lower_low = _stage_parts(of_lower, lower)

    def level_of_each_element() -> Array:
        rows, columns = tiles.coordinates()
        return rows ^ columns  # Its highest bit is the size of the blocks that the corner joins.

    def double(level: Array, inverse: Array) -> Array:
        high, low = _stage_parts(of_inverse, inverse)
        left = product((low, lower_high), (high, lower_low), (high, lower_high))
        left_high, left_low = tiles.split(left)
        corners = product((left_low, high), (left_high, low), (left_high, high))
        joins, size = level_of_each_element(), jnp.int32(1) << level
        return lax.select((joins >= size) & (joins < 2 * size), -corners, inverse)

    joins = level_of_each_element()
    of_pairs = lax.select(joins == 0, filled(SQUARE, 1.0), keep_where(joins == 1, -lower))
    return lax.fori_loop(jnp.int32(1), jnp.int32(CHUNK.bit_length() - 1), double, of_pairs)


def _stage_parts(buffers: Ref, matrix: Array) -> tuple[Ref, Ref]:
    """As `tiles.stage`, for both parts of `tiles.split`."""
    plgpu.commit_smem()
    for i, part in enumerate(tiles.split(matrix)):
        gpu_store_swizzled(buffers.at[i], part)
    plgpu.commit_smem()
    return buffers.at[0], buffers.at[1]


def from_outputs(
    query: Array, key: Array, d_out: Array, log_enter: Array, scale: float
) -> dict[str, Array]:
    """What the outputs' gradient brings to the backward scan: ``d_updates`` by chunk, as far as a
    chunk's own outputs give them, and by token the ``queries`` that read the state."""
    sizes = Sizes.of(log_enter)

    def body(index: TileIndex, inputs: Refs, results: Refs, scratch: Refs) -> None:
        chunk = Chunk(sizes, index.head, index.rank)
        sources = {name: chunk.by_token(inputs[name]) for name in ("query", "key", "d_out")}
        tiles.start_loads(sources, scratch, scratch["loaded"])
        log_enter = chunk.vector(inputs["log_enter"])
        factors = scale * tiles.pair_decays(log_enter, diagonal=True)
        enter = scale * jnp.exp(tiles.row_vector(log_enter))
        plgpu.barrier_wait(scratch["loaded"])
        queries, keys = scratch["query"], scratch["key"]
        tiles.stage(scratch["scores"], product((queries, transposed(keys))) * factors)
        decayed = tiles.scale_rows(tiles.read(queries), enter)
        tiles.send(decayed, keys, chunk.by_token(results["queries"]))
        for i, half in enumerate(HALVES):
            d_updates = product((transposed(scratch["d_out"].at[:, half]), scratch["scores"]))
            target = chunk.by_chunk(results["d_updates"]).at[half]
            tiles.send(d_updates, scratch["leaving"].at[i], target)

    scratch = {
        **{name: buffer(CHUNK, SIZE) for name in ("query", "key", "d_out")},
        "scores": buffer(*SQUARE),
        "leaving": buffer(2, *SQUARE),
        "loaded": plgpu.Barrier(num_arrivals=3),
    }
    inputs = {"query": query, "key": key, "d_out": d_out, "log_enter": log_enter}
    results = {"queries": sizes.by_token(), "d_updates": sizes.by_chunk(SIZE, CHUNK)}
    grid = sizes.heads, sizes.chunks
    return tiles.launch("from_outputs", body, sizes.batch, grid, inputs, results, scratch)
