"""A model's configuration: its family, its sizes and its features, and the presets."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, get_args

from charm_jax._base.checks import whole_number
from charm_models._base.fields import check_fields
from charm_models.model.families import FAMILIES
from charm_models.model.families.family import Activation, Features, LayerType, NormKind, each_layer
from charm_models.model.rotary import Rotary, RotaryScaling, Scaling, YaRN

FEATURES = tuple(field.name for field in dataclasses.fields(Features))

# The matrices that LoRA can adapt, and PEFT's names for those of a Llama and of a Qwen3.5.
ATTENTION_TARGETS = {"query": "q_proj", "key": "k_proj", "value": "v_proj", "out": "o_proj"}
MLP_TARGETS = {"gate": "gate_proj", "up": "up_proj", "down": "down_proj"}
LINEAR_TARGETS = {
    "qkv": "in_proj_qkv",
    "output_gate": "in_proj_z",
    "beta": "in_proj_b",
    "decay": "in_proj_a",
    "readout": "out_proj",
}
LORA_TARGETS = ATTENTION_TARGETS | MLP_TARGETS | LINEAR_TARGETS
NO_LORA: dict[str, Any] = {
    "lora_rank": None,
    "lora_alpha": None,
    "lora_targets": None,
    "lora_tokens": (),
    "frozen_dtype": "float32",
}


class SpecialTokens(NamedTuple):
    """Ids that a pretrained model's config names. They are only kept for its export."""

    bos_token_id: int | None = None
    eos_token_id: int | tuple[int, ...] | None = None
    pad_token_id: int | None = None


class LayerKind(NamedTuple):
    """What may differ from one layer's attention to the next."""

    window: int | None
    rotary: Rotary | None


