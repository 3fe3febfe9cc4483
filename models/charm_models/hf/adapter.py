"""Exports LoRA adapters: merged into their matrices, or as the files that PEFT loads."""

import json
from collections.abc import Iterator

import numpy as np

from charm_models.hf.tensor_files import LayerReader
from charm_models.model import lora
from charm_models.model.config import ModelConfig
from charm_models.model.families import FAMILIES
from charm_models.model.families.family import HEAD
from charm_models.model.weights import stored_names

TENSORS, CONFIG = "adapter_model.safetensors", "adapter_config.json"


def merged(config: ModelConfig, layers: LayerReader) -> LayerReader:
    """A reader of the base weights with their adapters added in."""

    def with_adapter(name: str) -> Iterator[np.ndarray]:
        if name in config.adapted:
            for kernel, (a, b) in zip(layers(name), _factors(layers, name), strict=True):
                yield kernel + (config.lora_scale * a @ b).reshape(kernel.shape)
        elif name in _tables(config):
            for table, deltas in zip(layers(name), layers(lora.TOKEN_DELTAS[name]), strict=True):
                table = table.astype(np.float32)
                table[list(config.lora_tokens)] += deltas
                yield table
        else:
            yield from layers(name)

    return with_adapter


def peft_tensors(config: ModelConfig, layers: LayerReader) -> dict[str, np.ndarray]:
    """The tensors of PEFT's ``adapter_model.safetensors``.

    PEFT has one adapter a module, and GPT-2 has its query, key and value in one module. Their
    adapters are concatenated there into one of a larger rank, with a block-diagonal B.
    """
    family, tensors = FAMILIES[config.family], {}
    for key, sharing in _modules(config).items():
        adapted = [name for name in sharing if name in config.adapted]
        for number, factors in enumerate(zip(*(_factors(layers, n) for n in adapted), strict=True)):
            wide = [
                np.hstack([b * (name == other) for other in sharing])
                for name, (_, b) in zip(adapted, factors, strict=True)
            ]
            module = _peft_name(family.prefix + key.format(number))
            tensors[f"{module}.lora_A.weight"] = np.hstack([a for a, _ in factors]).T
            tensors[f"{module}.lora_B.weight"] = np.vstack(wide).T
    for name in _tables(config):
        key = family.tensors[name]
        module = _peft_name(key if key == HEAD else family.prefix + key)
        (table,) = merged(config, layers)(name)  # Despite their name, PEFT stores the whole rows.
        tensors[f"{module}.token_adapter.trainable_tokens_delta"] = table[list(config.lora_tokens)]
    return tensors


def peft_config(config: ModelConfig, base_model: str | None) -> str:
    family, rank = FAMILIES[config.family], config.lora_rank or 0
    alpha = config.lora_alpha or rank
    every = [key.split(".")[-2] for key in set(family.tensors.values()) if key.endswith("weight")]
    parts = {}
    for key, sharing in _modules(config).items():
        *_, layer, module, _ = key.split(".")
        target = module if every.count(module) == 1 else f"{layer}.{module}"
        parts[target] = sum(name in config.adapted for name in sharing)
    fields: dict[str, object] = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base_model,
        "r": rank,
        "lora_alpha": int(alpha) if alpha == int(alpha) else alpha,
        "lora_dropout": 0.0,
        "bias": "none",
        "target_modules": list(parts),
        "fan_in_fan_out": not family.transposed,
        "rank_pattern": {target: count * rank for target, count in parts.items() if count > 1},
        "alpha_pattern": {target: count * alpha for target, count in parts.items() if count > 1},
    }
    if base_model and "@" in base_model and not base_model.startswith("/"):
        fields["base_model_name_or_path"], _, fields["revision"] = base_model.partition("@")
    if tables := _tables(config):
        modules = (family.tensors[name].removesuffix(".weight") for name in tables)
        fields["trainable_token_indices"] = dict.fromkeys(modules, config.lora_tokens)
    return json.dumps(fields, indent=2)


def _modules(config: ModelConfig) -> dict[str, list[str]]:
    """For each adapted tensor's key in the files, the stored names of all the weights in it."""
    keys = FAMILIES[config.family].tensors
    return {keys[name]: [n for n in keys if keys[n] == keys[name]] for name in config.adapted}


def _tables(config: ModelConfig) -> list[str]:
    """The embedding tables in which LoRA trains some rows."""
    tables = ["embedding"] if config.tied_embeddings else ["embedding", "unembedding"]
    return tables if config.lora_tokens else []


def _factors(layers: LayerReader, name: str) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    path = next(
        path for path in stored_names.NAME_BY_PATH if stored_names.NAME_BY_PATH[path] == name
    ).removesuffix("kernel")
    return zip(layers(f"{path}lora.lora_a"), layers(f"{path}lora.lora_b"), strict=True)


def _peft_name(key: str) -> str:
    return f"base_model.model.{key.removesuffix('.weight')}"
