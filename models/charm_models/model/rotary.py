"""Rotary positions (RoPE), and the scalings that extend a model's context."""

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jax import Array

from charm_jax._base import rotary
from charm_models._base.fields import check_fields


@dataclasses.dataclass(frozen=True)
class RotaryScaling:
    """Stretches RoPE's wavelengths by ``factor``.

    Without ``original_length`` all are stretched, which is linear position interpolation. With it,
    only those that are long compared with that length are, as in Llama 3.
    """

    factor: float
    original_length: int | None = None
    low_frequency_factor: float = 1.0
    high_frequency_factor: float = 4.0

    def __post_init__(self) -> None:
        check_fields(self)


@dataclasses.dataclass(frozen=True)
class YaRN:
    """YaRN's scaling of RoPE.

    Frequencies that make fewer than ``beta_slow`` rotations in ``original_length`` tokens are
    divided by ``factor``. Those that make more than ``beta_fast`` are kept, and the rest are
    interpolated. With ``truncate``, the interpolation starts and ends on whole channels.

    Queries and keys are multiplied by ``attention_factor``, by default ``1 + ln(factor) / 10``.
    """

    factor: float
    original_length: int
    beta_fast: float = 32.0
    beta_slow: float = 1.0
    attention_factor: float | None = None
    truncate: bool = True

    def __post_init__(self) -> None:
        check_fields(self)
        if self.beta_fast < self.beta_slow:
            raise ValueError(
                f"beta_fast is {self.beta_fast}; give at least beta_slow, {self.beta_slow}"
            )


Scaling = RotaryScaling | YaRN
Rotation = Callable[[Array], Array]  # Applies RoPE to queries or keys, [B, T, N, H].


class Rotary(NamedTuple):
    """One layer's RoPE settings. It rotates the first ``channels`` of each head."""

    channels: int
    base: float
    scaling: Scaling | None

    def frequencies(self) -> np.ndarray:
        """The angle per position of each pair of channels, in radians, after scaling."""
        plain, scaling = rotary.frequencies(self.channels, self.base), self.scaling
        if scaling is None:
            return plain
        kept = np.zeros_like(plain)
        if isinstance(scaling, YaRN):
            kept = np.interp(np.arange(len(plain)), self._blended_channels(scaling), [1, 0])
        elif scaling.original_length:
            turns = scaling.original_length * plain / (2 * math.pi)
            ends = scaling.low_frequency_factor, scaling.high_frequency_factor
            kept = np.interp(turns, ends, [0, 1])
        return plain * (kept + (1 - kept) / scaling.factor)

    @property
    def logit_scale(self) -> float:
        """What the rotated channels' share of attention's logits is multiplied by."""
        if not isinstance(self.scaling, YaRN):
            return 1.0
        return (self.scaling.attention_factor or yarn_attention_factor(self.scaling.factor)) ** 2

    def _blended_channels(self, yarn: YaRN) -> tuple[float, float]:
        first, last = (
            self.channels / 2 * math.log(yarn.original_length / (2 * math.pi * turns), self.base)
            for turns in (yarn.beta_fast, yarn.beta_slow)
        )
        if yarn.truncate:
            first, last = math.floor(first), math.ceil(last)
        first = max(first, 0)
        return first, max(min(last, self.channels - 1), first + 1e-3)


def rotation(positions: Array, frequencies: Array | np.ndarray) -> Rotation:
    """RoPE at ``positions [B or 1, T]``, with the angles computed once. Layers that differ in their
    ``frequencies`` select them by the traced layer number."""
    return rotary.rotation(positions, frequencies)  # type: ignore[arg-type]


def yarn_attention_factor(factor: float, strength: float = 1.0) -> float:
    return 1 + strength * math.log(max(factor, 1)) / 10
