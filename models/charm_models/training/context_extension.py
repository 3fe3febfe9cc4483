"""Context extension: a pretrained model's config, for longer sequences than it knows."""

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
    """With room for ``length``, and the rotary settings that are given in place of its own.

    Layers that have rotary settings of their own for their window keep them. A scaling that
    reaches less far than the one that it replaces is refused, unless it ``may_shorten``.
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
    reach = new.reach
    if rotary_scaling is not None and rotary_scaling != config.rotary_scaling:
        original = rotary_scaling.original_length or unscaled_length(config)
        reach = int(rotary_scaling.factor * original)
        if config.rotary_scaling is None:
            reach = max(reach, config.max_length)
        elif reach < config.max_length and not may_shorten:
            raise ValueError(
                f"this rotary scaling reaches {reach:,} tokens, and would replace the model's own,"
                f" which reaches {config.max_length:,}; drop it, or give a factor of at least"
                f" {math.ceil(config.max_length / original)}"
            )
    if length is None:
        return new
    if length > reach and new.rotary_base <= config.rotary_base:
        warnings.warn(
            f"{length:,} tokens are more than the {reach:,} that this model knows, so its loss will"
            " jump there; stretch its positions with YaRN (--rotary-scaling yarn, and a large"
            " enough factor) or a larger rotary base (--rotary-base)",
            stacklevel=3,
        )
    return dataclasses.replace(new, max_length=max(config.max_length, length))
