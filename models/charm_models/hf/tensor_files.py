"""Reads and writes weights as Hugging Face's safetensors files."""

import contextlib
import dataclasses
import functools
import json
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Protocol

import jax
import numpy as np
from jax.typing import DTypeLike

from charm_models._base.extras import require
from charm_models.hf import hub, multimodal
from charm_models.hf.stored_tensors import StoredTensor, stored_tensors
from charm_models.model.config import ModelConfig
from charm_models.model.families import FAMILIES
from charm_models.model.families.family import HEAD, Family
from charm_models.model.weights import inventory
from charm_models.model.weights.stored_names import NamedArrays

# Constants that older files carry, and the copy of a tied embedding.
NOT_WEIGHTS = re.compile(rf".*\.attn\.(masked_)?bias|.*\.rotary_emb\.inv_freq|{re.escape(HEAD)}")
ROWS_AT_ONCE = 4096
# From a weight's name to each of its layers in turn, or to the whole of one that is not stacked.
LayerReader = Callable[[str], Iterator[np.ndarray]]


class Tensor(Protocol):
    """A tensor in an open file, of which only the parts asked for are read."""

    def get_shape(self) -> list[int]: ...
    def get_dtype(self) -> str: ...
    def __getitem__(self, region: tuple[slice, ...]) -> np.ndarray: ...


def read(
    folder: Path, config: ModelConfig, wanted: Mapping[str, jax.ShapeDtypeStruct]
) -> NamedArrays:
    """Each device's shard comes straight from the files, so no host holds the whole model."""
    with _checked(folder, config) as (tensors, storage):
        return {
            name: jax.make_array_from_callback(
                x.shape, x.sharding, functools.partial(_shard, tensors, storage[name], x.dtype)
            )
            for name, x in wanted.items()
        }


def read_layers(folder: Path, config: ModelConfig, name: str) -> Iterator[np.ndarray]:
    """Yields one weight in float32, a layer at a time."""
    whole = (slice(None),) * len(inventory.shapes(config)[name])
    with _checked(folder, config) as (tensors, storage):
        for key in storage[name].keys:
            one = _shard(
                tensors, dataclasses.replace(storage[name], keys=(key,)), np.float32, whole
            )
            yield one[0] if storage[name].stacked else one


def table_rows(folder: Path, config: ModelConfig, tokens: Sequence[int]) -> list[np.ndarray]:
    """The tokens' rows of the embedding, and of the unembedding if there is one."""
    with _checked(folder, config) as (tensors, storage):
        tables = (tensors[storage[n].keys[0]] for n in ("embedding", "unembedding") if n in storage)
        rows = ([table[(slice(n, n + 1),)] for n in tokens] for table in tables)
        return [np.concatenate(each, dtype=np.float32) for each in rows]


def has_own_head(folder: Path, config: ModelConfig) -> bool:
    """Whether the files have an unembedding that is no copy of the embedding."""
    with _checked(folder, config) as (tensors, storage):
        return HEAD in tensors and _differ(tensors[HEAD], tensors[storage["embedding"].keys[0]])


def is_bfloat16(folder: Path, config: ModelConfig) -> bool:
    """Whether the files have all the matrices and embedding tables in bfloat16."""
    with _checked(folder, config) as (tensors, storage):
        keys = (key for name in inventory.matrices(config) for key in storage[name].keys)
        return all(tensors[key].get_dtype() == "BF16" for key in keys)


@contextlib.contextmanager
def _checked(
    folder: Path, config: ModelConfig
) -> Iterator[tuple[Mapping[str, Tensor], Mapping[str, StoredTensor]]]:
    storage = stored_tensors(config)
    with contextlib.ExitStack() as files:
        tensors = _open(folder, FAMILIES[config.family], files)
        _check(tensors, storage, folder)
        yield tensors, storage


def _open(folder: Path, family: Family, files: contextlib.ExitStack) -> dict[str, Tensor]:
    safetensors = require("safetensors")
    paths = [folder / "model.safetensors"]
    if not paths[0].is_file() and (index := folder / "model.safetensors.index.json").is_file():
        paths = [folder / name for name in set(hub.read_json(index).get("weight_map", {}).values())]
    tensors: dict[str, Tensor] = {}
    for path in paths:
        if not path.is_file():
            raise ValueError(f"{folder} has no {path.name}; use a model with safetensors weights")
        try:
            file = files.enter_context(safetensors.safe_open(path, "np"))
        except safetensors.SafetensorError as error:
            raise ValueError(f"{path} is damaged ({error}); download it again") from error
        for key in file.keys():  # noqa: SIM118
            if (name := multimodal.text_key(family, key)) is not None:
                tensors[name] = file.get_slice(key)
    return tensors


