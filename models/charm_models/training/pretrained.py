"""Models from the Hugging Face hub, a folder or a checkpoint."""

import dataclasses
import functools
import hashlib
import json
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Unpack

import numpy as np
from jax.sharding import Mesh

from charm_jax._base.checks import whole_number
from charm_models.hf import config_json, export, hub, multimodal, tensor_files
from charm_models.hf.tokenizer_files import load_hf_tokenizer
from charm_models.model.config import ModelConfig
from charm_models.model.gpt import GPT, make_gpt
from charm_models.model.layers.block import Block
from charm_models.model.lora import merge_lora
from charm_models.model.rotary import Scaling
from charm_models.model.weights import inventory
from charm_models.model.weights.skeleton import MakeBlock
from charm_models.model.weights.stored_names import NamedArrays
from charm_models.parallel.parallelism import Parallelism, ParallelKeywords, parallelism
from charm_models.tokenizer.tokenizer import Tokenizer
from charm_models.training import checkpoints
from charm_models.training.context_extension import extended


def from_pretrained(
    name_or_folder: str | Path,
    *,
    mesh: Mesh | None = None,
    revision: str | None = None,
    max_length: int | None = None,
    rotary_base: float | None = None,
    rotary_scaling: Scaling | None = None,
    base: str | Path | None = None,
    lora_rank: int | None = None,
    lora_alpha: float | None = None,
    lora_targets: Sequence[str] | None = None,
    block: MakeBlock = Block,
    **options: Unpack[ParallelKeywords],
) -> GPT:
    """A model from the Hugging Face hub or a folder, or the newest checkpoint in a folder of
    ``charm-jax train``, with its LoRA adapters merged.

    Args:
        revision: A branch, tag or commit on the hub.
        max_length: The length to be trained on, if more than the model's. Its export records it.
        rotary_base, rotary_scaling: RoPE settings that replace the model's own.
        base: Where the base model of a checkpoint's adapters is, if it has moved.
        lora_rank, lora_alpha, lora_targets: New adapters, as `add_lora` gives. The weights under
            them stay in bfloat16 if they are stored so.
        mesh, block, options: As for `GPT`.
    """
    source, parallel = hub.at_revision(name_or_folder, revision), parallelism(mesh, **options)
    length = None if max_length is None else whole_number("max_length", max_length)
    config = extended(load_config(source), length, rotary_base, rotary_scaling)
    targets = lora_targets if isinstance(lora_targets, str | None) else tuple(lora_targets)
    config = dataclasses.replace(
        config,
        lora_rank=lora_rank,
        lora_alpha=lora_alpha,
        lora_targets=targets,  # type: ignore[arg-type]
    )
    if lora_rank and not checkpoints.is_checkpoint(source):
        dtype = frozen_dtype(source, config, hub.fetch_weights(source))
        config = dataclasses.replace(config, frozen_dtype=dtype)
    config = untie_if_needed(source, config)
    arrays = load_weights(
        source, config, parallel, warnings.warn, None if base is None else str(base)
    )
    return GPT(config, mesh=parallel.mesh, arrays=arrays, block=block, **options)


def load_tokenizer(name_or_folder: str | Path, *, revision: str | None = None) -> Tokenizer:
    """The tokenizer of anything that `from_pretrained` opens, or ``"bytes"``."""
    name_or_folder = hub.at_revision(name_or_folder, revision)
    if name_or_folder == "bytes":
        return Tokenizer()
    if checkpoints.is_checkpoint(name_or_folder):
        record = checkpoints.newest_record(checkpoints.location(name_or_folder))
        return record.tokenizer.with_turn_end()
    return load_hf_tokenizer(name_or_folder)


def load_config(source: str | Path) -> ModelConfig:
    if checkpoints.is_checkpoint(source):
        record = checkpoints.newest_record(checkpoints.location(source))
        return _as_trained(record).without_lora()
    fields = hub.read_json(hub.fetch(source, "config.json") / "config.json")
    try:
        return config_json.from_hf(fields)
    except ValueError as error:
        raise ValueError(f"config.json of {source}: {error}") from error


def untie_if_needed(source: str | Path, config: ModelConfig) -> ModelConfig:
    """Unties the config's embeddings if the files have a distinct ``lm_head``, as transformers
    does.
    """
    if checkpoints.is_checkpoint(source) or not config.tied_embeddings:
        return config
    if not tensor_files.has_own_head(hub.fetch_weights(source), config.without_lora()):
        return config
    warnings.warn(
        f"{source} has its own lm_head.weight, which is used although the config ties it to the"
        " embedding",
        stacklevel=2,
    )
    return dataclasses.replace(config, tied_embeddings=False)


