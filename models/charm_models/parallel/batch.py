"""A training batch, and how it is sharded over the mesh."""

from typing import Generic, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import PartitionSpec as P

import charm_jax
from charm_jax.layouts import Layout
from charm_models.parallel.parallelism import Parallelism

NO_TARGET = -1  # The target of a token that does not count in the loss.
Leaf = TypeVar("Leaf")
Rows = Array | np.ndarray


class Batch(NamedTuple, Generic[Leaf]):
    """Four ``[B, T]`` arrays, or their shapes or partition specs, in the mesh's token layout.

    ``targets`` has each token's successor, or `NO_TARGET`. ``positions`` start again with each
    packed document. ``segments`` has the documents' ids, and is None if no sequence holds two
    documents.
    """

    tokens: Leaf
    targets: Leaf
    positions: Leaf
    segments: Leaf | None


def batch_specs(parallel: Parallelism, packed: bool) -> Batch[P]:
    tokens, sequence = parallel.token_spec, parallel.sequence_spec
    return Batch(tokens, tokens, sequence, sequence if packed else None)


def abstract_batch(
    parallel: Parallelism, size: int, length: int, packed: bool = False
) -> Batch[jax.ShapeDtypeStruct]:
    shape = size, parallel.padded_length(length)
    return jax.tree.map(
        lambda spec: jax.ShapeDtypeStruct(shape, np.int32, sharding=parallel.sharding(spec)),
        batch_specs(parallel, packed),
    )


def check_batch(parallel: Parallelism, size: int, accumulate: int) -> None:
    """Refuses a batch size that does not divide into data shards and microbatches."""
    unit = parallel.size("data") * accumulate
    if size % unit:
        raise ValueError(
            f"a batch of {size} does not divide over {parallel.size('data')} data shards and"
            f" {accumulate} accumulation steps; use a batch of {-(-size // unit) * unit}"
        )


def shard_batch(
    parallel: Parallelism,
    layout: Layout,
    microbatches: int,
    tokens: Rows,
    mask: Rows | None,
    segment_ids: Rows | None,
) -> Batch[Array]:
    """Turns ``[B, T]`` tokens in natural order into a `Batch` on the mesh, in ``layout``.

    The length is padded to fit the mesh, and the batch so that each device's rows divide into
    ``microbatches``. Padding has no targets.
    """
    # No argument need be on the mesh, so only the results' shardings name its devices.
    where = jax.tree.map(parallel.sharding, batch_specs(parallel, segment_ids is not None))
    build = jax.jit(_build_batch, static_argnums=(0, 1, 2), out_shardings=where)
    return build(parallel, layout, microbatches, tokens, mask, segment_ids)


def _build_batch(
    parallel: Parallelism,
    layout: Layout,
    microbatches: int,
    tokens: Array,
    mask: Array | None,
    segment_ids: Array | None,
) -> Batch[Array]:
    tokens, mask, segment_ids = jax.tree.map(
        lambda x: parallel.place(x, P()), (tokens.astype(jnp.int32), mask, segment_ids)
    )
    rows, length = tokens.shape
    slots = jnp.broadcast_to(jnp.arange(length, dtype=jnp.int32), tokens.shape)
    starts = slots == 0
    if segment_ids is not None:
        starts |= segment_ids != jnp.roll(segment_ids, 1, 1)
    counted = ~starts if mask is None else ~starts & mask.astype(bool)
    natural = Batch(
        tokens,
        jnp.roll(jnp.where(counted, tokens, NO_TARGET), -1, 1),
        slots - lax.cummax(jnp.where(starts, slots, 0), 1),
        None if segment_ids is None else jnp.cumsum(starts, 1, jnp.int32),
    )
    padded = parallel.padded_length(length)
    widths = (0, -rows % (parallel.size("data") * microbatches)), (0, padded - length)
    order = charm_jax.positions(padded, layout, parallel.size("seq"))
    packed = segment_ids is not None
    # Causal attention keeps what is added at the end from reaching any real token.
    return jax.tree.map(
        lambda x, fill, spec: parallel.place(
            jnp.pad(x, widths, constant_values=fill)[:, order], spec
        ),
        natural,
        Batch(0, NO_TARGET, 0, length + 1 if packed else None),
        batch_specs(parallel, packed),
    )
