"""From a user's tokens in natural order to a batch on the mesh."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import PartitionSpec as P
from jax.typing import ArrayLike

import charm_jax
from charm_jax.layouts import Layout
from charm_models.model.batch import Batch, batch_specs
from charm_models.model.config import ModelConfig
from charm_models.model.loss import NO_TARGET
from charm_models.model.parallel import Parallelism

Tokens = ArrayLike | Sequence[Sequence[int]]
Rows = Array | np.ndarray


def checked(
    config: ModelConfig, tokens: Tokens, mask: Tokens | None, segment_ids: Tokens | None
) -> tuple[Rows, Rows | None, Rows | None]:
    tokens = _array(tokens)
    if tokens.ndim != 2 or not tokens.size:
        raise ValueError(f"tokens have shape {tokens.shape}; give [batch, length], both from 1")
    check_tokens(config, tokens)
    config.check_length(tokens.shape[1])
    mask, segments = (None if x is None else _array(x) for x in (mask, segment_ids))
    for name, x in {"mask": mask, "segment_ids": segments}.items():
        if x is not None and x.shape != tokens.shape:
            raise ValueError(f"{name} has shape {x.shape}; give the tokens' {tokens.shape}")
    if segments is not None and not jnp.issubdtype(segments.dtype, jnp.integer):
        raise ValueError(f"segment_ids are {segments.dtype}; give integers")
    if isinstance(segments, np.ndarray):  # Numbered from 0, as `jit` would cut ids to 32 bits.
        segments = np.unique(segments, return_inverse=True)[1].reshape(segments.shape)
    return tokens, mask, segments


def check_tokens(config: ModelConfig, tokens: Rows) -> None:
    if not jnp.issubdtype(tokens.dtype, jnp.integer):
        raise ValueError(f"tokens are {tokens.dtype}; give integers")
    if isinstance(tokens, jax.core.Tracer) or not getattr(tokens, "is_fully_addressable", True):
        return
    for token in (np.asarray(tokens).min(), np.asarray(tokens).max()):
        if not 0 <= token < config.vocab_size:
            raise ValueError(
                f"token {token} is outside the model's 0 to {config.vocab_size - 1};"
                " use the model's own tokenizer"
            )


def batch(
    parallel: Parallelism,
    layout: Layout,
    parts: int,
    tokens: Rows,
    mask: Rows | None,
    segment_ids: Rows | None,
) -> Batch[Array]:
    """Padded so that each device's rows divide into ``parts``, and put in the layout."""
    # No argument need be on the mesh, so only the results' shardings name its devices.
    where = jax.tree.map(parallel.sharding, batch_specs(parallel, segment_ids is not None))
    arrange = jax.jit(_arranged, static_argnums=(0, 1, 2), out_shardings=where)
    return arrange(parallel, layout, parts, tokens, mask, segment_ids)


def _arranged(
    parallel: Parallelism,
    layout: Layout,
    parts: int,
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
    widths = (0, -rows % (parallel.size("data") * parts)), (0, padded - length)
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


def _array(x: Tokens) -> Rows:
    return x if isinstance(x, Array) else np.asarray(x)
