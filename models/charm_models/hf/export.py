"""Writes a model as a folder that ``transformers`` loads, and its adapters as PEFT does."""

import collections
import contextlib
import dataclasses
import functools
import json
import os
import shutil
import tempfile
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.experimental import multihost_utils
from jax.typing import DTypeLike

from charm_jax._base.checks import whole_number
from charm_models._base.extras import require
from charm_models.hf import adapter, config_json, tensor_files
from charm_models.hf.tensor_files import LayerReader
from charm_models.model.config import ModelConfig
from charm_models.model.families import FAMILIES
from charm_models.model.gpt import GPT, abstract_gpt
from charm_models.model.lora import merge_lora
from charm_models.model.weights import inventory
from charm_models.parallel import processes
from charm_models.parallel.parallelism import DTYPES, is_supported
from charm_models.tokenizer.tokenizer import Tokenizer

DRAFT, ADAPTER_FOLDER, GENERATION = ".draft-", "adapter", "generation_config.json"
MAX_FILE_BYTES = 5 * 10**9
GATHERED_WHOLE = 1 << 27  # Bytes. A larger weight leaves the devices a layer at a time.


@dataclasses.dataclass(frozen=True)
class Export:
    """What to write, and where. The fields are the arguments of `save_pretrained`."""

    folder: Path
    dtype: DTypeLike = "float32"
    max_file_bytes: int = MAX_FILE_BYTES
    adapter_only: bool = False
    base_model: str | None = None


def save_pretrained(
    model: GPT,
    folder: str | Path,
    tokenizer: Tokenizer | None = None,
    *,
    dtype: DTypeLike = "float32",
    max_file_bytes: int = MAX_FILE_BYTES,
    adapter_only: bool = False,
    base_model: str | None = None,
) -> None:
    """Writes a new or empty folder that ``transformers`` loads. Call it in every process.

    LoRA adapters are merged, and also written for PEFT in the subfolder ``adapter``.

    Args:
        max_file_bytes: The limit on each safetensors file. The host holds one file at a time.
        adapter_only: The folder gets only what PEFT loads.
        base_model: The hub name or folder that the adapter's config gives as its base.
    """
    if model.arrays().keys() != inventory.shapes(model.config).keys():
        model = nnx.clone(model)
        merge_lora(model)  # Some of its layers may have been given adapters on their own.
    _check_standard(model)
    export = Export(Path(folder), dtype, max_file_bytes, adapter_only, base_model)
    write(export, model.config, functools.partial(_gathered, model), tokenizer)


def write(
    export: Export, config: ModelConfig, layers: LayerReader, tokenizer: Tokenizer | None
) -> None:
    """`save_pretrained` from a reader of layers, so the whole model need never be in memory."""
    check_export(config, export)
    processes.barrier()  # Each has seen the folder empty.
    plain, family = config.without_lora(), FAMILIES[config.family]
    if config.multimodal and family.multimodal and not export.adapter_only:
        warnings.warn(
            f"the export is the text model alone, a {family.architecture}; it leaves out the"
            f" original's {family.multimodal.other_parts}",
            stacklevel=3,
        )
    adapters = adapter.peft_tensors(config, layers, export.base_model) if config.lora_rank else {}
    merged = tensor_files.tensors(plain, adapter.merged(config, layers), export.dtype)
    tensors = iter(()) if export.adapter_only else merged
    try:
        if jax.process_index() == 0:
            with _drafted(export.folder.expanduser().resolve()) as draft:
                texts = _text_files(plain, tokenizer, export.dtype)
                if adapters:
                    folder = draft if export.adapter_only else draft / ADAPTER_FOLDER
                    _write_texts(folder, _beside_adapter(texts, config, export.base_model))
                    tensor_files.save(folder / adapter.TENSORS, adapters)
                if not export.adapter_only:
                    _write_texts(draft, texts)
                    tensor_files.write(draft, tensors, export.max_file_bytes)
    finally:
        if jax.process_count() > 1:  # Each takes part in gathering every tensor, whatever failed.
            collections.deque(tensors, maxlen=0)
        processes.barrier()


