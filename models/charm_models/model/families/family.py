"""What describes a family: its features, and its names in Hugging Face's files."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

from charm_jax._base.checks import whole_number

NormKind = Literal["layer", "rms"]
Activation = Literal["silu", "gelu"]
Fields = Mapping[str, Any]  # Of a config.json, or of a ModelConfig.
Windows = Sequence[int | None]
HEAD = "lm_head.weight"
FULL, SLIDING = "full_attention", "sliding_attention"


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


@dataclasses.dataclass(frozen=True)
class Family:
    """How Hugging Face's files describe a family of models.

    Attributes:
        tensors: From each weight's stored name to its key in the safetensors files, without
            ``prefix`` and with ``{}`` for the layer. Weights that share a key are concatenated.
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


def read_windows(fields: Fields, window: int | None, slides: Callable[[int], bool]) -> Windows:
    """The layers' windows, from ``layer_types`` or else from ``slides(layer)``, as a pattern."""
    layers = fields["num_hidden_layers"]
    types = fields.get("layer_types") or [SLIDING if slides(n) else FULL for n in range(layers)]
    if not isinstance(types, list) or len(types) != layers:
        raise ValueError(
            f"layer_types is {types!r}; give a list of one for each of {layers} layers"
        )
    for kind in types:
        if kind not in (FULL, SLIDING):
            raise ValueError(f"layer_types has {kind!r}, which is not supported; use {FULL}")
    if SLIDING in types:
        whole_number("sliding_window", window)
    return shortest_pattern([window if kind == SLIDING else None for kind in types])


def write_windows(config: Fields) -> Fields:
    windows = each_layer(config["windows"], config["layers"])
    return {
        "sliding_window": next(filter(None, windows), None),
        "layer_types": [SLIDING if window else FULL for window in windows],
    }


def each_layer(pattern: Windows, layers: int) -> list[int | None]:
    return [pattern[n % len(pattern)] for n in range(layers)]


def shortest_pattern(windows: list[int | None]) -> Windows:
    starts = (tuple(windows[:n]) for n in range(1, len(windows) + 1))
    return next(start for start in starts if each_layer(start, len(windows)) == windows)
