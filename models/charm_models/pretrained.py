"""Models from the Hugging Face hub, a folder or a checkpoint, and back to safetensors."""

import hashlib
import json
import os
import shutil
import tempfile
import warnings
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh

from charm_models import checkpoints, hf_config, hf_weights, hub, processes, weights
from charm_models.config import ModelConfig
from charm_models.gpt import GPT
from charm_models.parallel import Parallelism, parallelism
from charm_models.tokenizer import Tokenizer, load_hf_tokenizer
from charm_models.weights import Weights

WEIGHT_FILES = ("model.safetensors", "model.safetensors.index.json", "model-*.safetensors")


def from_pretrained(name_or_folder: str | Path, *, mesh: Mesh | None = None, **options: Any) -> GPT:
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
        return hf_config.from_hf(fields)
    except ValueError as error:
        raise ValueError(f"config.json of {source}: {error}") from error


def load_weights(
    source: str | Path, config: ModelConfig, parallel: Parallelism, warn: checkpoints.Warn
) -> Weights:
    if checkpoints.is_checkpoint(source):
        folder = Path(source).expanduser()
        return checkpoints.restore(folder, parallel, warn, ["weights"])[1]["weights"]
    folder = hub.fetch(source, *WEIGHT_FILES)
    return hf_weights.read(folder, config, weights.abstract(config, parallel))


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


def save_pretrained(model: GPT, folder: str | Path, tokenizer: Tokenizer | None = None) -> None:
    """Writes a new or empty folder that ``transformers`` loads. Call it in every process."""
    folder = Path(folder).expanduser().resolve()
    check_export(model.config, folder)
    arrays = {}
    for name, array in model.arrays().items():
        whole = multihost_utils.process_allgather(array, tiled=True)
        if jax.process_index() == 0:
            arrays[name] = np.asarray(whole)
    if jax.process_index() == 0:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".export-") as scratch:
            (draft := Path(scratch, folder.name)).mkdir()
            hf_weights.write(draft, model.config, arrays)
            for name, text in _text_files(model.config, tokenizer).items():
                (draft / name).write_text(text, "utf-8")
            # safetensors leaves its file readable by the owner alone.
            shutil.copymode(draft / "config.json", draft / "model.safetensors")
            draft.replace(folder)
    processes.wait_for_all()


def check_export(config: ModelConfig, folder: Path) -> None:
    hub.require("safetensors")
    hf_config.to_hf(config)
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise ValueError(f"{folder} is not empty; export to a new folder")
    parent = next(path for path in folder.resolve().parents if path.exists())
    if not parent.is_dir() or not os.access(parent, os.W_OK):
        raise ValueError(f"can't write in {parent}; export to another folder")


def _text_files(config: ModelConfig, tokenizer: Tokenizer | None) -> dict[str, str]:
    fields = hf_config.to_hf(config) | {"bos_token_id": None, "eos_token_id": None}
    if tokenizer:
        fields["bos_token_id"] = next(iter(tokenizer.start_tokens), None)
        ends = list(tokenizer.end_tokens)
        fields["eos_token_id"] = ends if len(ends) > 1 else next(iter(ends), None)
        if not tokenizer.files:
            fields["charm_tokenizer"] = "bytes"
    return {**(tokenizer.files if tokenizer else {}), "config.json": json.dumps(fields, indent=2)}
