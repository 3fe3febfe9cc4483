"""Gemma 3's text models: norms on both sides of each sub-layer, and a window in most layers."""

import dataclasses

from charm_jax._base.checks import positive_number, whole_number
from charm_models.model.families import qwen3
from charm_models.model.families.family import (
    Features,
    Fields,
    Multimodal,
    read_windows,
    write_windows,
)


def _read(fields: Fields) -> Fields:
    period = whole_number("sliding_window_pattern", fields["sliding_window_pattern"])
    scalar = positive_number("query_pre_attn_scalar", fields["query_pre_attn_scalar"])
    return {
        "windows": read_windows(fields, fields["sliding_window"], lambda n: (n + 1) % period > 0),
        "attention_scale": None if scalar == fields["head_dim"] else scalar**-0.5,
    }


def _write(config: Fields) -> Fields:
    scale, windows = config["attention_scale"], write_windows(config)
    return {
        **windows,
        # transformers makes a sliding mask even where no layer takes it.
        "sliding_window": windows["sliding_window"] or config["max_length"],
        "query_pre_attn_scalar": round(scale**-2) if scale else config["head_dim"],
    }


FAMILY = dataclasses.replace(
    qwen3.FAMILY,
    model_type="gemma3_text",
    architecture="Gemma3ForCausalLM",
    features=Features(
        norm_from_one=True, post_norms=True, qk_norm=True, activation="gelu", scaled_embeddings=True
    ),
    tensors={
        **qwen3.FAMILY.tensors,
        "post_attention_scale": "layers.{}.post_attention_layernorm.weight",
        "mlp_scale": "layers.{}.pre_feedforward_layernorm.weight",
        "post_mlp_scale": "layers.{}.post_feedforward_layernorm.weight",
    },
    defaults={
        "vocab_size": 262_208,
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_hidden_layers": 26,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "max_position_embeddings": 131_072,
        "tie_word_embeddings": True,
        "rms_norm_eps": 1e-6,
        "rope_theta": 1_000_000.0,
        "rope_local_base_freq": 10_000.0,
        "query_pre_attn_scalar": 256,
        "sliding_window": 4096,
        "sliding_window_pattern": 6,
    },
    supported={
        "hidden_activation": ("gelu_pytorch_tanh", "gelu_new"),
        "attention_bias": (False,),
        "attn_logit_softcapping": (None,),
        "final_logit_softcapping": (None,),
        "use_bidirectional_attention": (False, None),
    },
    read=_read,
    write=_write,
    window_rotary=True,
    heads_divide_width=True,
    multimodal=Multimodal(
        model_type="gemma3",
        architecture="Gemma3ForConditionalGeneration",
        other_tensors=("vision_tower.", "multi_modal_projector."),
        other_parts="vision encoder",
        peft_prefix="model.language_model.",
    ),
)
