"""The inputs' gradients, from each chunk's state and updates and from theirs.

A thread block takes one chunk of one key head, and visits the value heads that share it, so that
dQ and dK are summed in registers.

A log-decay's gradient comes in parts, by the factors that it enters: ``pairs`` (D), ``enter``,
``leave``, and ``whole`` (the chunk's decay of the state). Each is summed only over the terms that
the decay multiplies, so where the decay is strong, the gradient is small and not a rounding error.
"""

from collections.abc import Mapping

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from charm_jax._base.compat.mosaic import Ref, gpu_store
from charm_jax.kernels.pallas.scores import filled, keep_where
from charm_jax.kernels.pallas.tile_scheduler import Index, TileIndex
from charm_jax.linear.kernels.hopper import tiles
from charm_jax.linear.kernels.hopper.tiles import (
    DTYPE,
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

Sums = tuple[Array, Array]  # Over a key head's value heads: one by token, and a square.


def through_outputs(arrays: Mapping[str, Array], scale: float) -> dict[str, Array]:
    """What needs only the forward scan: all of ``d_query``, and a part of ``d_key``, ``pairs`` and
    ``enter``. ``arrays`` are those of `outputs`, and ``d_out``."""
    sizes, key_heads = Sizes.of(arrays["log_enter"]), arrays["key"].shape[2]
    group = sizes.heads // key_heads

    def body(index: TileIndex, inputs: Refs, results: Refs, scratch: Refs) -> None:
        queries, keys, d_out, square = (scratch[x] for x in ("query", "key", "d_out", "square"))
        shared = Chunk(sizes, index.head * group, index.rank)

        def visit(member: Index, sums: Sums) -> Sums:
            chunk = Chunk(sizes, shared.head + member, index.rank)
            sources = {name: chunk.by_chunk(inputs[name]) for name in ("states", "updates")}
            sources["d_out"] = chunk.by_token(inputs["d_out"])
            tiles.start_loads(sources, scratch, scratch["loaded"])
            _wait_once(member, scratch["shared_loaded"])
            log_enter = chunk.vector(inputs["log_enter"])
            enter = scale * jnp.exp(tiles.row_vector(log_enter))
            plgpu.barrier_wait(scratch["loaded"])

            from_state = tiles.scale_rows(product((d_out, scratch["states"])), enter)
            gpu_store(chunk.vector(results["enter"]), _dot_rows(from_state, queries))
            d_query = lax.optimization_barrier(sums[0] + from_state)
            d_scores = product((d_out, scratch["updates"]))
            d_scores *= scale * tiles.pair_decays(log_enter, diagonal=True)
            terms = d_scores * product((queries, transposed(keys)))
            d_scores = lax.optimization_barrier(sums[1] + d_scores)
            gpu_store(chunk.vector(results["pairs"]), _sums_across(terms, square))
            return d_query, d_scores

        sources = {name: shared.by_token(inputs[name]) for name in ("query", "key")}
        tiles.start_loads(sources, scratch, scratch["shared_loaded"])
        zeros = filled((CHUNK, SIZE), 0.0), filled(SQUARE, 0.0)
        d_query, d_scores = lax.fori_loop(jnp.int32(0), jnp.int32(group), visit, zeros)
        tiles.stage(square, d_scores)
        d_query = product((square, keys), plus=d_query)
        tiles.send(d_query, d_out, shared.by_token(results["d_query"]))
        tiles.send(product((transposed(square), queries)), keys, shared.by_token(results["d_key"]))

    scratch = {
        **{name: buffer(CHUNK, SIZE) for name in ("query", "key", "d_out")},
        "states": buffer(SIZE, SIZE),
        "updates": buffer(SIZE, CHUNK),
        "square": buffer(*SQUARE),
        "shared_loaded": plgpu.Barrier(num_arrivals=2),
        "loaded": plgpu.Barrier(num_arrivals=3),
    }
    results = dict.fromkeys(("d_query", "d_key"), sizes.by_token(key_heads))
    results |= dict.fromkeys(("pairs", "enter"), sizes.vector())
    grid = key_heads, sizes.chunks
    return tiles.launch("output_gradients", body, sizes.batch, grid, arrays, results, scratch)


def through_updates(arrays: Mapping[str, Array]) -> dict[str, Array]:
    """The rest: ``d_key``, ``d_value``, ``d_beta``, and the log-decays' four parts.

    ``arrays`` are ``key``, ``value``, ``log_enter``, ``beta``, the ``inverse``, both scans' results
    and the ``d_key`` so far. The updates solve ``(I + A) X = beta * (V - enter * K S)``, and
    ``Z = (I + A)⁻ᵀ dX`` is the gradient of that equation's right side.
    """
    sizes, key_heads = Sizes.of(arrays["log_enter"]), arrays["key"].shape[2]
    group = sizes.heads // key_heads
    by_chunk = {
        **{name: buffer(SIZE, SIZE) for name in ("states", "d_states")},
        **{name: buffer(SIZE, CHUNK) for name in ("updates", "d_updates", "inverse")},
    }

    def body(index: TileIndex, inputs: Refs, results: Refs, scratch: Refs) -> None:
        keys, values, z, square = (scratch[name] for name in ("key", "value", "z", "square"))
        shared = Chunk(sizes, index.head * group, index.rank)

        def visit(member: Index, sums: Sums) -> Sums:
            chunk = Chunk(sizes, shared.head + member, index.rank)
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)  # dV leaves through V's buffer.
            sources = {name: chunk.by_chunk(inputs[name]) for name in by_chunk}
            sources["value"] = chunk.by_token(inputs["value"])
            tiles.start_loads(sources, scratch, scratch["loaded"])
            _wait_once(member, scratch["shared_loaded"])
            log_enter = chunk.vector(inputs["log_enter"])
            beta = tiles.row_vector(chunk.vector(inputs["beta"]))
            log_rows, log_decay = tiles.row_vector(log_enter), log_enter[CHUNK - 1]
            plgpu.barrier_wait(scratch["loaded"])

            def store(name: str, vector: Array) -> None:
                gpu_store(chunk.vector(results[name]), vector)

            parts = (transposed(scratch["inverse"].at[half]) for half in HALVES)
            d_right = product(*((part, transposed(scratch["d_updates"])) for part in parts))
            d_beta = _dot_rows(d_right, values)
            tiles.stage(z, d_right)
            tiles.send(tiles.scale_rows(d_right, beta), values, chunk.by_token(results["d_value"]))

            # As a key that reads the state.
            reading = tiles.scale_rows(product((z, scratch["states"])), -jnp.exp(log_rows))
            from_state = _dot_rows(reading, keys)
            store("enter", beta * from_state)
            d_key = lax.optimization_barrier(sums[0] + tiles.scale_rows(reading, beta))

            # As a key that writes to it.
            writing = product((transposed(scratch["updates"]), scratch["d_states"]))
            writing = tiles.scale_rows(writing, jnp.exp(log_decay - log_rows))
            store("leave", _dot_rows(writing, keys))
            d_key = lax.optimization_barrier(d_key + writing)
            top, bottom = (
                _dot_rows(tiles.read(scratch["states"].at[half]), scratch["d_states"].at[half])
                for half in HALVES
            )
            store("whole", jnp.exp(log_decay) * (top + bottom))

            # In A.
            d_overlaps = product((z, scratch["updates"]))
            d_overlaps *= -tiles.pair_decays(log_enter, diagonal=False)
            terms = d_overlaps * product((keys, transposed(keys)))
            store("d_beta", d_beta + from_state + terms.sum(axis=1))
            d_overlaps = lax.optimization_barrier(sums[1] + tiles.scale_rows(d_overlaps, beta))
            store("pairs", _sums_across(tiles.scale_rows(terms, beta), square))
            return d_key, d_overlaps

        sources = {name: shared.by_token(inputs[name]) for name in ("key", "d_key")}
        tiles.start_loads(sources, scratch, scratch["shared_loaded"])
        zeros = filled((CHUNK, SIZE), 0.0), filled(SQUARE, 0.0)
        d_key, d_overlaps = lax.fori_loop(jnp.int32(0), jnp.int32(group), visit, zeros)
        tiles.stage(square, d_overlaps)
        d_key += tiles.read(scratch["d_key"])
        d_key = product((square, keys), (transposed(square), keys), plus=d_key)
        tiles.send(d_key, z, shared.by_token(results["d_key"]))

    scratch = {
        **by_chunk,
        **{name: buffer(CHUNK, SIZE) for name in ("key", "d_key", "value", "z")},
        "square": buffer(*SQUARE),
        "shared_loaded": plgpu.Barrier(num_arrivals=2),
        "loaded": plgpu.Barrier(num_arrivals=len(by_chunk) + 1),
    }
    results = {"d_key": sizes.by_token(key_heads), "d_value": sizes.by_token()}
    results |= dict.fromkeys(("d_beta", "pairs", "enter", "leave", "whole"), sizes.vector())
    grid = key_heads, sizes.chunks
    return tiles.launch("update_gradients", body, sizes.batch, grid, arrays, results, scratch)


def _wait_once(member: Index, barrier: Ref) -> None:
    """For what the value heads share, whose copies fly beside those of the first."""
    pl.when(member == 0)(lambda: plgpu.barrier_wait(barrier))


def _dot_rows(matrix: Array, buffer: Ref) -> Array:
    return lax.optimization_barrier((matrix * tiles.read(buffer)).sum(axis=1))


def _sums_across(terms: Array, buffer: Ref) -> Array:
    """For each token t, the sum of ``terms[i, j]`` over the pairs that its decay lies between,
    ``j < t <= i``. Afterwards no warp reads shared memory but for ``buffer``."""
    tiles.stage(buffer, terms)
    rows, columns = tiles.coordinates()
    from_here_on = keep_where(columns >= rows, filled(SQUARE, 1.0)).astype(DTYPE)
    return keep_where(columns < rows, product((from_here_on, buffer))).sum(axis=1)
