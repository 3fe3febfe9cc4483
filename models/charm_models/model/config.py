"""What a model is: its family and its sizes."""

import dataclasses
from typing import Any

from charm_jax._base.checks import positive_number, whole_number

FAMILIES = ("llama", "gpt2")


def _check_numbers(config: "RotaryScaling | ModelConfig") -> None:
    """Leaves plain Python numbers, which hash, and which JSON can write."""
    for field in dataclasses.fields(config):
        value = getattr(config, field.name)
        if field.type is float:
            object.__setattr__(config, field.name, positive_number(field.name, value))
        elif field.type is int or (field.type == int | None and value is not None):
            object.__setattr__(config, field.name, whole_number(field.name, value))


@dataclasses.dataclass(frozen=True)
class RotaryScaling:
    """Stretches rotary wavelengths by ``factor``: all of them, or, given ``original_length``,
    only those that are long next to it, as Llama 3 does."""

    factor: float
    original_length: int | None = None
    low_frequency_factor: float = 1.0
    high_frequency_factor: float = 4.0

    def __post_init__(self) -> None:
        _check_numbers(self)


@dataclasses.dataclass(frozen=True)
class ModelConfig:
    """A pre-norm decoder. The defaults are the model that ``charm-jax train`` starts with.

    The ``"llama"`` family has rotary positions, RMSNorm, SwiGLU and no biases. The ``"gpt2"``
    family has a table of ``max_length`` learned positions, LayerNorm, GELU and biases.
    """

    family: str = "llama"
    vocab_size: int = 257
    layers: int = 2
    width: int = 128
    hidden: int = 256
    heads: int = 4
    kv_heads: int = 2
    head_dim: int = 64
    max_length: int = 2048
    tied_embeddings: bool = True
    norm_epsilon: float = 1e-5
    rotary_base: float = 10_000.0
    rotary_scaling: RotaryScaling | None = None

    def __post_init__(self) -> None:
        if self.family not in FAMILIES:
            raise ValueError(f"unknown family {self.family!r}; choose {' or '.join(FAMILIES)}")
        _check_numbers(self)
        if self.heads % self.kv_heads:
            raise ValueError(
                f"{self.heads} heads can't share {self.kv_heads} key heads evenly;"
                f" choose kv_heads that divides {self.heads}"
            )
        if self.family == "llama" and self.head_dim % 2:
            raise ValueError(f"head_dim is {self.head_dim}; rotary positions need an even one")
        if self.family == "gpt2" and self.rotary_scaling:
            raise ValueError("the gpt2 family has no rotary positions; drop rotary_scaling")

    def check_length(self, length: int) -> None:
        if self.family == "gpt2" and length > self.max_length:
            raise ValueError(
                f"length {length} is more than this model's {self.max_length} learned positions;"
                f" use at most {self.max_length} tokens, or a model with rotary positions"
            )

    def flops_per_token(self, length: int) -> int:
        """The matmuls of a forward and a backward pass, with causal attention over ``length``."""
        projections = 2 * (self.heads + self.kv_heads) * self.head_dim
        mlp = (3 if self.family == "llama" else 2) * self.hidden
        layer = self.width * (projections + mlp) + length * self.heads * self.head_dim
        return 6 * (self.layers * layer + self.width * self.vocab_size)


def _gpt3(width: int, heads: int) -> ModelConfig:
    return ModelConfig("gpt2", 50257, 24, width, 4 * width, heads, heads, width // heads)


PRESETS = {
    "tiny": ModelConfig(),
    "gpt3-350m": _gpt3(1024, 16),
    "gpt3-1.3b": _gpt3(2048, 16),
}


def preset(name: str, length: int = 1) -> ModelConfig:
    """A named size, with room for sequences of ``length``."""
    if name not in PRESETS:
        raise ValueError(f"unknown preset {name!r}; choose from {', '.join(PRESETS)}")
    config = PRESETS[name]
    return dataclasses.replace(config, max_length=max(config.max_length, length))


def config_from_dict(fields: dict[str, Any]) -> ModelConfig:
    """The inverse of ``dataclasses.asdict``."""
    scaling = fields["rotary_scaling"]
    return ModelConfig(**{**fields, "rotary_scaling": scaling and RotaryScaling(**scaling)})
