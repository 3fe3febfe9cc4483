"""Chunked cross-entropy, which never holds the logits of all the tokens at once."""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax

from charm_jax._base import compat
from charm_models.parallel.batch import NO_TARGET

LOGITS_AT_ONCE = 1 << 27


@functools.partial(jax.custom_vjp, nondiff_argnums=(3,))
def cross_entropy_sum(hidden: Array, table: Array, targets: Array, max_logits: int) -> Array:
    """The cross-entropy of the logits ``hidden [..., D] @ table [V, D]ᵀ``, summed over the targets.

    Tokens are taken in chunks of at most ``max_logits`` logits.
    """
    return _forward(hidden, table, targets, max_logits)[0]


def cross_entropies(hidden: Array, table: Array, targets: Array, max_logits: int) -> Array:
    """Each token's loss, and 0 where it has no target. Only for evaluation: differentiating it
    would keep every logit.
    """
    matrix = table.astype(hidden.dtype)

    def chunk(inputs: tuple[Array, Array]) -> Array:
        x, label = inputs
        log_p = jax.nn.log_softmax(jnp.matmul(x, matrix.T, preferred_element_type=jnp.float32))
        return -jnp.sum(log_p, -1, where=label[:, None] == jnp.arange(len(table)))

    losses = lax.map(chunk, _chunks(hidden, targets, max_logits // len(table)))
    return losses.ravel()[: targets.size].reshape(targets.shape)


def _chunks(hidden: Array, targets: Array, max_tokens: int) -> tuple[Array, Array]:
    tokens, width = targets.size, hidden.shape[-1]
    chunks = -(-tokens // max(max_tokens, 1))
    spare = -tokens % chunks
    rows = jnp.pad(hidden.reshape(tokens, width), ((0, spare), (0, 0)))
    labels = jnp.pad(targets.reshape(tokens), (0, spare), constant_values=NO_TARGET)
    return rows.reshape(chunks, -1, width), labels.reshape(chunks, -1)


def _forward(
    hidden: Array, table: Array, targets: Array, max_logits: int
) -> tuple[Array, tuple[Array, Array]]:
    # The result is a scalar, so its gradients can be taken while each chunk's logits exist.
    # That spares the backward pass their matmul; XLA drops the work where nothing reads it.
    tokens, (vocab, width) = targets.size, table.shape
    inputs = _chunks(hidden, targets, max_logits // vocab)
    matrix = table.astype(hidden.dtype)
    product = functools.partial(jnp.matmul, preferred_element_type=jnp.float32)

    def chunk(d_table: Array, inputs: tuple[Array, Array]) -> tuple[Array, tuple[Array, Array]]:
        x, label = inputs
        log_p = jax.nn.log_softmax(product(x, matrix.T))
        hit = label[:, None] == jnp.arange(vocab)
        d_logits = jnp.where(label[:, None] == NO_TARGET, 0, jnp.exp(log_p) - hit).astype(x.dtype)
        loss = -jnp.sum(log_p, where=hit)
        return d_table + product(d_logits.T, x), (loss, product(d_logits, matrix).astype(x.dtype))

    zeros = compat.vary(jnp.zeros(table.shape, jnp.float32), compat.varying_axes(inputs))
    d_table, each = lax.scan(chunk, zeros, inputs)
    losses, d_rows = each
    d_hidden = d_rows.reshape(-1, width)[:tokens].reshape(hidden.shape)
    return losses.sum(), (d_hidden, d_table.astype(table.dtype))


def _backward(_: int, gradients: tuple[Array, Array], scale: Array) -> tuple[Array, Array, None]:
    d_hidden, d_table = ((scale * gradient).astype(gradient.dtype) for gradient in gradients)
    return d_hidden, d_table, None


cross_entropy_sum.defvjp(_forward, _backward)
