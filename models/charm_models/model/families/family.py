"""What describes a family: its features, and its names in Hugging Face's files."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, TypeVar

from charm_jax._base.checks import whole_number

NormKind = Literal["layer", "rms"]
Activation = Literal["silu", "gelu"]
LayerType = Literal["attention", "linear_attention"]
Entry = TypeVar("Entry")
Fields = Mapping[str, Any]  # Of a config.json, or of a ModelConfig.
Windows = Sequence[int | None]
HEAD = "lm_head.weight"
FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"


@dataclasses.dataclass(frozen=True)
class Features:
    """How the layers are built. The defaults are Llama's.

    Attributes:
        norm: RMSNorm, or LayerNorm, which has a bias.
        norm_from_one: A norm multiplies by one plus its scale.
        post_norms: Attention's and the MLP's results have a norm too.
        qk_norm: Each head of the queries and the keys is normalised.
        activation: The MLP's activation. GELU is the tanh approximation.
        gated: The MLP is a gated linear unit, such as SwiGLU.
        biases, qkv_biases: Every projection has a bias, or the query, key and value ones do.
        learned_positions: A table of ``max_length`` positions, in place of rotary ones.
        scaled_embeddings: Embeddings are multiplied by the square root of the width.
        gated_attention: Attention's result is multiplied by a sigmoid gate, which is projected
            together with the queries.
        rotary_fraction: The share of each head's channels that RoPE rotates.
        layer_types: What mixes the tokens in each layer, softmax attention or linear attention, as
            a pattern that repeats.
    """

    norm: NormKind = "rms"
    norm_from_one: bool = False
    post_norms: bool = False
    qk_norm: bool = False
    activation: Activation = "silu"
    gated: bool = True
    biases: bool = False
    qkv_biases: bool = False
    learned_positions: bool = False
    scaled_embeddings: bool = False
    gated_attention: bool = False
    rotary_fraction: float = 1.0
    layer_types: tuple[LayerType, ...] = ("attention",)


@dataclasses.dataclass(frozen=True)
class Multimodal:
    """How Hugging Face's files describe a family's models that also see images. Their text model
    is under ``text_config``, and is all that is read.

    Attributes:
        other_tensors: How the keys of the tensors outside the text model start.
        other_parts: What those tensors are, for messages.
        peft_prefix: `Family.prefix` in the model that ``AutoModelForCausalLM`` makes of the files.
    """

    model_type: str
    architecture: str
    other_tensors: tuple[str, ...]
    other_parts: str
    peft_prefix: str


@dataclasses.dataclass(frozen=True)
class Family:
    """How Hugging Face's files describe a family of models.

    Attributes:
        tensors: From each weight's stored name to its key in the safetensors files, without
            ``prefix`` and with ``{}`` for the layer. A layer's weights that share a key are
            concatenated.
        transposed: The layers' matrices are stored as ``[out, in]``.
        fields: Each `ModelConfig` field's name in ``config.json``.
        defaults: What ``transformers`` takes for the fields that ``config.json`` leaves out.
        supported: Fields that change what a model computes, with the values that are implemented.
        read: The remaining `ModelConfig` fields, from those of ``config.json``.
        write: The inverse of ``read``.
        window_rotary: ``config.json`` has separate rotary settings for the layers with a window.
        heads_divide_width: ``transformers`` requires the number of heads to divide the width.
    """

    model_type: str
    architecture: str
    features: Features
    prefix: str
    tensors: Mapping[str, str]
    transposed: bool
    fields: Mapping[str, str]
    defaults: Fields
    supported: Mapping[str, tuple[object, ...]]
    read: Callable[[Fields], Fields] = lambda fields: {}
    write: Callable[[Fields], Fields] = lambda config: {}
    window_rotary: bool = False
    heads_divide_width: bool = False
    multimodal: Multimodal | None = None


def read_layer_types(
    fields: Fields, allowed: Sequence[str], usual: Callable[[int], str]
) -> list[str]:
    """Each layer's entry in ``layer_types``, or ``usual(layer)`` if there is no such field."""
    layers = fields["num_hidden_layers"]
    types = fields.get("layer_types") or [usual(n) for n in range(layers)]
    if not isinstance(types, list) or len(types) != layers:
        raise ValueError(
            f"layer_types is {types!r}; give a list of one for each of {layers} layers"
        )
    for kind in types:
        if kind not in allowed:
            raise ValueError(f"layer_types has {kind!r}, which is not supported; use {FULL}")
    return types


def read_windows(fields: Fields, window: int | None, slides: Callable[[int], bool]) -> Windows:
    """The layers' windows, from ``layer_types`` or else from ``slides(layer)``, as a pattern."""
    types = read_layer_types(fields, (FULL, SLIDING), lambda n: SLIDING if slides(n) else FULL)
    if SLIDING in types:
        whole_number("sliding_window", window)
    return shortest_pattern([window if kind == SLIDING else None for kind in types])


def write_windows(config: Fields) -> Fields:
    windows = each_layer(config["windows"], config["layers"])
    return {
        "sliding_window": next(filter(None, windows), None),
        "layer_types": [SLIDING if window else FULL for window in windows],
    }


def each_layer(pattern: Sequence[Entry], layers: int) -> list[Entry]:
    return [pattern[n % len(pattern)] for n in range(layers)]


def shortest_pattern(entries: list[Entry]) -> tuple[Entry, ...]:
    starts = (tuple(entries[:n]) for n in range(1, len(entries) + 1))
    return next(start for start in starts if each_layer(start, len(entries)) == entries)
