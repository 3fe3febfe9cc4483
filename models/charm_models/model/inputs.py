"""Checks the tokens, masks and ids that a user passes to a model or a layer."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from charm_jax._base import integers
from charm_jax._base.checks import whole_number
from charm_models.model.config import ModelConfig
from charm_models.parallel.batch import Rows

Tokens = ArrayLike | Sequence[Sequence[int]]


def check_inputs(
    config: ModelConfig, tokens: Tokens, mask: Tokens | None, segment_ids: Tokens | None
) -> tuple[Rows, Rows | None, Rows | None]:
    """The arguments of `GPT.loss` as arrays, with their shapes and values checked."""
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


def check_context(
    config: ModelConfig, shape: tuple[int, ...], layer: int | Array, **per_token: Rows | None
) -> None:
    """Checks the fields of a layer's `Context` against its input's ``[B, T]`` shape."""
    for name, given in per_token.items():
        if given is not None and jnp.shape(given) != shape:
            raise ValueError(f"{name} has shape {jnp.shape(given)}; give x's {shape}")
        if isinstance(given, np.ndarray):
            integers.on_device(name, given)  # Refuses what `jit` would cut to 32 bits.
    if isinstance(layer, int):
        whole_number("layer", layer, 0, config.layers - 1)


def _array(x: Tokens) -> Rows:
    return x if isinstance(x, Array) else np.asarray(x)