def check_export(config: ModelConfig, export: Export) -> None:
    require("safetensors")
    folder, dtype = export.folder.expanduser(), export.dtype
    if not is_supported(dtype):
        raise ValueError(f"can't export in {dtype}; choose {' or '.join(DTYPES)}")
    whole_number("max_file_bytes", export.max_file_bytes)
    if not config.lora_rank and (export.adapter_only or export.base_model):
        raise ValueError("the model has no LoRA adapters to export; export the whole of it")
    if export.adapter_only and (jnp.dtype(dtype), export.max_file_bytes) != (
        "float32",
        MAX_FILE_BYTES,
    ):
        raise ValueError("an adapter is one file in float32; drop the export's dtype and file size")
    config_json.to_hf(config)
    spare = "lost+found", DRAFT  # Of a new disk, and of an export that was killed.
    if folder.exists() and (
        not folder.is_dir() or any(not name.startswith(spare) for name in os.listdir(folder))
    ):
        raise ValueError(f"{folder} is not empty; export to a new folder")
    nearest = next(path for path in (folder, *folder.resolve().parents) if path.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise ValueError(f"can't write in {nearest}; export to another folder")
    needed = inventory.count_parameters(config.without_lora()) * jnp.dtype(dtype).itemsize
    needed = (
        4 * inventory.count_parameters(config, only_trained=True) if export.adapter_only else needed
    )
    if needed > (free := shutil.disk_usage(nearest).free):
        raise ValueError(
            f"the export needs {needed / 1e6:,.1f} MB, and {nearest} has {free / 1e6:,.1f} MB free;"
            " make room, or export to another folder"
        )


def _check_standard(model: GPT) -> None:
    def kinds(gpt: GPT) -> dict[str, type]:
        modules = nnx.iter_modules(gpt)
        found = {".".join(map(str, path)): type(module) for path, module in modules if path}
        return found | dict.fromkeys(gpt.arrays(), nnx.Param)

    ours, standard = kinds(model), kinds(abstract_gpt(model.config, model.parallel))
    for name in sorted(ours.keys() | standard.keys()):
        if ours.get(name) is not standard.get(name):
            raise ValueError(
                f"transformers has no layer like this model's {name}; save model.arrays() instead"
            )


def _gathered(model: GPT, name: str) -> Iterator[np.ndarray]:
    array = model.arrays()[name]
    gather = functools.partial(multihost_utils.process_allgather, tiled=True)
    if inventory.logical_axes(model.config)[name][0] != "layers":
        yield gather(array)
    elif array.nbytes <= GATHERED_WHOLE:
        yield from gather(array)
    else:
        yield from (gather(array[number]) for number in range(len(array)))


@contextlib.contextmanager
def _drafted(folder: Path) -> Iterator[Path]:
    """Yields a temporary folder whose files are moved into ``folder`` on success.

    It is made inside ``folder``, which may be a mount point. The config is moved last, so an
    interrupted export does not load.
    """
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder, prefix=DRAFT) as scratch:
        try:
            yield Path(scratch)
        except (OSError, require("safetensors").SafetensorError) as error:
            raise ValueError(f"can't write {folder} ({error}); export to another folder") from error
        for name in sorted(os.listdir(scratch), key=lambda n: n in ("config.json", adapter.CONFIG)):
            Path(scratch, name).replace(folder / name)


def _write_texts(folder: Path, texts: Mapping[str, str]) -> None:
    for name, text in texts.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text, "utf-8")


def _beside_adapter(
    texts: Mapping[str, str], config: ModelConfig, base_model: str | None
) -> dict[str, str]:
    """The text files of an adapter's folder. The model's config is renamed ``base_config.json``, or
    the folder would be taken for a whole model.
    """
    files = {"base_config.json" if name == "config.json" else name: t for name, t in texts.items()}
    ends = {"eos_token_id": json.loads(texts["config.json"])["eos_token_id"]}
    files.setdefault(GENERATION, json.dumps(ends, indent=2))
    return files | {adapter.CONFIG: adapter.peft_config(config, base_model)}


def _text_files(
    config: ModelConfig, tokenizer: Tokenizer | None, dtype: DTypeLike
) -> dict[str, str]:
    fields = config_json.to_hf(config) | {"torch_dtype": jnp.dtype(dtype).name}
    files = dict(tokenizer.files if tokenizer else {})
    if tokenizer:
        ends = list(tokenizer.end_tokens)
        fields["bos_token_id"] = next(iter(tokenizer.start_tokens), fields["bos_token_id"])
        fields["eos_token_id"] = ends if len(ends) > 1 else next(iter(ends), None)
        if tokenizer.is_bytes:
            fields["charm_tokenizer"] = "bytes"
        if GENERATION in files:  # Where there is one, transformers stops by it alone.
            generation = json.loads(files[GENERATION]) | {"eos_token_id": fields["eos_token_id"]}
            files[GENERATION] = json.dumps(generation, indent=2)
    return files | {"config.json": json.dumps(fields, indent=2)}
