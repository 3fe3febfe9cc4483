"""Exports LoRA adapters: merged into their matrices, or as the files that PEFT loads."""

import json
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from charm_models.hf import hub, multimodal
from charm_models.hf.stored_tensors import StoredTensor, stored_tensors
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
        if _is_adapted(config, name):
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


def peft_tensors(
    config: ModelConfig, layers: LayerReader, base_model: str | None
) -> dict[str, np.ndarray]:
    """The tensors of PEFT's ``adapter_model.safetensors``.

    PEFT has one adapter a module, and GPT-2 has its query, key and value in one module. Their
    adapters are concatenated there into one of a larger rank, with a block-diagonal B.
    """
    family, prefix, tensors = FAMILIES[config.family], _prefix(config, base_model), {}
    for stored, adapted in _modules(config).items():
        for key, *factors in zip(stored.keys, *(_factors(layers, n) for n in adapted), strict=True):
            wide = [
                np.hstack([b * (name == other) for other in stored.sharing])
                for name, (_, b) in zip(adapted, factors, strict=True)
            ]
            module = _peft_name(prefix + key)
            tensors[f"{module}.lora_A.weight"] = np.hstack([a for a, _ in factors]).T
            tensors[f"{module}.lora_B.weight"] = stored.in_file_order(np.vstack(wide)).T
    for name in _tables(config):
        key = family.tensors[name]
        module = _peft_name(key if key == HEAD else prefix + key)
        (table,) = merged(config, layers)(name)  # Despite their name, PEFT stores the whole rows.
        tensors[f"{module}.token_adapter.trainable_tokens_delta"] = table[list(config.lora_tokens)]
    return tensors


def peft_config(config: ModelConfig, base_model: str | None) -> str:
    family, rank = FAMILIES[config.family], config.lora_rank or 0
    alpha = config.lora_alpha or rank
    every = [key.split(".")[-2] for key in set(family.tensors.values()) if key.endswith("weight")]
    parts = {}
    for stored, adapted in _modules(config).items():
        *_, layer, module, _ = stored.keys[0].split(".")
        target = module if every.count(module) == 1 else f"{layer}.{module}"
        parts[target] = len(adapted)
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
    if (prefix := _prefix(config, base_model)) != family.prefix:
        # A vision encoder has modules of the same names as the targets.
        fields["exclude_modules"] = f"(?!{re.escape(prefix)}).*"
    if base_model and "@" in base_model and not base_model.startswith("/"):
        fields["base_model_name_or_path"], _, fields["revision"] = base_model.partition("@")
    if tables := _tables(config):
        modules = (family.tensors[name].removesuffix(".weight") for name in tables)
        fields["trainable_token_indices"] = dict.fromkeys(modules, config.lora_tokens)
    return json.dumps(fields, indent=2)


def _prefix(config: ModelConfig, base_model: str | None) -> str:
    """How the names of the text model's modules start, in the model that PEFT makes of the base."""
    family, is_multimodal = FAMILIES[config.family], config.multimodal
    if base_model and (path := Path(base_model).expanduser() / "config.json").is_file():
        is_multimodal = multimodal.is_multimodal(hub.read_json(path))
    return family.multimodal.peft_prefix if family.multimodal and is_multimodal else family.prefix


def _is_adapted(config: ModelConfig, name: str) -> bool:
    *modules, part = stored_names.PATH_BY_NAME[name].split(".")
    return part == "kernel" and modules[-1] in config.adapted


def _modules(config: ModelConfig) -> dict[StoredTensor, list[str]]:
    """For each tensor in the files that has adapters, the stored names of its adapted weights."""
    stored, names = stored_tensors(config.without_lora()), FAMILIES[config.family].tensors
    every = (stored[name] for name in names if name in stored and stored[name].part == 0)
    found = {each: [name for name in each.sharing if _is_adapted(config, name)] for each in every}
    return {each: adapted for each, adapted in found.items() if adapted}


def _tables(config: ModelConfig) -> list[str]:
    """The embedding tables in which LoRA trains some rows."""
    tables = ["embedding"] if config.tied_embeddings else ["embedding", "unembedding"]
    return tables if config.lora_tokens else []


def _factors(layers: LayerReader, name: str) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    path = stored_names.PATH_BY_NAME[name].removesuffix("kernel")
    return zip(layers(f"{path}lora.lora_a"), layers(f"{path}lora.lora_b"), strict=True)


def _peft_name(key: str) -> str:
    return f"base_model.model.{key.removesuffix('.weight')}"
