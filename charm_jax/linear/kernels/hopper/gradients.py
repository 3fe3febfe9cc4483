"""The inputs' gradients, from each chunk's state and updates and from theirs.

A thread block takes one chunk of one key head, and visits the value heads that share it, so that
dQ and dK are summed on the chip. Registers are the limit: it multiplies out half of a head's
channels at a time, keeps most sums in shared memory, and stages results in spent buffers.

A log-decay's gradient comes in parts, by the factors that it enters: ``pairs`` (D), ``enter``,
``leave``, and ``whole`` (the chunk's decay of the state). Each is summed only over the terms that
the decay multiplies, so where the decay is strong, the gradient is small and not a rounding error.
"""

from collections.abc import Callable, Mapping

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from charm_jax._base.compat.mosaic import Ref, gpu_store, gpu_store_swizzled
from charm_jax.kernels.pallas.arrays import swizzled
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


def through_outputs(arrays: Mapping[str, Array], scale: float) -> dict[str, Array]:
    """What needs only the forward scan: all of ``d_query``, and a part of ``d_key``, ``pairs`` and
    ``enter``. ``arrays`` are those of `outputs`, and ``d_out``."""
    sizes, key_heads = Sizes.of(arrays["log_enter"]), arrays["key"].shape[2]
    group = sizes.heads // key_heads

    def body(index: TileIndex, inputs: Refs, results: Refs, slots: Refs) -> None:
        shared = Chunk(sizes, index.head * group, index.rank)

        def visit(member: Index, sums: list[Array]) -> list[Array]:
            scratch = _buffers(slots, member)
            queries, keys, d_out = scratch["query"], scratch["key"], scratch["d_out"]
            chunk = Chunk(sizes, shared.head + member, index.rank)
            sources = {name: chunk.by_chunk(inputs[name]) for name in ("states", "updates")}
            sources["d_out"] = chunk.by_token(inputs["d_out"])
            tiles.start_loads(sources, scratch, scratch["loaded"])
            _wait_once(member, scratch["shared_loaded"])
            log_enter = chunk.vector(inputs["log_enter"])
            enter = scale * jnp.exp(tiles.row_vector(log_enter))
            plgpu.barrier_wait(scratch["loaded"])

            d_scores = product((d_out, scratch["updates"]))
            d_scores *= scale * tiles.pair_decays(log_enter, diagonal=True)
            _add_to(scratch["d_scores"], d_scores)
            terms = d_scores * product((queries, transposed(keys)))
            pairs = _sums_across(terms, scratch["updates"].at[HALVES[0]])
            gpu_store(chunk.vector(results["pairs"]), pairs)

            d_query, of_enter = [], filled((CHUNK,), 0.0)
            for half, so_far in zip(HALVES, sums, strict=True):
                found = product((d_out, scratch["states"].at[:, half]))
                of_enter += _dot_rows(found, queries.at[:, half])
                d_query.append(lax.optimization_barrier(so_far + tiles.scale_rows(found, enter)))
            gpu_store(chunk.vector(results["enter"]), enter * of_enter)
            plgpu.commit_smem()  # Every warp has read the buffers.
            return d_query

        scratch = _buffers(slots, index.rank)
        queries, keys, d_out = scratch["query"], scratch["key"], scratch["d_out"]
        square = scratch["updates"].at[HALVES[0]]
        sources = {name: shared.by_token(inputs[name]) for name in ("query", "key")}
        tiles.start_loads(sources, scratch, scratch["shared_loaded"])
        zeros = filled(SQUARE, 0.0)
        gpu_store_swizzled(scratch["d_scores"], zeros)
        d_query = lax.fori_loop(jnp.int32(0), jnp.int32(group), visit, [zeros, zeros])
        tiles.stage(square, tiles.read(scratch["d_scores"]))
        for half, so_far in zip(HALVES, d_query, strict=True):
            tiles.stage(d_out.at[:, half], product((square, keys.at[:, half]), plus=so_far))
        plgpu.copy_smem_to_gmem(d_out, shared.by_token(results["d_query"]))
        tiles.send(product((transposed(square), queries)), keys, shared.by_token(results["d_key"]))

    scratch = {
        **{name: buffer(1, CHUNK, SIZE) for name in ("query", "key", "d_out")},
        "states": buffer(1, SIZE, SIZE),
        "updates": buffer(1, SIZE, CHUNK),
        "d_scores": swizzled((1, *SQUARE), jnp.float32),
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
        **{name: buffer(1, SIZE, SIZE) for name in ("states", "d_states")},
        **{name: buffer(1, SIZE, CHUNK) for name in ("updates", "d_updates", "inverse")},
    }

    def body(index: TileIndex, inputs: Refs, results: Refs, slots: Refs) -> None:
        shared = Chunk(sizes, index.head * group, index.rank)

        def visit(member: Index) -> None:
            scratch = _buffers(slots, member)
            keys, values, z = scratch["key"], scratch["value"], scratch["z"]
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

            def of_channels(half: pl.Slice) -> Array:
                d_updates = transposed(scratch["d_updates"].at[half])
                parts = (transposed(scratch["inverse"].at[part]) for part in HALVES)
                d_right = product(*((part, d_updates) for part in parts))
                dots = _dot_rows(d_right, values.at[:, half])
                tiles.stage(z.at[:, half], d_right)
                tiles.stage(values.at[:, half], tiles.scale_rows(d_right, beta))
                return dots

            def of_states(half: pl.Slice) -> Array:
                states, d_states = scratch["states"].at[half], scratch["d_states"].at[half]
                return _dot_rows(tiles.read(states), d_states)

            d_beta = _sum_over_halves(of_channels)
            plgpu.copy_smem_to_gmem(values, chunk.by_token(results["d_value"]))
            store("whole", jnp.exp(log_decay) * _sum_over_halves(of_states))

            d_overlaps = product((z, scratch["updates"]))
            d_overlaps *= -tiles.pair_decays(log_enter, diagonal=False)
            _add_to(scratch["d_overlaps"], tiles.scale_rows(d_overlaps, beta))
            terms = d_overlaps * product((keys, transposed(keys)))
            d_beta += terms.sum(axis=1)
            terms = tiles.scale_rows(terms, beta)
            store("pairs", _sums_across(terms, scratch["inverse"].at[HALVES[0]]))

            def add_to_d_key(left: Ref, right: Ref, factors: Array) -> Array:
                """Adds ``factors * (left @ right)``, and gives that product's dots with K."""
                dots = filled((CHUNK,), 0.0)
                for i, half in enumerate(HALVES):
                    found = product((left, right.at[:, half]))
                    dots += _dot_rows(found, keys.at[:, half])
                    _add_to(scratch["key_sum"].at[i], tiles.scale_rows(found, factors))
                return dots

            # A key reads the state, and then writes to it.
            minus_enter, leave = -jnp.exp(log_rows), jnp.exp(log_decay - log_rows)
            read = minus_enter * add_to_d_key(z, scratch["states"], beta * minus_enter)
            store("d_beta", d_beta + read)
            store("enter", beta * read)
            written = add_to_d_key(transposed(scratch["updates"]), scratch["d_states"], leave)
            store("leave", leave * written)
            plgpu.commit_smem()  # Every warp has read the buffers.

        scratch = _buffers(slots, index.rank)
        keys, z, square = scratch["key"], scratch["z"], scratch["inverse"].at[HALVES[0]]
        sources = {name: shared.by_token(inputs[name]) for name in ("key", "d_key")}
        tiles.start_loads(sources, scratch, scratch["shared_loaded"])
        key_sums = [scratch["key_sum"].at[i] for i in range(len(HALVES))]
        for running in (scratch["d_overlaps"], *key_sums):
            gpu_store_swizzled(running, filled(SQUARE, 0.0))
        pl.loop(jnp.int32(0), jnp.int32(group))(visit)
        tiles.stage(square, tiles.read(scratch["d_overlaps"]))
        for half, running in zip(HALVES, key_sums, strict=True):
            terms = ((each, keys.at[:, half]) for each in (square, transposed(square)))
            so_far = tiles.read(running) + tiles.read(scratch["d_key"].at[:, half])
            tiles.stage(z.at[:, half], product(*terms, plus=so_far))
        plgpu.copy_smem_to_gmem(z, shared.by_token(results["d_key"]))

    scratch = {
        **by_chunk,
        **{name: buffer(1, CHUNK, SIZE) for name in ("key", "d_key", "value", "z")},
        "d_overlaps": swizzled((1, *SQUARE), jnp.float32),
        "key_sum": swizzled((1, len(HALVES), *SQUARE), jnp.float32),
        "shared_loaded": plgpu.Barrier(num_arrivals=2),
        "loaded": plgpu.Barrier(num_arrivals=len(by_chunk) + 1),
    }
    results = {"d_key": sizes.by_token(key_heads), "d_value": sizes.by_token()}
    results |= dict.fromkeys(("d_beta", "pairs", "enter", "leave", "whole"), sizes.vector())
    grid = key_heads, sizes.chunks
    return tiles.launch("update_gradients", body, sizes.batch, grid, arrays, results, scratch)


