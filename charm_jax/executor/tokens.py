"""The global positions and the dropout noise of a piece's tokens. Each device computes them from
the layout and the piece's owner, so they never travel."""

import functools
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from charm_jax import layouts
from charm_jax.executor.buffers import Index, ShardSlice, pick
from charm_jax.executor.job import Context, Job
from charm_jax.kernels import dropout
from charm_jax.kernels.interface import Tokens
from charm_jax.kernels.table_runs import Spacing
from charm_jax.masks.mask import inputs_of
from charm_jax.masks.terms import TRUE
from charm_jax.plans.plan import WHOLE, Piece, Side, Span, Tile


@functools.partial(jax.jit, static_argnums=(1, 2, 3, 4))
def shard_positions(shard: Index, layout: str, shards: int, tokens: int, chunk: Span) -> Array:
    # Unsigned, which spares XLA the corrections of negative numbers.
    slots = lax.iota(jnp.uint32, chunk.size(tokens)) + chunk.bounds(tokens)[0]
    return layouts.position_at(layout, jnp.uint32(shard), shards, tokens, slots).astype(jnp.int32)


def short_runs(job: Job) -> tuple[int, int] | None:
    """In the snake layout, how many consecutive positions queries and keys come in."""
    if not layouts.is_snake(job.layout) or job.sizes.devices == 1:
        return None
    rows, columns = (layouts.run_length(job.layout, job.sizes.tokens(side)) for side in Side)
    return rows, columns


def positions(job: Job, side: Side, owner: Index, chunk: Span) -> Array:
    """int32 ``[tokens]``, before any offset."""
    tokens = job.sizes.tokens(side)
    if side is job.replicated:
        return jnp.asarray(_replicated_positions(job, side))
    if job.replicated:
        owner = lax.axis_index(job.axis_name)
    return shard_positions(owner, job.layout, job.shards, tokens, chunk)


def slots_in_use(job: Job, context: Context) -> tuple[Array | None, Array | None]:
    """``[B or 1, tokens]``: false for padding, and for keys beyond the reach of every query."""
    mask, count = context.visibility, job.length(Side.QUERY)
    aligned = count == job.length(Side.KEY) and context.offset is None
    if not mask.rule.validity and (aligned or not mask.rule.hides):
        return None, None
    shard = lax.axis_index(job.axis_name) if job.shards > 1 else 0
    rows, columns = (positions(job, side, shard, WHOLE)[None] for side in Side)
    offset = 0 if context.offset is None else context.offset[:, None]
    own = inputs_of(mask, rows + offset, columns)
    queries, keys = mask.rule.token_values(own).valid.values()
    if mask.rule.pair_test is not TRUE and (queries is not None or not aligned):
        # Against all the queries, whose data is on other devices.
        everywhere = jnp.arange(count, dtype=jnp.int32)[None] + offset
        per_token = mask.rule.token_values(own._replace(query_position=everywhere, query_data=()))
        keys = per_token.classify(count, 1)[0][:, 0]
    return queries, keys


def why_not_static(layout: str, shards: int, context: Context) -> str | None:
    """What keeps a tile's positions from being long runs that are known at trace time, as cuDNN
    needs."""
    if context.offset is not None:
        return "a query_offset"
    if shards > 1 and layout not in ("contiguous", "zigzag"):
        return f"the {'snake' if layouts.is_snake(layout) else layout} layout"
    return None


def static_positions(job: Job, tile: Tile) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The positions of the tile's queries and keys, on each device in turn."""

    def on(device: int, side: Side) -> np.ndarray:
        tokens = job.sizes.tokens(side)
        if side is job.replicated:
            return _replicated_positions(job, side)
        return np.concatenate(
            [
                layouts.position_at(
                    job.layout,
                    device if job.replicated else piece.owner[device],
                    job.shards,
                    tokens,
                    np.arange(*piece.cut.chunk.bounds(tokens)),
                )
                for piece in tile.pieces(side)
            ]
        )

    return ((on(device, Side.QUERY), on(device, Side.KEY)) for device in range(job.shards))


def spacing(job: Job, tile: Tile) -> tuple[Spacing, Spacing]:
    """How the positions of the tile's queries and keys lie, for a block-sparse mask."""
    queries, keys = map(np.stack, zip(*static_positions(job, tile), strict=True))
    return Spacing.of(queries, job.query_offset), Spacing.of(keys, 0)


def _replicated_positions(job: Job, side: Side) -> np.ndarray:
    tokens = job.sizes.tokens(side)
    return layouts.positions(tokens, job.layout if tokens > 1 else "contiguous", job.shards)


def describe(
    job: Job,
    context: Context,
    pieces: Sequence[Piece],
    data: tuple[Array, ...],
    shard_slice: ShardSlice,
    device: Index,
) -> Tokens:
    """What a kernel must know of the tokens on one side of a tile."""
    side = pieces[0].side
    where = jnp.concatenate(
        [positions(job, side, pick(piece.owner, device), piece.cut.chunk) for piece in pieces]
    )[None]
    if side is Side.QUERY and context.offset is not None:
        where = where + shard_slice.take(context.offset, batch=0)[:, None]
    noise = None
    if context.seeds is not None and context.head_noise is not None:
        if side is Side.QUERY:
            per_head = shard_slice.take(context.head_noise, batch=0, heads=1)
            noise = dropout.noise(per_head[:, :, None], where[:, None, :])
        else:
            noise = dropout.noise(context.seeds[1], where[0])
    return Tokens(where, data, noise=noise)
