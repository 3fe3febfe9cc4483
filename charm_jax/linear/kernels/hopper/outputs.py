"""Each chunk's outputs, from its state and its updates."""

from collections.abc import Mapping

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from charm_jax.kernels.pallas.tile_scheduler import TileIndex
from charm_jax.linear.kernels.hopper import tiles
from charm_jax.linear.kernels.hopper.tiles import (
    DTYPE,
    SIZE,
    Chunk,
    Refs,
    Sizes,
    buffer,
    product,
    transposed,
)
from charm_jax.linear.kernels.interface import CHUNK


def outputs(arrays: Mapping[str, Array], first: int, scale: float) -> Array:
    """For 128 of the state's columns, from ``first`` on. ``arrays`` are ``query``, ``key``,
    ``log_enter``, and the scan's ``states`` and ``updates``."""
    sizes = Sizes.of(arrays["log_enter"])

    def body(index: TileIndex, inputs: Refs, results: Refs, scratch: Refs) -> None:
        chunk = Chunk(sizes, index.head, index.rank)
        sources = {name: chunk.by_token(inputs[name]) for name in ("query", "key")}
        for name in ("states", "updates"):
            sources[name] = chunk.by_chunk(inputs[name]).at[pl.ds(first, SIZE)]
        tiles.start_loads(sources, scratch, scratch["loaded"])
        log_enter = chunk.vector(inputs["log_enter"])
        factors = scale * tiles.pair_decays(log_enter, diagonal=True)
        enter = scale * jnp.exp(tiles.row_vector(log_enter))
        plgpu.barrier_wait(scratch["loaded"])
        queries = scratch["query"]
        scores = (product((queries, transposed(scratch["key"]))) * factors).astype(DTYPE)
        from_state = tiles.scale_rows(product((queries, transposed(scratch["states"]))), enter)
        out = product((scores, transposed(scratch["updates"])), plus=from_state)
        tiles.send(out, queries, chunk.by_token(results["out"]))

    scratch = {
        "query": buffer(CHUNK, SIZE),
        "key": buffer(CHUNK, SIZE),
        "states": buffer(SIZE, SIZE),
        "updates": buffer(SIZE, CHUNK),
        "loaded": plgpu.Barrier(num_arrivals=4),
    }
    grid, results = (sizes.heads, sizes.chunks), {"out": sizes.by_token()}
    return tiles.launch("outputs", body, sizes.batch, grid, arrays, results, scratch)["out"]
