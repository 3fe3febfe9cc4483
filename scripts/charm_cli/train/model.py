"""The model of ``charm-jax train``: its sizes, its tokenizer, its context and its adapters."""

import dataclasses
import json
import warnings
from pathlib import Path

from charm_models.data.corpus import Corpus
from charm_models.hf import config_json, hub
from charm_models.model.config import PRESETS, ModelConfig
from charm_models.tokenizer.tokenizer import Tokenizer
from charm_models.training import chat_tokens, checkpoints, pretrained
from charm_models.training.base_model import BaseModel
from charm_models.training.checkpoints import Record

from charm_cli._base import flags
from charm_cli._base.errors import UsageError
from charm_cli.runtime import models
from charm_cli.train.options import SIZES, TrainOptions


def load(options: TrainOptions, saved: Record | None) -> tuple[ModelConfig, Tokenizer]:
    """The config and the tokenizer, without reading any weights. ``saved`` is the run to resume."""
    sizes = {name: getattr(options, name) for name in SIZES if getattr(options, name)}
    if options.model in PRESETS:
        tokenizer = pretrained.load_tokenizer(options.tokenizer or "bytes")
        config = PRESETS[options.model]
        sizes.setdefault("vocab_size", max(config.vocab_size, tokenizer.vocab_size))
        if config.kv_heads == config.heads or sizes.get("heads", 0) % config.kv_heads:
            sizes.setdefault("kv_heads", sizes.get("heads", config.heads))
        config = dataclasses.replace(config, **sizes)
    else:
        if sizes:
            name = flags.flag_name(next(iter(sizes)))
            raise UsageError(f"{name} can't resize {options.model}; drop it")
        config = pretrained.load_config(options.model)
        tokenizer = pretrained.load_tokenizer(options.tokenizer or options.model)
    pretrained.check_base_is_used(options.model, options.base)
    fields = json.loads(config.other_fields or "{}")
    if rates := [name for name in config_json.DROPOUT if fields.get(name)]:
        warnings.warn(f"config.json's {', '.join(rates)}: training has no dropout", stacklevel=1)
    is_same = saved and saved.tokenizer.fingerprint == tokenizer.fingerprint
    if saved and saved.has_older_data_format and is_same:
        tokenizer = saved.tokenizer.with_turn_end()  # Today's rules might tokenize differently.
    targets = tuple(flags.names(options.lora_targets)) if options.lora_targets else None
    config = dataclasses.replace(
        config, lora_rank=options.lora_rank, lora_alpha=options.lora_alpha, lora_targets=targets
    )
    return config, models.with_chat_template(tokenizer, options.chat_template)


def for_length(
    options: TrainOptions, config: ModelConfig, length: int, saved: Record | None
) -> ModelConfig:
    if options.model in PRESETS:
        config = dataclasses.replace(config, max_length=max(config.max_length, length))
    if saved:  # Whatever scaling it has is accepted again, and any other is refused later.
        base, scaling = options.rotary_base, options.rotary_scaling
        return models.extended(config, length, base, scaling, may_shorten=True)
    return models.extended(config, length, options.rotary_base, options.rotary_scaling)


def for_weights(
    options: TrainOptions,
    config: ModelConfig,
    tokenizer: Tokenizer,
    corpus: Corpus,
    saved: Record | None,
) -> ModelConfig:
    """Completes the config with what depends on the weights: tied embeddings, and under LoRA the
    trained token rows and the frozen dtype. A resumed run keeps those that it began with.
    """
    folder, tokens = weight_files(options), saved.config.lora_tokens if saved else ()
    if saved and options.model not in PRESETS:
        config = dataclasses.replace(config, tied_embeddings=saved.config.tied_embeddings)
    elif folder:
        config = pretrained.untie_if_needed(folder, config)
    if not config.lora_rank:
        return config
    if options.lora_token_rows is not None or not (saved or options.model in PRESETS):
        tokens = ()
        if options.lora_token_rows is not False:
            tokens = tuple(corpus.occurring(tokenizer.added_tokens.values()))
        if options.lora_token_rows is None:
            tokens = chat_tokens.untrained(tokens, config, tokenizer, folder)
    dtype = saved.config.frozen_dtype if saved else "float32"
    if not saved and _is_hf(options):
        dtype = pretrained.frozen_dtype(options.model, config, folder)
    return dataclasses.replace(config, lora_tokens=tokens, frozen_dtype=dtype)


def origin(options: TrainOptions, saved: Record | None) -> str:
    """Identifies the weights that the run began from, so that a resumed run can be checked."""
    if options.model in PRESETS:
        return "random"
    if _is_hf(options) and not weight_files(options):
        return str(saved.settings["origin"]) if saved else "unknown"
    return pretrained.fingerprint(options.model)


def base_model(options: TrainOptions, saved: Record | None) -> BaseModel | None:
    """The base model that checkpoints refer to, or None if they must hold the frozen weights too.
    They must for random weights, and for those of another run, which may delete its checkpoints.
    """
    if options.lora_rank and weight_files(options) and not (saved and saved.base is None):
        return BaseModel.of(options.model, options.folder)
    return None


def weight_files(options: TrainOptions) -> Path | None:
    """The folder of a pretrained model's safetensors. A dry run downloads none, and needs none."""
    if not _is_hf(options):
        return None
    if options.dry_run and not any(Path(options.model).expanduser().glob("model*.safetensors")):
        return None
    return hub.fetch_weights(options.model)


def _is_hf(options: TrainOptions) -> bool:
    return options.model not in PRESETS and not checkpoints.is_checkpoint(options.model)