def _check(
    tensors: Mapping[str, Tensor], storage: Mapping[str, StoredTensor], folder: Path
) -> None:
    shapes = {key: stored.shape for stored in storage.values() for key in stored.keys}
    fix = "use the config.json that belongs to these weights"
    for key, shape in shapes.items():
        if key not in tensors:
            raise ValueError(f"{folder} lacks the tensor {key}; {fix}")
        if (found := tuple(tensors[key].get_shape())) != shape:
            raise ValueError(f"{folder}: {key} has shape {found} in place of {shape}; {fix}")
        if (dtype := tensors[key].get_dtype()) not in ("F64", "F32", "F16", "BF16"):
            raise ValueError(f"{folder}: {key} is {dtype}; use weights that are not quantized")
    for key in tensors:
        if key not in shapes and not NOT_WEIGHTS.fullmatch(key):
            raise ValueError(f"{folder} has a tensor {key} that this model can't use; {fix}")


def _differ(a: Tensor, b: Tensor) -> bool:
    if a.get_shape() != b.get_shape():
        return True
    rows = a.get_shape()[0]
    parts = ((slice(n, min(n + ROWS_AT_ONCE, rows)),) for n in range(0, rows, ROWS_AT_ONCE))
    return not all(np.array_equal(a[part], b[part], equal_nan=True) for part in parts)


def _shard(
    tensors: Mapping[str, Tensor],
    stored: StoredTensor,
    dtype: DTypeLike,
    index: tuple[slice, ...] | None,
) -> np.ndarray:
    """Reads one device's shard of a weight. ``index`` must split neither the layers nor a head."""
    assert index is not None
    cuts, region, shape = iter(index[stored.stacked :]), [], []
    for sizes in stored.merges:
        kept, *whole = [range(size)[next(cuts)] for size in sizes]
        unit = math.prod(sizes[1:])
        region.append(slice(kept.start * unit, kept.stop * unit))
        shape += [len(kept), *map(len, whole)]
    spans = stored.last_axis_spans(kept)

    def piece(key: str, span: slice) -> np.ndarray:
        first, *others = (*region[:-1], span)[:: -1 if stored.transposed else 1]
        if stored.depthwise:
            return tensors[key][(first, slice(None), *others)][:, 0].T
        found = tensors[key][(first, *others)]
        return found.T if stored.transposed else found

    def layer(key: str) -> np.ndarray:
        if not stored.sections:
            return piece(key, spans[0])
        return np.concatenate([piece(key, span).reshape(*shape[:-1], -1) for span in spans], -1)

    pieces = [layer(key) for key in stored.keys]
    stack = np.stack(pieces, dtype=dtype, casting="unsafe").reshape(-1, *shape)
    return stack if stored.stacked else stack[0]


def tensors(
    config: ModelConfig, layers: LayerReader, dtype: DTypeLike
) -> Iterator[tuple[str, np.ndarray]]:
    """Yields ``(key, tensor)`` for the files, making each tensor only when it is asked for."""
    for stored in (stored for stored in stored_tensors(config).values() if stored.part == 0):
        shape = tuple(map(math.prod, stored.merges))
        for key, *parts in zip(stored.keys, *map(layers, stored.sharing), strict=True):
            joined = np.concatenate(
                [part.astype(dtype, copy=False).reshape(shape) for part in parts], -1
            )
            joined = stored.in_file_order(joined)
            tensor = np.ascontiguousarray(joined.T if stored.transposed else joined)
            full = key if key == HEAD else FAMILIES[config.family].prefix + key
            yield full, tensor.reshape(stored.shape)


def write(folder: Path, named: Iterable[tuple[str, np.ndarray]], max_bytes: int) -> None:
    """Writes safetensors files of at most ``max_bytes`` each, and their index. A larger tensor gets
    a file of its own. Only one file's tensors are in memory at a time.
    """
    held: dict[str, np.ndarray] = {}
    numbers: dict[str, int] = {}
    number, size, total = 1, 0, 0
    for key, tensor in named:
        if held and size + tensor.nbytes > max_bytes:
            save(folder / str(number), held)
            held, size, number = {}, 0, number + 1
        held[key], numbers[key] = tensor, number
        size, total = size + tensor.nbytes, total + tensor.nbytes
    save(folder / (str(number) if number > 1 else "model.safetensors"), held)
    if number > 1:
        names = {n: f"model-{n:05}-of-{number:05}.safetensors" for n in range(1, number + 1)}
        for n, name in names.items():
            (folder / str(n)).rename(folder / name)
        places = {key: names[n] for key, n in numbers.items()}
        index = {"metadata": {"total_size": total}, "weight_map": places}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))


def save(path: Path, named: Mapping[str, np.ndarray]) -> None:
    path.touch()
    mode = path.stat().st_mode
    contiguous = {key: np.ascontiguousarray(tensor) for key, tensor in named.items()}
    require("safetensors.numpy").save_file(contiguous, path, metadata={"format": "pt"})
    path.chmod(mode)  # safetensors leaves its file readable by the owner alone.
