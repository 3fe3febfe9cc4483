"""Writes a model as a folder that ``transformers`` loads."""

import json
import os
import shutil
import tempfile
from pathlib import Path

import jax
import numpy as np
from jax.experimental import multihost_utils

from charm_models.hf import config_json, tensor_files
from charm_models.model import processes
from charm_models.model.config import ModelConfig
from charm_models.model.extras import require
from charm_models.model.gpt import GPT
from charm_models.model.tokenizer import Tokenizer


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
            tensor_files.write(draft, model.config, arrays)
            for name, text in _text_files(model.config, tokenizer).items():
                (draft / name).write_text(text, "utf-8")
            # safetensors leaves its file readable by the owner alone.
            shutil.copymode(draft / "config.json", draft / "model.safetensors")
            draft.replace(folder)
    processes.wait_for_all()


def check_export(config: ModelConfig, folder: Path) -> None:
    require("safetensors")
    config_json.to_hf(config)
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise ValueError(f"{folder} is not empty; export to a new folder")
    parent = next(path for path in folder.resolve().parents if path.exists())
    if not parent.is_dir() or not os.access(parent, os.W_OK):
        raise ValueError(f"can't write in {parent}; export to another folder")


def _text_files(config: ModelConfig, tokenizer: Tokenizer | None) -> dict[str, str]:
    fields = config_json.to_hf(config) | {"bos_token_id": None, "eos_token_id": None}
    if tokenizer:
        fields["bos_token_id"] = next(iter(tokenizer.start_tokens), None)
        ends = list(tokenizer.end_tokens)
        fields["eos_token_id"] = ends if len(ends) > 1 else next(iter(ends), None)
        if not tokenizer.files:
            fields["charm_tokenizer"] = "bytes"
    return {**(tokenizer.files if tokenizer else {}), "config.json": json.dumps(fields, indent=2)}
