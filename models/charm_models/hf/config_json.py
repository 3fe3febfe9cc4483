"""Translates between ``ModelConfig`` and the ``config.json`` of Hugging Face's GPT-2 and Llama."""

from collections.abc import Mapping

from charm_jax._base.checks import whole_number
from charm_models.hf.hub import Document
from charm_models.model.config import ModelConfig, RotaryScaling

ARCHITECTURES = {"gpt2": "GPT2LMHeadModel", "llama": "LlamaForCausalLM"}

# Fields that change what a model computes, with the values that this one computes. Fields that
# are neither here nor read below leave the logits as they are.
ANY_FAMILY: dict[str, tuple[object, ...]] = {
    "quantization_config": (None,),
    "auto_map": (None,),
    "sliding_window": (None,),
    "pruned_heads": (None, {}),
    "is_encoder_decoder": (False,),
    "add_cross_attention": (False,),
    "is_causal": (True,),
    "tie_word_embeddings": (True, False),
}
SUPPORTED: dict[str, dict[str, tuple[object, ...]]] = {
    "gpt2": {
        "activation_function": ("gelu_new", "gelu_pytorch_tanh", "gelu_fast"),
        "scale_attn_weights": (True,),
        "scale_attn_by_inverse_layer_idx": (False,),
    },
    "llama": {
        "hidden_act": ("silu", "swish"),
        "attention_bias": (False,),
        "mlp_bias": (False,),
        "rope_interleaved": (False,),
        "partial_rotary_factor": (1, None),
    },
}

SIZES = {
    "gpt2": "vocab_size n_layer n_embd n_inner n_head n_positions",
    "llama": "vocab_size num_hidden_layers hidden_size intermediate_size num_attention_heads"
    " num_key_value_heads head_dim max_position_embeddings",
}
DERIVED_IF_NULL = ("n_inner", "num_key_value_heads", "head_dim")


def from_hf(fields: Document) -> ModelConfig:
    family = fields.get("model_type")
    if not isinstance(family, str) or family not in ARCHITECTURES:
        raise ValueError(f"model_type {family!r} is not supported; use a gpt2 or llama model")
    for name in fields.get("architectures") or ():
        if name != ARCHITECTURES[family]:
            raise ValueError(f"architecture {name} is not supported; use a {ARCHITECTURES[family]}")
    _refuse_unsupported(fields, ANY_FAMILY | SUPPORTED[family])
    for name in SIZES[family].split():
        if name in fields and not (fields[name] is None and name in DERIVED_IF_NULL):
            whole_number(name, fields[name])
    try:
        return _gpt2(fields) if family == "gpt2" else _llama(fields)
    except KeyError as error:
        raise ValueError(f"the field {error} is missing; add it") from error


def _refuse_unsupported(fields: Document, supported: Mapping[str, tuple[object, ...]]) -> None:
    for name, values in supported.items():
        if name in fields and fields[name] not in values:
            raise ValueError(
                f"{name} = {fields[name]!r} is not supported;"
                f" use a model that has {name} = {values[0]!r}"
            )


def _gpt2(fields: Document) -> ModelConfig:
    width, heads = fields["n_embd"], fields["n_head"]
    return ModelConfig(
        family="gpt2",
        vocab_size=fields["vocab_size"],
        layers=fields["n_layer"],
        width=width,
        hidden=fields.get("n_inner") or 4 * width,
        heads=heads,
        kv_heads=heads,
        head_dim=width // heads,
        max_length=fields["n_positions"],
        tied_embeddings=fields.get("tie_word_embeddings", True),
        norm_epsilon=fields.get("layer_norm_epsilon", 1e-5),
    )


def _llama(fields: Document) -> ModelConfig:
    width, heads = fields["hidden_size"], fields["num_attention_heads"]
    # transformers 5 gathers in rope_parameters what version 4 has in rope_theta and rope_scaling.
    rotary = fields.get("rope_scaling") or fields.get("rope_parameters") or {}
    if not isinstance(rotary, Mapping):
        raise ValueError(f"rope_scaling is {rotary!r}; give an object with a rope_type, or null")
    return ModelConfig(
        family="llama",
        vocab_size=fields["vocab_size"],
        layers=fields["num_hidden_layers"],
        width=width,
        hidden=fields["intermediate_size"],
        heads=heads,
        kv_heads=fields.get("num_key_value_heads") or heads,
        head_dim=fields.get("head_dim") or width // heads,
        max_length=fields.get("max_position_embeddings", 2048),
        tied_embeddings=fields.get("tie_word_embeddings", False),
        norm_epsilon=fields.get("rms_norm_eps", 1e-6),
        rotary_base=rotary.get("rope_theta", fields.get("rope_theta", 10_000.0)),
        rotary_scaling=_rotary_scaling(rotary),
    )


def _rotary_scaling(rotary: Document) -> RotaryScaling | None:
    _refuse_unsupported(rotary, {"partial_rotary_factor": (1, None)})
    kind = rotary.get("rope_type", rotary.get("type", "default"))
    if kind == "default":
        return None
    if kind == "linear":
        return RotaryScaling(rotary["factor"])
    if kind == "llama3":
        return RotaryScaling(
            rotary["factor"],
            rotary["original_max_position_embeddings"],
            rotary["low_freq_factor"],
            rotary["high_freq_factor"],
        )
    raise ValueError(
        f"rope_scaling of rope_type {kind!r} is not supported;"
        " use a model with linear, llama3 or none"
    )


def to_hf(config: ModelConfig) -> dict[str, object]:
    shared: dict[str, object] = {
        "model_type": config.family,
        "architectures": [ARCHITECTURES[config.family]],
        "vocab_size": config.vocab_size,
        "tie_word_embeddings": config.tied_embeddings,
        "torch_dtype": "float32",
    }
    if config.width % config.heads:
        raise ValueError(
            f"can't export width {config.width} with {config.heads} heads;"
            " transformers needs heads that divide the width"
        )
    if config.family == "llama":
        return shared | {
            "num_hidden_layers": config.layers,
            "hidden_size": config.width,
            "intermediate_size": config.hidden,
            "num_attention_heads": config.heads,
            "num_key_value_heads": config.kv_heads,
            "head_dim": config.head_dim,
            "max_position_embeddings": config.max_length,
            "rms_norm_eps": config.norm_epsilon,
            "rope_theta": config.rotary_base,
            "rope_scaling": _scaling_fields(config.rotary_scaling),
        }
    if config.kv_heads != config.heads or config.heads * config.head_dim != config.width:
        raise ValueError(
            "can't export this gpt2 model: transformers needs as many key heads as heads,"
            " and heads × head_dim equal to the width"
        )
    return shared | {
        "n_layer": config.layers,
        "n_embd": config.width,
        "n_inner": config.hidden,
        "n_head": config.heads,
        "n_positions": config.max_length,
        "layer_norm_epsilon": config.norm_epsilon,
    }


def _scaling_fields(scaling: RotaryScaling | None) -> dict[str, object] | None:
    if scaling is None:
        return None
    if scaling.original_length is None:
        return {"rope_type": "linear", "factor": scaling.factor}
    return {
        "rope_type": "llama3",
        "factor": scaling.factor,
        "original_max_position_embeddings": scaling.original_length,
        "low_freq_factor": scaling.low_frequency_factor,
        "high_freq_factor": scaling.high_frequency_factor,
    }