@dataclasses.dataclass(frozen=True)
class ModelConfig:
    """A pre-norm decoder. The defaults are the model that ``charm-jax train`` starts with.

    Attributes:
        family: ``"llama"``, ``"gpt2"``, ``"mistral"``, ``"qwen2"``, ``"qwen3"``, ``"qwen3_5"`` or
            ``"gemma3"``.
        max_length: The longest sequences that it was trained on, or its learned positions.
        windows: How many tokens a query sees, itself included, in each layer of softmax
            attention; None is full attention. A pattern shorter than those layers repeats.
        window_rotary_base: Gives the layers with a window rotary positions of their own, with
            ``window_rotary_scaling``.
        attention_scale: Multiplies ``q·k``; ``1 / sqrt(head_dim)`` by default.
        linear_heads, linear_key_heads: Linear attention's heads of values, and those of queries
            and keys, which groups of the first share.
        linear_key_dim, linear_value_dim: The sizes of those heads.
        conv_size: How many tokens the convolution before linear attention spans.
        lora_rank: The rank of the adapter on each of ``lora_targets``, which by default are all
            the blocks' matrices. An adapter's result is scaled by ``lora_alpha / lora_rank``, by
            default 1.
        lora_tokens: The tokens whose rows of the embeddings are trained with the adapters.
        frozen_dtype: The dtype of the frozen matrices and embeddings under LoRA.
        other_fields: The fields of a pretrained model's ``config.json`` that are not used here,
            as JSON. They are kept only so that an export can write them back.
        multimodal: The model was read out of a checkpoint that also sees images.

    The fields from ``norm`` on are those of `Features`, and None stands for the family's own.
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
    rotary_scaling: Scaling | None = None
    _: dataclasses.KW_ONLY
    windows: tuple[int | None, ...] = (None,)
    window_rotary_base: float | None = None
    window_rotary_scaling: Scaling | None = None
    attention_scale: float | None = None
    linear_heads: int = 4
    linear_key_heads: int = 2
    linear_key_dim: int = 128
    linear_value_dim: int = 128
    conv_size: int = 4
    lora_rank: int | None = None
    lora_alpha: float | None = None
    lora_targets: tuple[str, ...] | None = None
    lora_tokens: tuple[int, ...] = ()
    frozen_dtype: str = "float32"
    other_fields: str = dataclasses.field(default="", compare=False)
    special_tokens: SpecialTokens = dataclasses.field(default=SpecialTokens(), compare=False)
    multimodal: bool = dataclasses.field(default=False, compare=False)

    norm: NormKind | None = None
    norm_from_one: bool | None = None
    post_norms: bool | None = None
    qk_norm: bool | None = None
    activation: Activation | None = None
    gated: bool | None = None
    biases: bool | None = None
    qkv_biases: bool | None = None
    learned_positions: bool | None = None
    scaled_embeddings: bool | None = None
    gated_attention: bool | None = None
    rotary_fraction: float | None = None
    layer_types: tuple[LayerType, ...] | None = None

    def __post_init__(self) -> None:
        if self.family not in FAMILIES:
            raise ValueError(f"unknown family {self.family!r}; choose from {', '.join(FAMILIES)}")
        check_fields(self)
        for name, allowed in [("norm", get_args(NormKind)), ("activation", get_args(Activation))]:
            if (value := getattr(self, name)) not in (None, *allowed):
                raise ValueError(f"unknown {name} {value!r}; choose {' or '.join(allowed)}")
        if self.heads % self.kv_heads:
            raise ValueError(
                f"{self.heads} heads can't share {self.kv_heads} key heads evenly;"
                f" choose kv_heads that divides {self.heads}"
            )
        if not isinstance(self.windows, tuple | list) or not 0 < len(self.windows) <= self.layers:
            raise ValueError(
                f"windows is {self.windows!r}; give a tuple of 1 to {self.layers} sizes or Nones"
            )
        windows = (w if w is None else whole_number("a window", w, 1, 2**30) for w in self.windows)
        object.__setattr__(self, "windows", tuple(windows))
        self._check_layer_types()
        self._check_rotary()
        self._check_lora()

    def _check_layer_types(self) -> None:
        if (types := self.layer_types) is not None:
            allowed = get_args(LayerType)
            if not (isinstance(types, tuple | list) and types and all(t in allowed for t in types)):
                raise ValueError(
                    f"layer_types is {types!r}; give a tuple of {' and '.join(map(repr, allowed))}"
                )
            object.__setattr__(self, "layer_types", tuple(types))
        if self.linear_heads % self.linear_key_heads:
            raise ValueError(
                f"{self.linear_heads} linear_heads can't share {self.linear_key_heads} key heads"
                f" evenly; choose linear_key_heads that divides {self.linear_heads}"
            )

    def _check_lora(self) -> None:
        last = self.vocab_size - 1
        tokens = {whole_number("a token of lora_tokens", n, 0, last) for n in self.lora_tokens}
        object.__setattr__(self, "lora_tokens", tuple(sorted(tokens)))
        if self.lora_targets is not None:
            object.__setattr__(self, "lora_targets", lora_targets(self.lora_targets))
            for name in self.lora_targets or ():
                if name not in self._matrices:
                    raise ValueError(f"this {self.family} has no {name}; drop that LoRA target")
        if self.frozen_dtype not in ("float32", "bfloat16"):
            raise ValueError(f"frozen_dtype is {self.frozen_dtype!r}; choose float32 or bfloat16")
        for name, unset in NO_LORA.items():
            if not self.lora_rank and getattr(self, name) != unset:
                raise ValueError(f"{name} has no use without a lora_rank; give one")

    def _check_rotary(self) -> None:
        for name in ("rotary_scaling", "window_rotary_scaling"):
            if not isinstance(value := getattr(self, name), Scaling | None):
                raise ValueError(f"{name} is {value!r}; give a RotaryScaling or a YaRN")
        if self.window_rotary_scaling and not self.window_rotary_base:
            raise ValueError("window_rotary_scaling needs a window_rotary_base; give one")
        if self.features.learned_positions:
            for name in ("rotary_scaling", "window_rotary_base", "rotary_fraction"):
                if getattr(self, name):
                    raise ValueError(f"this {self.family} has no rotary positions; drop {name}")
        elif self.features.rotary_fraction == 1 and self.head_dim % 2:
            raise ValueError(f"head_dim is {self.head_dim}; rotary positions need an even one")
        elif self.rotary_dim % 2 or not 0 < self.rotary_dim <= self.head_dim:
            raise ValueError(
                f"a rotary_fraction of {self.features.rotary_fraction} is {self.rotary_dim} of a"
                f" head's {self.head_dim} channels; rotate an even number of them, from 2 to all"
            )
        elif any(
            kind.rotary and kind.rotary.base <= 1 and isinstance(kind.rotary.scaling, YaRN)
            for kind in self.layer_kinds
        ):
            raise ValueError("YaRN can't scale a rotary base of 1 or less; give a larger base")

    @property
    def features(self) -> Features:
        """The family's features, overridden by those that this config sets."""
        own = {name: value for name in FEATURES if (value := getattr(self, name)) is not None}
        return dataclasses.replace(FAMILIES[self.family].features, **own)

    @property
    def adapted(self) -> tuple[str, ...]:
        """The names of the matrices that have an adapter."""
        return (self.lora_targets or self._matrices) if self.lora_rank else ()

    @property
    def _matrices(self) -> tuple[str, ...]:
        return (
            *(ATTENTION_TARGETS if self.layers_of("attention") else ()),
            *(name for name in MLP_TARGETS if name != "gate" or self.features.gated),
            *(LINEAR_TARGETS if self.layers_of("linear_attention") else ()),
        )

    @property
    def lora_scale(self) -> float:
        return self.lora_alpha / self.lora_rank if self.lora_alpha and self.lora_rank else 1.0

    def without_lora(self) -> "ModelConfig":
        return dataclasses.replace(self, **NO_LORA)

    def layers_of(self, layer_type: LayerType) -> list[int]:
        """The numbers of the layers of this type."""
        types = each_layer(self.features.layer_types, self.layers)
        return [number for number, each in enumerate(types) if each == layer_type]

    @property
    def distinct_layer_types(self) -> tuple[LayerType, ...]:
        return tuple(each for each in get_args(LayerType) if self.layers_of(each))

    def with_only(self, layer_type: LayerType) -> "ModelConfig":
        """The config from which a `Block` of this type is made."""
        if self.distinct_layer_types == (layer_type,):
            return self
        return dataclasses.replace(self.without_lora(), layer_types=(layer_type,))

    @property
    def rotary_dim(self) -> int:
        """How many of a head's channels, the first ones, RoPE rotates."""
        return int(self.head_dim * self.features.rotary_fraction)

    @property
    def query_dim(self) -> int:
        """What the query projection gives each head: its query, and then any gate."""
        return self.head_dim * (2 if self.features.gated_attention else 1)

    @property
    def linear_qkv_dims(self) -> tuple[int, int, int]:
        """The channels of one key head of linear attention: a query, a key, and the values of all
        the heads that share them."""
        values = self.linear_heads // self.linear_key_heads * self.linear_value_dim
        return self.linear_key_dim, self.linear_key_dim, values

    @property
    def linear_qkv_dim(self) -> int:
        return sum(self.linear_qkv_dims)

    @property
    def layer_kinds(self) -> tuple[LayerKind, ...]:
        """The attention settings of each entry of ``windows``. The pattern repeats over the
        layers of softmax attention."""

        def rotary(window: int | None) -> Rotary | None:
            if self.features.learned_positions:
                return None
            if window and self.window_rotary_base:
                return Rotary(self.rotary_dim, self.window_rotary_base, self.window_rotary_scaling)
            return Rotary(self.rotary_dim, self.rotary_base, self.rotary_scaling)

        return tuple(LayerKind(window, rotary(window)) for window in self.windows)

    @property
    def max_context(self) -> int:
        """The longest sequence that the model supports: its trained length, or more by RoPE
        scaling.
        """
        scaling = self.rotary_scaling
        stretched = scaling.factor * (scaling.original_length or 0) if scaling else 0
        return max(self.max_length, int(stretched))

    def check_length(self, length: int) -> None:
        if self.features.learned_positions and length > self.max_length:
            raise ValueError(
                f"length {length} is more than this model's {self.max_length} learned positions;"
                f" use at most {self.max_length} tokens, or a model with rotary positions"
            )

    def flops_per_token(self, length: int) -> int:
        """The matmul FLOPs of a forward and a backward pass, with causal attention over ``length``.

        Under LoRA the frozen matrices get no gradient, and the adapters are not counted. Linear
        attention counts as its recurrence, token by token: the three products with its state.
        """
        softmax, linear = len(self.layers_of("attention")), len(self.layers_of("linear_attention"))
        projections = softmax * (
            self.heads * self.query_dim + (self.heads + 2 * self.kv_heads) * self.head_dim
        ) + linear * (
            self.linear_key_heads * self.linear_qkv_dim
            + 2 * self.linear_heads * (self.linear_value_dim + 1)
        )
        mlp = (3 if self.features.gated else 2) * self.hidden
        matrices = self.width * (projections + self.layers * mlp + self.vocab_size)
        states = linear * self.linear_heads * self.linear_key_dim * self.linear_value_dim
        repeats, rest = divmod(softmax, len(self.windows))
        seen = [min(window or length, length) for window in self.windows]
        keys = [2 * n - n * n // length for n in seen]  # Twice what a query sees on average.
        pairs = (repeats * sum(keys) + sum(keys[:rest])) * self.heads * self.head_dim
        return (4 if self.lora_rank else 6) * matrices + 6 * pairs + 18 * states


def lora_targets(given: Sequence[str]) -> tuple[str, ...]:
    """Normalises LoRA targets, given by our names or PEFT's, to our names in a fixed order."""
    known = [*LORA_TARGETS, *LORA_TARGETS.values()]
    if isinstance(given, str) or not given or any(name not in known for name in given):
        raise ValueError(f"the LoRA targets are {given!r}; list some of {', '.join(known)}")
    return tuple(ours for ours, theirs in LORA_TARGETS.items() if {ours, theirs} & set(given))


def _gpt3(width: int, heads: int) -> ModelConfig:
    return ModelConfig("gpt2", 50257, 24, width, 4 * width, heads, heads, width // heads)


PRESETS = {
    "tiny": ModelConfig(),
    "gpt3-350m": _gpt3(1024, 16),
    "gpt3-1.3b": _gpt3(2048, 16),
    "llama3-8b": ModelConfig(
        "llama", 128_256, 32, 4096, 14_336, 32, 8, 128, 8192, False, rotary_base=500_000.0
    ),
}


def preset(name: str, length: int = 1) -> ModelConfig:
    """A named size, with room for sequences of ``length``."""
    if name not in PRESETS:
        raise ValueError(f"unknown preset {name!r}; choose from {', '.join(PRESETS)}")
    config = PRESETS[name]
    return dataclasses.replace(config, max_length=max(config.max_length, length))


def config_to_dict(config: ModelConfig) -> dict[str, Any]:
    """The config as a JSON object. Keyword-only fields that have their defaults are left out."""
    fields = dataclasses.asdict(config)
    return {
        field.name: fields[field.name]
        for field in dataclasses.fields(config)
        if not field.kw_only or getattr(config, field.name) != field.default
    }


def config_from_dict(fields: Mapping[str, Any]) -> ModelConfig:
    """The inverse of `config_to_dict`, and of ``dataclasses.asdict``."""
    fields = dict(fields)
    for name in ("rotary_scaling", "window_rotary_scaling"):
        if scaling := fields.get(name):
            fields[name] = (YaRN if "beta_fast" in scaling else RotaryScaling)(**scaling)
    ids = (tuple(x) if isinstance(x, list) else x for x in fields.pop("special_tokens", ()))
    return ModelConfig(**fields, special_tokens=SpecialTokens._make((*ids, None, None, None)[:3]))
