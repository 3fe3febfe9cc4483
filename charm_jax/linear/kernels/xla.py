"""The chunked recurrence in plain XLA, for any shape, dtype and device. JAX derives its gradients.

A decay is always the exponential of a sum of log-decays, and never of the difference of two sums.
So no factor exceeds 1, and a strong decay costs the tokens after it no precision.
"""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from charm_jax._base.promotion import wide
from charm_jax.linear.kernels.interface import CHUNK, Inputs

# Stands for -inf, which a matrix product can't carry. Its exponential is zero even in float64.
LOWEST_LOG_DECAY = -1000.0
SOLVED_AT_ONCE = 16  # Tokens.


class Chunks(NamedTuple):
    """Each array is ``[chunks, B, N, ...]``."""

    queries: Array  # enter * Q
    scores: Array  # Q Kᵀ * D
    states: Array
    updates: Array
    like: Array  # Empty, and of the output's dtype.


class Decayed(NamedTuple):
    """A chunk's products of pairs of tokens, and the logs of ``enter`` and ``leave``."""

    scores: Array  # Q Kᵀ * D
    overlaps: Array | None  # K Kᵀ * D, for the delta rule
    log_enter: Array
    log_leave: Array


@dataclass(frozen=True)
class XlaKernel:
    def chunk_size(self, tokens: int) -> int:
        return min(CHUNK, 1 << (tokens - 1).bit_length())

    def scan(self, inputs: Inputs, state: Array) -> tuple[Chunks, Array]:
        batch, tokens, _, value_size = inputs.value.shape
        size = self.chunk_size(tokens)
        # float16 has too little range for a state.
        dtype = inputs.key.dtype if inputs.key.dtype == jnp.bfloat16 else state.dtype

        def cut(x: Array) -> Array:
            return x.reshape(batch, -1, size, *x.shape[2:]).transpose(1, 0, 3, 2, 4)

        query, key, value = (cut(x).astype(dtype) for x in inputs[:3])
        log_decay = cut(jnp.maximum(inputs.log_decay, LOWEST_LOG_DECAY))
        decayed = _by_head if log_decay.shape[-1] == 1 else _by_channel
        scores, overlaps, log_enter, log_leave = decayed(
            query, key, log_decay, inputs.beta is not None
        )
        query, key = (jnp.repeat(x, inputs.group, 2) for x in (query, key))
        enter = jnp.exp(log_enter)

        u, w = value, None
        if inputs.beta is not None and overlaps is not None:
            beta = cut(inputs.beta[..., None])
            u, w = _solve(beta * overlaps, beta * value, beta * enter * key)
            u, w = u.astype(dtype), w.astype(dtype)
        u = jnp.pad(u, [(0, 0)] * 4 + [(0, state.shape[-1] - value_size)])

        def step(
            state: Array, chunk: tuple[Array, Array | None, Array, Array]
        ) -> tuple[Array, tuple[Array, Array]]:
            u, w, keys, decay = chunk
            rounded = state.astype(dtype)
            updates = u if w is None else (u - _dot("ih,hv->iv", w, rounded)).astype(dtype)
            return decay[..., None] * state + _dot("ih,iv->hv", keys, updates), (rounded, updates)

        keys = (key * jnp.exp(log_leave)).astype(dtype)
        final, kept = lax.scan(step, state, (u, w, keys, enter[..., -1, :]))
        queries, like = (query * enter).astype(dtype), lax.stop_gradient(inputs.value[:0])
        return Chunks(queries, scores.astype(dtype), *kept, like), final

    def outputs(self, chunks: Chunks, first: int, columns: int, scale: float) -> Array:
        own = slice(first, first + columns)
        out = _dot("ih,hv->iv", chunks.queries, chunks.states[..., own])
        out += _dot("ij,jv->iv", chunks.scores, chunks.updates[..., own])
        out = (scale * out).astype(chunks.like.dtype).transpose(1, 0, 3, 2, 4)
        return out.reshape(len(out), -1, *out.shape[3:])


def _dot(axes: str, left: Array, right: Array, precision: str | None = None) -> Array:
    batched = "..." + axes.replace(",", ",...").replace("->", "->...")
    return jnp.einsum(
        batched, left, right, precision=precision, preferred_element_type=wide(left.dtype)
    )


