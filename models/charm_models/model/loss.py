"""A model's logits, log-probabilities, loss and gradients: each runs `GPT.on_shards` under
``shard_map``."""

import functools
from collections.abc import Callable
from typing import Any, Protocol, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array, lax
from jax.sharding import PartitionSpec as P

import charm_jax
from charm_models.model.cross_entropy import log_likelihood, target_log_probabilities
from charm_models.model.layers.context import Context
from charm_models.model.layers.embedding import logits
from charm_models.model.lora import trainable_params, with_params
from charm_models.parallel.batch import NO_TARGET, Batch, batch_specs, check_batch, shard_batch
from charm_models.parallel.parallelism import Parallelism

Result = TypeVar("Result")
POSITION_BUCKETS = 32  # A position's bucket is its bit length.


class Decoder(Protocol):
    """What these functions need of a `GPT`."""

    parallel: Parallelism

    def on_shards(self, tokens: Array, context: Context) -> tuple[Array, Array]: ...


@jax.jit
def all_logits(model: Decoder, tokens: Array, segment_ids: Array | None) -> Array:
    """``[B, T, V]`` logits of ``[B, T]`` tokens, both in natural order."""

    def local(model: Decoder, batch: Batch[Array]) -> Array:
        return logits(*model.on_shards(batch.tokens, Context(batch.positions, batch.segments)))

    parallel = model.parallel
    batch = shard_batch(parallel, "contiguous", 1, tokens, None, segment_ids)
    return parallel.unpad(_over_mesh(local, model, batch, parallel.token_spec), tokens.shape)


@functools.partial(jax.jit, static_argnums=(2, 3))
def token_log_probabilities(
    model: Decoder, batch: Batch[Array], shape: tuple[int, ...], temperature: float
) -> Array:
    """Each token's log-probability, in natural order, for a batch of ``shape`` before padding."""

    def local(model: Decoder, batch: Batch[Array]) -> Array:
        return target_log_probabilities(*_hidden(model, batch), batch.targets, temperature)

    parallel = model.parallel
    values = parallel.place(_over_mesh(local, model, batch, parallel.token_spec), P())
    order = charm_jax.positions(values.shape[1], parallel.layout, parallel.size("seq"))
    # A token is the target of the one before it. The last has none, so its 0 goes to the first.
    natural = values[:, np.roll(np.argsort(order), 1)]
    return parallel.unpad(parallel.place(natural, parallel.token_spec), shape)


def loss_and_gradients(
    model: Decoder, batch: Batch[Array], accumulate: int = 1
) -> tuple[Array, nnx.State]:
    """The mean loss over all the batch's targets, and its gradient for `trainable_params`.

    With ``accumulate``, the batch is taken as that many microbatches, with the same result.
    """
    parallel = model.parallel
    check_batch(parallel, len(batch.tokens), accumulate)

    def local(model: Decoder, batch: Batch[Array]) -> tuple[Array, nnx.State]:
        per_target = 1 / jnp.maximum(_count_targets(parallel, batch), 1)
        params = trainable_params(model)

        @jax.value_and_grad
        def value_and_grad(params: nnx.State, rows: Batch[Array]) -> Array:
            return _loss_sum(with_params(model, params), rows) * per_target

        if accumulate == 1:
            return value_and_grad(params, batch)

        def add(
            total: tuple[Array, nnx.State], rows: Batch[Array]
        ) -> tuple[tuple[Array, nnx.State], None]:
            return jax.tree.map(jnp.add, total, value_and_grad(params, rows)), None

        microbatches = jax.tree.map(lambda x: x.reshape(accumulate, -1, x.shape[1]), batch)
        zeros = jnp.zeros(()), jax.tree.map(jnp.zeros_like, params)
        return lax.scan(add, zeros, microbatches)[0]

    return _over_mesh(local, model, batch, (P(), nnx.get_partition_spec(trainable_params(model))))


@jax.jit
def loss_total(model: Decoder, batch: Batch[Array]) -> tuple[Array, Array]:
    """The loss summed over the batch's targets, and their number."""

    def local(model: Decoder, batch: Batch[Array]) -> tuple[Array, Array]:
        return _loss_sum(model, batch), _count_targets(model.parallel, batch)

    return _over_mesh(local, model, batch, P())


@jax.jit
def loss_by_position(model: Decoder, batch: Batch[Array]) -> tuple[Array, Array]:
    """`loss_total` for each of `POSITION_BUCKETS` ranges of positions, which double in size.

    Bucket n has the targets that are predicted from more than ``2 ** (n - 1)`` tokens of their
    document, and from at most ``2 ** n``.
    """
    parallel = model.parallel

    def local(model: Decoder, batch: Batch[Array]) -> tuple[Array, Array]:
        losses = -target_log_probabilities(*_hidden(model, batch), batch.targets)
        digits = 32 - lax.clz(parallel.local_tokens(batch.positions))
        hit = (digits[..., None] == jnp.arange(POSITION_BUCKETS)) & (batch.targets != NO_TARGET)[
            ..., None
        ]
        sums = jnp.where(hit, losses[..., None], 0).sum((0, 1)), hit.sum((0, 1))
        return _sum_over_mesh(parallel, sums)

    return _over_mesh(local, model, batch, P())


def _hidden(model: Decoder, batch: Batch[Array]) -> tuple[Array, Array]:
    context = Context(batch.positions, batch.segments, model.parallel.layout)
    return model.on_shards(batch.tokens, context)


def _loss_sum(model: Decoder, batch: Batch[Array]) -> Array:
    total = -log_likelihood(*_hidden(model, batch), batch.targets)
    return _sum_over_mesh(model.parallel, total)


def _count_targets(parallel: Parallelism, batch: Batch[Array]) -> Array:
    return _sum_over_mesh(parallel, jnp.sum(batch.targets != NO_TARGET))


def _sum_over_mesh(parallel: Parallelism, tree: Result) -> Result:
    return lax.psum(parallel.vary(tree), parallel.mesh.axis_names)


def _over_mesh(
    local: Callable[[Decoder, Batch[Array]], Result], model: Decoder, batch: Batch[Array], out: Any
) -> Result:
    specs = nnx.get_partition_spec(model), batch_specs(model.parallel, batch.segments is not None)
    return jax.shard_map(local, mesh=model.parallel.mesh, in_specs=specs, out_specs=out)(
        model, batch
    )
