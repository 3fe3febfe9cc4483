"""Qwen3.5's dense text models: three layers of linear attention to each of gated attention."""

import dataclasses

from charm_jax._base.checks import whole_number
from charm_models.model.families import llama, qwen3
from charm_models.model.families.family import (
    FULL,
    LINEAR,
    Features,
    Fields,
    Multimodal,
    each_layer,
    read_layer_types,
    shortest_pattern,
)

FEATURES = Features(
    norm_from_one=True,
    qk_norm=True,
    gated_attention=True,
    rotary_fraction=0.25,
    layer_types=("linear_attention", "linear_attention", "linear_attention", "attention"),
)


def _read(fields: Fields) -> Fields:
    period = whole_number("full_attention_interval", fields["full_attention_interval"])
    theirs = read_layer_types(
        fields, (FULL, LINEAR), lambda n: LINEAR if (n + 1) % period else FULL
    )
    ours = ["attention" if kind == FULL else "linear_attention" for kind in theirs]
    is_usual = ours == each_layer(FEATURES.layer_types, len(ours))
    return {"layer_types": None if is_usual else shortest_pattern(ours)}


def _write(config: Fields) -> Fields:
    ours = each_layer(config["layer_types"] or FEATURES.layer_types, config["layers"])
    return {"layer_types": [FULL if kind == "attention" else LINEAR for kind in ours]}


FAMILY = dataclasses.replace(
    llama.FAMILY,
    model_type="qwen3_5_text",
    architecture="Qwen3_5ForCausalLM",
    features=FEATURES,
    tensors={
        **qwen3.FAMILY.tensors,
        **{
            f"linear_{name}": llama.FAMILY.tensors[name]
            for name in ("attention_scale", "mlp_scale", "gate", "up", "down")
        },
        "linear_qkv": "layers.{}.linear_attn.in_proj_qkv.weight",
        "linear_output_gate": "layers.{}.linear_attn.in_proj_z.weight",
        "linear_beta": "layers.{}.linear_attn.in_proj_b.weight",
        "linear_decay": "layers.{}.linear_attn.in_proj_a.weight",
        "linear_readout": "layers.{}.linear_attn.out_proj.weight",
        "linear_conv": "layers.{}.linear_attn.conv1d.weight",
        "linear_log_rate": "layers.{}.linear_attn.A_log",
        "linear_step_bias": "layers.{}.linear_attn.dt_bias",
        "linear_output_scale": "layers.{}.linear_attn.norm.weight",
    },
    fields={
        **llama.FAMILY.fields,
        "linear_heads": "linear_num_value_heads",
        "linear_key_heads": "linear_num_key_heads",
        "linear_key_dim": "linear_key_head_dim",
        "linear_value_dim": "linear_value_head_dim",
        "conv_size": "linear_conv_kernel_dim",
    },
    defaults={
        **llama.FAMILY.defaults,
        "vocab_size": 248_320,
        "hidden_size": 4096,
        "intermediate_size": 12_288,
        "num_hidden_layers": 32,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "max_position_embeddings": 32_768,
        "partial_rotary_factor": 0.25,
        "full_attention_interval": 4,
        "linear_num_value_heads": 32,
        "linear_num_key_heads": 16,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_conv_kernel_dim": 4,
        # The layers for multi-token prediction are not read, so an export must not list them.
        "mtp_num_hidden_layers": 0,
        "mtp_use_dedicated_embeddings": False,
        "mamba_ssm_dtype": "float32",  # Of the recurrent state, which here is always float32.
    },
    supported={
        "hidden_act": ("silu", "swish"),
        "attention_bias": (False,),
        "attn_output_gate": (True,),
        "output_gate_type": ("silu", "swish"),
        "mlp_only_layers": ([], None),
    },
    read=_read,
    write=_write,
    heads_divide_width=False,
    multimodal=Multimodal(
        model_type="qwen3_5",
        architecture="Qwen3_5ForConditionalGeneration",
        other_tensors=("visual.", "mtp."),
        other_parts="vision encoder and layers for multi-token prediction",
        peft_prefix="model.",
    ),
)
