"""Models from the Hugging Face hub, a folder or a checkpoint."""

import hashlib
import json
import warnings
from pathlib import Path
from typing import Unpack

import numpy as np
from jax.sharding import Mesh

from charm_models.hf import config_json, hub, tensor_files
from charm_models.hf.tokenizer_files import load_hf_tokenizer
from charm_models.model import weights
from charm_models.model.config import ModelConfig
from charm_models.model.gpt import GPT
from charm_models.model.parallel import Parallelism, ParallelKeywords, parallelism
from charm_models.model.tokenizer import Tokenizer
from charm_models.model.weights import Weights
from charm_models.training import checkpoints

WEIGHT_FILES = ("model.safetensors", "model.safetensors.index.json", "model-*.safetensors")


def from_pretrained(
    name_or_folder: str | Path, *, mesh: Mesh | None = None, **options: Unpack[ParallelKeywords]
) -> GPT:
    """A GPT-2 or Llama model from the Hugging Face hub or a folder, or the newest checkpoint in a
    folder of ``charm-jax train``. ``mesh`` and ``options`` are those of `GPT`."""
    parallel = parallelism(mesh, **options)
    config = load_config(name_or_folder)
    arrays = load_weights(name_or_folder, config, parallel, warnings.warn)
    return GPT(config, mesh=parallel.mesh, arrays=arrays, **options)


def load_tokenizer(name_or_folder: str | Path) -> Tokenizer:
    """The tokenizer of anything that `from_pretrained` opens, or ``"bytes"``."""
    if name_or_folder == "bytes":
        return Tokenizer()
    if checkpoints.is_checkpoint(name_or_folder):
        return checkpoints.newest_record(Path(name_or_folder).expanduser()).tokenizer
    return load_hf_tokenizer(name_or_folder)


def load_config(source: str | Path) -> ModelConfig:
    if checkpoints.is_checkpoint(source):
        return checkpoints.newest_record(Path(source).expanduser()).config
    fields = hub.read_json(hub.fetch(source, "config.json") / "config.json")
    try:
        return config_json.from_hf(fields)
    except ValueError as error:
        raise ValueError(f"config.json of {source}: {error}") from error


def load_weights(
    source: str | Path, config: ModelConfig, parallel: Parallelism, warn: checkpoints.Warn
) -> Weights:
    if checkpoints.is_checkpoint(source):
        folder = Path(source).expanduser()
        return checkpoints.restore(folder, parallel, warn, ["weights"])[1]["weights"]
    folder = hub.fetch(source, *WEIGHT_FILES)
    return tensor_files.read(folder, config, weights.abstract(config, parallel))


def fingerprint(source: str | Path) -> str:
    """Tells one model's weights from another's, wherever they are kept, by a sample of them."""
    digest = hashlib.sha256()
    if checkpoints.is_checkpoint(source):
        record = checkpoints.newest_record(Path(source).expanduser())
        digest.update(json.dumps([record.step, record.settings], sort_keys=True).encode())
        return digest.hexdigest()[:16]
    for path in sorted(hub.fetch(source, *WEIGHT_FILES).glob("model*.safetensors")):
        with path.open("rb") as file:
            for offset in np.linspace(0, path.stat().st_size, 256, endpoint=False):
                file.seek(int(offset))
                digest.update(file.read(4096))
    return digest.hexdigest()[:16]
