"""Log-probabilities of one device's target tokens, taken in chunks of tokens, so that the logits of
all of them are never held at once, in either pass."""

import functools
import math

import jax
import jax.numpy as jnp
from jax import Array, lax

from charm_jax._base import compat
from charm_jax._base.promotion import wide
from charm_models.parallel.batch import NO_TARGET

LOGITS_AT_ONCE = 1 << 27


@functools.partial(jax.custom_vjp, nondiff_argnums=(3,))
def target_log_probabilities(
    hidden: Array, table: Array, targets: Array, temperature: float = 1.0
) -> Array:
    """``log_softmax(hidden [..., D] @ table [V, D]ᵀ / temperature)`` at each of ``targets [...]``.

    A negative target gives 0, and one past the table NaN. The backward pass recomputes the logits.
    """
    matrix = table.astype(hidden.dtype)

    def chunk(inputs: tuple[Array, Array]) -> Array:
        return _softmax(*inputs, matrix, temperature)[0]

    return _joined(lax.map(chunk, _chunks(hidden, targets, len(table))), targets.shape)


@jax.custom_vjp
def log_likelihood(hidden: Array, table: Array, targets: Array) -> Array:
    """The sum of `target_log_probabilities`.

    Every token has the same weight in a sum, so its gradients can be taken while each chunk's
    logits exist. That spares the backward pass their matmul.
    """
    return target_log_probabilities(hidden, table, targets).sum()


def _softmax(x: Array, labels: Array, matrix: Array, temperature: float) -> tuple[Array, Array]:
    """For one chunk: the labels' log-probabilities, and the probabilities of all the vocabulary."""
    logits = jnp.matmul(x, matrix.T, preferred_element_type=wide(x.dtype))
    top = logits.max(-1, keepdims=True)
    shifted = (logits - top) / temperature
    log_sum = jnp.log(jnp.exp(shifted).sum(-1, keepdims=True))
    own = jnp.take_along_axis(logits, jnp.maximum(labels, 0)[:, None], -1, mode="fill")
    log_p = ((own - top) / temperature - log_sum)[:, 0]
    return jnp.where(labels < 0, 0, log_p), jnp.exp(shifted - log_sum)


def _with_gradients(
    hidden: Array, table: Array, targets: Array, weights: Array, temperature: float
) -> tuple[Array, Array, Array]:
    """The log-probabilities, and the gradients of their sum by ``weights`` for the hidden states
    and the table. XLA drops the work of any that nothing reads."""
    matrix = table.astype(hidden.dtype)
    product = functools.partial(jnp.matmul, preferred_element_type=wide(hidden.dtype))

    def chunk(d_table: Array, inputs: tuple[Array, ...]) -> tuple[Array, tuple[Array, Array]]:
        x, labels, weight = inputs
        log_p, probabilities = _softmax(x, labels, matrix, temperature)
        hit = (labels[:, None] == jnp.arange(len(table))[None]).astype(probabilities.dtype)
        weight = jnp.where(labels < 0, 0, weight / temperature)
        d_logits = (weight[:, None] * (hit - probabilities)).astype(x.dtype)
        return d_table + product(d_logits.T, x), (log_p, product(d_logits, matrix).astype(x.dtype))

    rows, labels = _chunks(hidden, targets, len(table))
    weights = jnp.pad(weights.ravel(), (0, labels.size - targets.size)).reshape(labels.shape)
    zeros = compat.vary(jnp.zeros(table.shape, wide(hidden.dtype)), compat.varying_axes(hidden))
    d_table, by_chunk = lax.scan(chunk, zeros, (rows, labels, weights))
    log_p, d_rows = by_chunk
    return _joined(log_p, targets.shape), _joined(d_rows, hidden.shape), d_table.astype(table.dtype)


def _chunks(hidden: Array, targets: Array, vocab_size: int) -> tuple[Array, Array]:
    """``[chunks, tokens, D]`` and ``[chunks, tokens]``, padded with tokens that have no target."""
    tokens, width = targets.size, hidden.shape[-1]
    chunks = -(-tokens // max(LOGITS_AT_ONCE // vocab_size, 1))
    spare = -tokens % chunks
    rows = jnp.pad(hidden.reshape(tokens, width), ((0, spare), (0, 0)))
    labels = jnp.pad(targets.reshape(tokens), (0, spare), constant_values=NO_TARGET)
    return rows.reshape(chunks, -1, width), labels.reshape(chunks, -1)


def _joined(chunks: Array, shape: tuple[int, ...]) -> Array:
    """The inverse of `_chunks`."""
    rows = chunks.reshape(-1, *chunks.shape[2:])
    return rows[: math.prod(shape) // math.prod(chunks.shape[2:])].reshape(shape)


def _forward(
    hidden: Array, table: Array, targets: Array, temperature: float
) -> tuple[Array, tuple[Array, Array, Array]]:
    return target_log_probabilities(hidden, table, targets, temperature), (hidden, table, targets)


def _backward(
    temperature: float, inputs: tuple[Array, Array, Array], weights: Array
) -> tuple[Array, Array, None]:
    _, d_hidden, d_table = _with_gradients(*inputs, weights, temperature)
    return d_hidden, d_table, None


def _sum_forward(hidden: Array, table: Array, targets: Array) -> tuple[Array, tuple[Array, Array]]:
    ones = jnp.ones(targets.shape, wide(hidden.dtype))
    log_p, d_hidden, d_table = _with_gradients(hidden, table, targets, ones, 1.0)
    return log_p.sum(), (d_hidden, d_table)


def _sum_backward(gradients: tuple[Array, Array], scale: Array) -> tuple[Array, Array, None]:
    d_hidden, d_table = ((scale * x.astype(scale.dtype)).astype(x.dtype) for x in gradients)
    return d_hidden, d_table, None


target_log_probabilities.defvjp(_forward, _backward)
log_likelihood.defvjp(_sum_forward, _sum_backward)
