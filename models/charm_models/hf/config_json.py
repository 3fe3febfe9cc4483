"""Translates between ``ModelConfig`` and Hugging Face's ``config.json``, by a family's tables."""

import json
import re
import warnings
from typing import Any

from charm_jax._base.checks import whole_number
from charm_models.hf import multimodal, rotary_json
from charm_models.hf.hub import JsonObject
from charm_models.model.config import ModelConfig, SpecialTokens
from charm_models.model.families import FAMILIES
from charm_models.model.families.family import Family, each_layer

# Fields that change what a model computes, with the values that this one computes.
ANY_FAMILY: dict[str, tuple[object, ...]] = {
    "quantization_config": (None,),
    "auto_map": (None,),
    "pruned_heads": (None, {}),
    "per_layer_config": (None, {}),
    "is_encoder_decoder": (False,),
    "add_cross_attention": (False,),
    "is_causal": (True,),
    "tie_word_embeddings": (True, False),
}
DROPOUT = ("attention_dropout", "attn_pdrop", "embd_pdrop", "resid_pdrop", "hidden_dropout")
# Fields that leave the logits as they are. Any that is not here or in a table gets a warning.
HARMLESS = re.compile(
    r"_.*|.*_(token_id|version|config_version)|summary_.*|unsloth_.*|transformers\.js_config"
    r"|initializer_range|use_cache|cache_implementation|pretraining_tp|n_ctx|is_llama_config"
    r"|task_specific_params|id2label|label2id|reorder_and_upcast_attn|gradient_checkpointing"
    r"|output_past|max_length|max_new_tokens|do_sample|temperature|top_[kp]|use_mrope|tokenizer_class"
    rf"|{'|'.join(DROPOUT)}"
)
# Fields that are read outside the families' tables, or that describe the files which they came in.
NOT_KEPT = {
    *("model_type", "architectures", "layer_types", *SpecialTokens._fields),
    *("rope_scaling", "rope_parameters", "partial_rotary_factor", "rope_interleaved"),
    *("original_max_position_embeddings", "_sliding_window_pattern"),
    *("dtype", "torch_dtype", "transformers_version", "_name_or_path", "charm_tokenizer"),
}
SIZES = ("vocab_size", "layers", "width", "hidden", "heads", "kv_heads", "head_dim", "max_length")
LINEAR_SIZES = (
    "linear_heads",
    "linear_key_heads",
    "linear_key_dim",
    "linear_value_dim",
    "conv_size",
)
DERIVED_IF_NULL = ("n_inner", "num_key_value_heads", "head_dim")
MAX_LAYERS = 10_000


def from_hf(given: JsonObject) -> ModelConfig:
    own: dict[str, Any] = {"multimodal": multimodal.is_multimodal(given)}
    given = multimodal.text_config(given)
    types, kind = {f.model_type: name for name, f in FAMILIES.items()}, given.get("model_type")
    if not isinstance(kind, str) or kind not in types:
        known = ", ".join([*types, *multimodal.FAMILY_BY_TYPE])
        why = ", nor is any mixture of experts" * ("moe" in str(kind) or kind == "mixtral")
        raise ValueError(f"model_type {kind!r} is not supported{why}; use one of {known}")
    family = FAMILIES[types[kind]]
    for name in given.get("architectures") or ():
        if name != family.architecture:
            raise ValueError(f"architecture {name} is not supported; use a {family.architecture}")
    for name, values in {**ANY_FAMILY, **family.supported}.items():
        if name in given and given[name] not in values:
            raise ValueError(
                f"{name} = {given[name]!r} is not supported;"
                f" use a model that has {name} = {values[0]!r}"
            )
    fields = {**family.defaults, **given}
    try:
        for ours, theirs in family.fields.items():
            if theirs in DERIVED_IF_NULL and fields.get(theirs) is None:
                continue
            most = MAX_LAYERS if ours == "layers" else None
            value = fields[theirs]
            is_size = ours in SIZES + LINEAR_SIZES
            own[ours] = whole_number(theirs, value, most=most) if is_size else value
        own = {"kv_heads": own["heads"], "head_dim": own["width"] // own["heads"], **own}
        if not family.features.learned_positions:
            own |= rotary_json.read(fields, family)
        own |= family.read(fields)
    except KeyError as error:
        raise ValueError(f"the field {error} is missing; add it") from error
    own |= {"special_tokens": _special_tokens(given), "other_fields": _other_fields(given, family)}
    return ModelConfig(types[kind], **own)


def _other_fields(given: JsonObject, family: Family) -> str:
    known = {*NOT_KEPT, *ANY_FAMILY, *family.fields.values(), *family.defaults, *family.supported}
    other = {name: value for name, value in given.items() if name not in known}
    if unapplied := [name for name in other if other[name] and not HARMLESS.fullmatch(name)]:
        warnings.warn(
            f"config.json has {', '.join(unapplied)}, which is not applied here, so results may"
            " differ from those of a program that applies it; an export keeps it",
            stacklevel=3,
        )
    return json.dumps(other) if other else ""


def _special_tokens(fields: JsonObject) -> SpecialTokens:
    def ids(value: Any) -> Any:
        if isinstance(value, list) and all(isinstance(each, int) for each in value):
            return tuple(value)
        return value if isinstance(value, int) else None

    return SpecialTokens._make(ids(fields.get(name)) for name in SpecialTokens._fields)


def to_hf(config: ModelConfig) -> dict[str, object]:
    """The fields of ``config.json``. Refuses a config that its family's format can't express."""
    family = FAMILIES[config.family]
    if config.width % config.heads and family.heads_divide_width:
        raise ValueError(
            f"can't export width {config.width} with {config.heads} heads;"
            " transformers needs heads that divide the width"
        )
    fields: dict[str, object] = {
        "model_type": family.model_type,
        "architectures": [family.architecture],
        **{theirs: getattr(config, ours) for ours, theirs in family.fields.items()},
        **family.write(vars(config)),
        **config.special_tokens._asdict(),
    }
    if not family.features.learned_positions:
        fields |= rotary_json.write(config, family)
    ours, theirs = _behaviour(config), _behaviour(from_hf(fields))
    for name in ours:
        if ours[name] != theirs[name]:
            raise ValueError(
                f"can't export this model: its {name} is {ours[name]}, and transformers would"
                f" give a {family.architecture} {theirs[name]}; use that, or another family"
            )
    return json.loads(config.other_fields or "{}") | fields


def _behaviour(config: ModelConfig) -> dict[str, object]:
    """What a config computes, in a form that is equal for equivalent configs."""
    kinds = config.layer_kinds
    return {
        **{name: getattr(config, name) for name in SIZES},
        **vars(config.features),
        "layer_types": each_layer(config.features.layer_types, config.layers),
        "attention_scale": float(f"{config.attention_scale or config.head_dim**-0.5:.10g}"),
        "windows": each_layer(config.windows, config.layers),
        "rotary setting": [kinds[n % len(kinds)].rotary for n in range(config.layers)],
    }