def _buffers(slots: Refs, anything: Index) -> dict[str, Ref]:
    """The only slot of each buffer, and the barriers. The slot's index is hidden from LLVM, which
    would otherwise compute every product's descriptors before the loop, and spill them."""
    zero = lax.optimization_barrier(0 * anything)
    return {name: x if name.endswith("loaded") else x.at[zero] for name, x in slots.items()}


def _sum_over_halves(term: Callable[[pl.Slice], Array]) -> Array:
    """In a loop, since ptxas would interleave unrolled turns and run out of registers."""

    def add(index: Array, total: Array) -> Array:
        return total + term(pl.ds(index * CHUNK, CHUNK))

    turns = lax.optimization_barrier(jnp.int32(len(HALVES)))
    return lax.fori_loop(jnp.int32(0), turns, add, filled((CHUNK,), 0.0))


def _add_to(running: Ref, square: Array) -> None:
    """Adds to a sum in shared memory. Each thread has its own part, so no barrier is needed."""
    gpu_store_swizzled(running, tiles.read(running) + square)


def _wait_once(member: Index, barrier: Ref) -> None:
    """For what the value heads share, whose copies fly beside those of the first."""
    pl.when(member == 0)(lambda: plgpu.barrier_wait(barrier))


def _dot_rows(matrix: Array, buffer: Ref) -> Array:
    return lax.optimization_barrier((matrix * tiles.read(buffer)).sum(axis=1))


def _sums_across(terms: Array, buffer: Ref) -> Array:
    """For each token t, the sum of ``terms[i, j]`` over the pairs that its decay lies between,
    ``j < t <= i``."""
    tiles.stage(buffer, terms)
    rows, columns = tiles.coordinates()
    from_here_on = keep_where(columns >= rows, filled(SQUARE, 1.0)).astype(DTYPE)
    return keep_where(columns < rows, product((from_here_on, buffer))).sum(axis=1)
