"""Context extension: changes a pretrained model's RoPE settings for longer sequences."""

import dataclasses
import math
import warnings

from charm_models.model.config import ModelConfig
from charm_models.model.rotary import Scaling


def unscaled_length(config: ModelConfig) -> int:
    """The model's length before any rotary scaling of its own."""
    if (own := config.rotary_scaling) is None:
        return config.max_length
    return own.original_length or max(round(config.max_length / own.factor), 1)


def extended(
    config: ModelConfig,
    length: int | None = None,
    rotary_base: float | None = None,
    rotary_scaling: Scaling | None = None,
    may_shorten: bool = False,
) -> ModelConfig:
    """The config for sequences of ``length``, with the given RoPE settings in place of its own.

    Sliding-window layers that have their own RoPE settings keep them. A scaling that would give a
    shorter context than the model has now is refused, unless ``may_shorten``.
    """
    if config.features.learned_positions:
        if rotary_base is not None or rotary_scaling is not None:
            raise ValueError(
                f"this {config.family} has no rotary positions; drop the rotary base and scaling"
            )
        config.check_length(length or 1)
        return config
    new = dataclasses.replace(
        config,
        rotary_base=config.rotary_base if rotary_base is None else rotary_base,
        rotary_scaling=config.rotary_scaling if rotary_scaling is None else rotary_scaling,
    )
    limit = new.max_context
    if rotary_scaling is not None and rotary_scaling != config.rotary_scaling:
        original = rotary_scaling.original_length or unscaled_length(config)
        limit = int(rotary_scaling.factor * original)
        if config.rotary_scaling is None:
            limit = max(limit, config.max_length)
        elif limit < config.max_length and not may_shorten:
            raise ValueError(
                f"this rotary scaling reaches {limit:,} tokens, and would replace the model's own,"
                f" which reaches {config.max_length:,}; drop it, or give a factor of at least"
                f" {math.ceil(config.max_length / original)}"
            )
    if length is None:
        return new
    if length > limit and new.rotary_base <= config.rotary_base:
        warnings.warn(
            f"{length:,} tokens are more than the {limit:,} that this model knows, so its loss will"
            " jump there; stretch its positions with YaRN (--rotary-scaling yarn, and a large"
            " enough factor) or a larger rotary base (--rotary-base)",
            stacklevel=3,
        )
    return dataclasses.replace(new, max_length=max(config.max_length, length))
