"""Carries the state through the chunks, or its gradient back through them.

The state's columns never mix. So a thread block takes 64 columns of one head, and holds them in
registers, transposed and in float32, while TMA fetches the chunks ahead.

    forward    X = U - W S                      S' = enter[-1] S + Kᵀ (leave * X)
    backward   dX = dX₀ + leave * (K dS')       dS = enter[-1] dS' - Wᵀ dX + (enter * Q)ᵀ dO
"""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from charm_jax._base.compat.mosaic import gpu_load, gpu_store, gpu_store_swizzled
from charm_jax.kernels.pallas.arrays import slot_of
from charm_jax.kernels.pallas.scores import MATRIX
from charm_jax.kernels.pallas.tile_scheduler import Index, TileIndex, quotient_and_remainder
from charm_jax.linear.kernels.hopper import tiles
from charm_jax.linear.kernels.hopper.tiles import (
    DTYPE,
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

COLUMNS = 64


def scan(arrays: Mapping[str, Array], state: Array, keep: bool) -> tuple[dict[str, Array], Array]:
    """Gives the last state, and with ``keep``, by chunk, the ``states`` and the ``updates``.

    ``arrays`` are ``key``, ``minus_w``, ``log_enter``, and as ``start`` U or dX₀. With ``queries``
    and ``d_out`` too, the scan is the backward one. ``state`` is ``[B, N, H, columns]``.
    """
    sizes, columns, backward = Sizes.of(arrays["log_enter"]), state.shape[3], "d_out" in arrays
    # A wider state has twice the thread blocks, and with 2 stages two fit on a multiprocessor.
    stages = min(sizes.chunks, 2 if columns > SIZE else 3)
    buffers = {
        "key": buffer(stages, CHUNK, SIZE),
        "minus_w": buffer(stages, CHUNK, SIZE),
        "start": buffer(stages, COLUMNS, CHUNK),
        "log_enter": plgpu.SMEM((stages, CHUNK), jnp.float32),
    }
    if backward:
        buffers |= {"queries": buffer(stages, CHUNK, SIZE), "d_out": buffer(stages, *SQUARE)}

    def body(index: TileIndex, inputs: Refs, results: Refs, scratch: Refs) -> None:
        own = pl.ds(index.rank * COLUMNS, COLUMNS)
        # Columns past the values' fetch some of theirs, and ignore them.
        past_values, block = quotient_and_remainder(index.rank, SIZE // COLUMNS)
        of_values = pl.ds(block * COLUMNS, COLUMNS)
        pipeline = {name: scratch[name] for name in buffers}

        def chunk_of(step: Index) -> Chunk:
            return Chunk(sizes, index.head, sizes.chunks - 1 - step if backward else step)

        def fetch(step: Index, slot: Index) -> None:
            chunk = chunk_of(step)
            sources = {name: chunk.by_token(inputs[name]) for name in ("key", "minus_w")}
            sources["start"] = chunk.by_chunk(inputs["start"]).at[of_values]
            sources["log_enter"] = chunk.vector(inputs["log_enter"])
            if backward:
                sources["queries"] = chunk.by_token(inputs["queries"])
                sources["d_out"] = chunk.by_token(inputs["d_out"]).at[:, of_values]
            tiles.start_loads(sources, slot_of(pipeline, slot), scratch["loaded"].at[slot])

        def advance(step: Array, state: Array) -> Array:
            slot = quotient_and_remainder(step, stages)[1]
            rounded = state.astype(DTYPE)
            if keep:
                plgpu.wait_smem_to_gmem(0, wait_read_only=True)
                gpu_store_swizzled(scratch["states"], rounded)
            plgpu.barrier_wait(scratch["loaded"].at[slot])
            here = slot_of(pipeline, slot)
            log_decay = here["log_enter"][CHUNK - 1]
            leave = jnp.exp(log_decay - tiles.column_vector(here["log_enter"]))
            start = tiles.read(here["start"])
            if backward:
                read = product((rounded, transposed(here["key"])))
                updates = (start + tiles.scale_columns(read, leave)).astype(DTYPE)
                terms = [(updates, here["minus_w"]), (transposed(here["d_out"]), here["queries"])]
            else:
                if columns > SIZE:
                    start *= (1 - past_values).astype(jnp.float32)
                updates = product((rounded, transposed(here["minus_w"])), plus=start)
                terms = [(tiles.scale_columns(updates, leave).astype(DTYPE), here["key"])]
            if keep:
                gpu_store_swizzled(scratch["updates"], updates.astype(DTYPE))
            state = product(*terms, plus=state * jnp.exp(log_decay))
            plgpu.commit_smem()  # Every warp has read the slot, and staged its results.
            for name in ("states", "updates") if keep else ():
                target = chunk_of(step).by_chunk(results[name]).at[own]
                plgpu.copy_smem_to_gmem(scratch[name], target)
            pl.when(step + stages < sizes.chunks)(lambda: fetch(step + stages, slot))
            return state

        pl.loop(jnp.int32(0), jnp.int32(stages))(lambda step: fetch(step, step))
        first = gpu_load(inputs["state"].at[index.head, own], MATRIX)
        last = lax.fori_loop(jnp.int32(0), jnp.int32(sizes.chunks), advance, first)
        gpu_store(results["state"].at[index.head, own], last)

    results = {"state": jax.ShapeDtypeStruct((sizes.heads, columns, SIZE), jnp.float32)}
    scratch = {**buffers, "loaded": plgpu.Barrier(num_arrivals=len(buffers), num_barriers=stages)}
    if keep:
        results["states"] = sizes.by_chunk(columns, SIZE)
        results["updates"] = sizes.by_chunk(columns, CHUNK)
        scratch |= {"states": buffer(COLUMNS, SIZE), "updates": buffer(COLUMNS, CHUNK)}
    found = tiles.launch(
        "scan_backward" if backward else "scan",
        body,
        sizes.batch,
        (sizes.heads, columns // COLUMNS),
        {**arrays, "state": state.swapaxes(2, 3)},
        results,
        scratch,
    )
    return found, found.pop("state").swapaxes(2, 3)