def frozen_dtype(source: str | Path, config: ModelConfig, folder: Path | None) -> str:
    """The dtype for the frozen weights under LoRA: bfloat16 if they are stored so, else float32.
    Without a ``folder`` of weights to look at, ``config.json`` decides.
    """
    if folder:
        is_narrow = tensor_files.is_bfloat16(folder, config.without_lora())
    else:
        fields = hub.read_json(hub.fetch(source, "config.json") / "config.json")
        fields = multimodal.text_config(fields)
        is_narrow = fields.get("dtype", fields.get("torch_dtype")) == "bfloat16"
    return "bfloat16" if is_narrow else "float32"


def check_base_is_used(source: str | Path, base: str | None) -> None:
    if base is not None and not (
        checkpoints.is_checkpoint(source)
        and checkpoints.newest_record(checkpoints.location(source)).base
    ):
        raise ValueError(
            f"{source} is no checkpoint of adapters alone, so it needs no base; drop that"
        )


def load_weights(
    source: str | Path,
    config: ModelConfig,
    parallel: Parallelism,
    warn: checkpoints.Warn,
    base: str | None = None,
) -> NamedArrays:
    """The source's weights by stored name. A checkpoint's adapters are merged in, and any that
    ``config`` asks for are not included.
    """
    check_base_is_used(source, base)
    if checkpoints.is_checkpoint(source):
        folder = checkpoints.location(source)
        record, trees = checkpoints.restore(folder, parallel, warn, ["weights"], base)
        model = make_gpt(record.config, parallel, trees["weights"])
        merge_lora(model)
        return model.arrays()
    plain, every = config.without_lora(), inventory.abstract(config, parallel)
    wanted = {name: every[name] for name in inventory.shapes(plain)}
    return tensor_files.read(hub.fetch_weights(source), plain, wanted)


def export_files(
    source: str | Path,
    target: export.Export,
    tokenizer: Tokenizer,
    parallel: Parallelism,
    base: str | None = None,
) -> None:
    """Exports what `from_pretrained` opens, without ever loading the whole model."""

    def write(checkpoint: checkpoints.Checkpoint) -> None:
        record, layers = checkpoint.record, functools.partial(checkpoint.layers, parallel)
        named = dataclasses.replace(target, base_model=base_name(record, checkpoint.path.parent))
        export.write(named, _as_trained(record), layers, tokenizer)

    check_base_is_used(source, base)
    if checkpoints.is_checkpoint(source):
        checkpoints.from_newest(checkpoints.location(source), write, warnings.warn, base)
        return
    export.check_export(config := load_config(source), target)  # Before any download.
    config = untie_if_needed(source, config)
    layers = functools.partial(tensor_files.read_layers, hub.fetch_weights(source), config)
    export.write(target, config, layers, tokenizer)


def base_name(record: checkpoints.Record, run: Path | None) -> str | None:
    """The base model to name in an exported adapter's config. Warns if the run changed its RoPE."""
    if not record.config.lora_rank:
        return None
    if record.settings.get("rotary_changed"):
        warnings.warn(
            "the adapter was trained with other rotary settings than its base has; load the base"
            " with the base_config.json beside the adapter as its config",
            stacklevel=2,
        )
    if record.base:
        return record.base.located(run) if run else record.base.source
    return None if record.settings["origin"] == "random" else str(record.settings["model"])


def _as_trained(record: checkpoints.Record) -> ModelConfig:
    length = max(record.config.max_length, int(record.settings.get("length", 1)))
    return dataclasses.replace(record.config, max_length=length)


def fingerprint(source: str | Path) -> str:
    """A hash that identifies a model's weights wherever they are kept, from a sample of them."""
    digest = hashlib.sha256()
    if checkpoints.is_checkpoint(source):
        record = checkpoints.newest_record(checkpoints.location(source))
        digest.update(json.dumps([record.step, record.settings], sort_keys=True).encode())
        return digest.hexdigest()[:16]
    for path in sorted(hub.fetch_weights(source).glob("model*.safetensors")):
        with path.open("rb") as file:
            for offset in np.linspace(0, path.stat().st_size, 256, endpoint=False):
                file.seek(int(offset))
                digest.update(file.read(4096))
    return digest.hexdigest()[:16]