def _solve(overlaps: Array, values: Array, keys: Array) -> tuple[Array, Array]:
    """U and W, by substitution in the state's dtype, a few tokens at a time. Where keys repeat, a
    series in the powers of A overflows, and the inverse of a whole chunk loses digits.

    It is not ``triangular_solve``, which on several CPU devices can wait forever for a thread.
    """
    size, right = overlaps.shape[-1], jnp.concatenate([values, keys], -1)
    blocks = [slice(start, start + SOLVED_AT_ONCE) for start in range(0, size, SOLVED_AT_ONCE)]
    inverses = _inverse(jnp.tril(jnp.stack([overlaps[..., each, each] for each in blocks]), -1))
    solved = _product(inverses[0], right[..., blocks[0], :])
    for rows, inverse in zip(blocks[1:], inverses[1:], strict=True):
        rest = right[..., rows, :] - _product(overlaps[..., rows, : rows.start], solved)
        solved = jnp.concatenate([solved, _product(inverse, rest)], -2)
    return solved[..., : values.shape[-1]], solved[..., values.shape[-1] :]


@jax.custom_jvp
def _inverse(lower: Array) -> Array:
    """``(I + lower)⁻¹``, from the inverses of the two halves of its diagonal."""
    half = lower.shape[-1] // 2
    if half == 0:
        return jnp.ones_like(lower)
    first, second = _inverse(jnp.stack([lower[..., :half, :half], lower[..., half:, half:]]))
    corner = -_product(second, _product(lower[..., half:, :half], first))
    return jnp.block([[first, jnp.zeros_like(first)], [corner, second]])


@_inverse.defjvp
def _inverse_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    inverse = _inverse(*primals)
    return inverse, -_product(inverse, _product(*tangents, inverse))


def _product(left: Array, right: Array) -> Array:
    if left.shape[-1] <= 8:  # Too small to be worth a matmul's launch.
        return (left[..., None] * right[..., None, :, :]).sum(-2)
    return jnp.matmul(left, right, precision="highest")


def _by_head(query: Array, key: Array, log_decay: Array, delta_rule: bool) -> Decayed:
    """With one decay for a head, D scales the dot products."""
    size, group = key.shape[3], log_decay.shape[2] // key.shape[2]
    through = np.tri(size, dtype=bool)
    after = jnp.where(np.tri(size, k=-1, dtype=bool), log_decay, 0)
    sums = jnp.einsum("it,...tj->...ij", through.astype(after.dtype), after, precision="highest")
    decay = jnp.where(through, jnp.exp(sums), 0)

    def pairs(left: Array, precision: str | None) -> Array:
        return jnp.repeat(_dot("ih,jh->ij", left, key, precision), group, 2) * decay

    exact = None if key.dtype == jnp.bfloat16 else "highest"
    overlaps = pairs(key, exact) if delta_rule else None
    log_enter = sums[..., :1] + log_decay[..., :1, :]
    return Decayed(pairs(query, None), overlaps, log_enter, sums[..., -1, :, None])


def _by_channel(query: Array, key: Array, log_decay: Array, delta_rule: bool) -> Decayed:
    """With a decay for each channel, D goes inside the dot products.

    Blocks of tokens are joined in pairs until one is left. Between the two blocks of a pair, each
    decay splits at their border into a factor for the earlier token and one for the later.
    """
    group = log_decay.shape[2] // key.shape[2]
    query, key = (jnp.repeat(x, group, 2).astype(log_decay.dtype) for x in (query, key))
    left = jnp.stack([query, key][: 1 + delta_rule])
    # From here on the last axes are [blocks, tokens of a block, ...].
    products = (left * key).sum(-1)[..., None, None]
    log_enter, log_leave = log_decay[..., None, :], jnp.zeros_like(log_decay)[..., None, :]

    def halves(x: Array) -> tuple[Array, Array]:
        pairs = x.reshape(*x.shape[:-3], -1, 2, *x.shape[-2:])
        return pairs[..., 0, :, :], pairs[..., 1, :, :]

    while (blocks := log_enter.shape[-3:])[0] > 1:
        (enter_0, enter_1), (leave_0, leave_1) = halves(log_enter), halves(log_leave)
        later = halves(left.reshape(*left.shape[:-2], *blocks))[1] * jnp.exp(enter_1)
        earlier = halves(key.reshape(*key.shape[:-2], *blocks))[0] * jnp.exp(leave_0)
        between = jnp.einsum("x...ih,...jh->x...ij", later, earlier, precision="highest")
        first, second = halves(products)
        products = jnp.block([[first, jnp.zeros_like(first)], [between, second]])
        log_enter = jnp.concatenate([enter_0, enter_1 + enter_0[..., -1:, :]], -2)
        log_leave = jnp.concatenate([leave_0 + enter_1[..., -1:, :], leave_1], -2)
    products, log_enter, log_leave = (x.squeeze(-3) for x in (products, log_enter, log_leave))
    return Decayed(products[0], products[1] if delta_rule else None, log_enter, log_leave)
