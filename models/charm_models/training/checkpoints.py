"""Reads checkpoints: Orbax folders named by their step, which open on any mesh.

A checkpoint has four items. ``weights``, ``mu`` and ``nu`` are arrays by stored name; under LoRA,
only the adapters have Adam's moments. ``record`` is JSON: the format version, a `Record`, and
checksums of both it and the arrays.

Formats 2 and 3 each add fields to the config. In format 3 the record may also name a `BaseModel`.
Then ``weights`` has only the adapters, and the other weights' checksums identify that base.
"""

import contextlib
import dataclasses
import json
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from charm_models.data import token_file
from charm_models.hf import tensor_files
from charm_models.model.config import ModelConfig, config_from_dict
from charm_models.model.weights import inventory
from charm_models.model.weights.stored_names import NamedArrays
from charm_models.parallel import processes
from charm_models.parallel.parallelism import Parallelism
from charm_models.tokenizer.tokenizer import Tokenizer
from charm_models.training import failures
from charm_models.training.base_model import BaseModel
from charm_models.training.run_folder import absolute, location, steps

FORMAT_VERSION = 3
TREES = ("weights", "mu", "nu")
Settings = Mapping[str, str | int | float]
Warn = Callable[[str], None]
Result = TypeVar("Result")


class Damaged(Exception):
    pass


@dataclasses.dataclass(frozen=True)
class Record:
    """A checkpoint's metadata.

    ``position`` counts the sequences trained on so far, and ``settings`` has the run's other
    options. If there is a ``base``, the frozen weights are read from it, and not saved.
    """

    step: int
    position: int
    config: ModelConfig
    tokenizer: Tokenizer
    settings: Settings
    base: BaseModel | None = None

    @property
    def has_older_data_format(self) -> bool:
        """Whether the run's data was tokenized by older rules, which may give other tokens."""
        return self.settings.get("data_format") != token_file.FORMAT_VERSION


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """One step's folder, whose record has been read. Reading more may find it `Damaged`."""

    path: Path
    record: Record
    checksums: Mapping[str, dict[str, int]]

    def read(self, parallel: Parallelism, trees: Sequence[str] = TREES) -> dict[str, NamedArrays]:
        config, base = self.record.config, self.record.base
        every, trained = (
            inventory.abstract(config, parallel),
            inventory.abstract_trained(config, parallel),
        )
        saved = {"weights": trained if base else every, "mu": trained, "nu": trained}
        arrays = self._read_saved({name: saved[name] for name in trees})
        if base and "weights" in trees:
            wanted = {name: x for name, x in every.items() if name not in trained}
            with self._base_folder() as folder:
                frozen = tensor_files.read(folder, config.without_lora(), wanted)
                for name, found in checksums_of({"weights": frozen})["weights"].items():
                    self._check_frozen(name, found)
            arrays["weights"] |= frozen
        return arrays

    def layers(self, parallel: Parallelism, name: str) -> Iterator[np.ndarray]:
        """Yields one weight a layer at a time, as a `tensor_files.LayerReader` does."""
        config = self.record.config
        if self.record.base and name not in inventory.abstract_trained(config, parallel):
            with self._base_folder() as folder:
                total = 0
                for layer in tensor_files.read_layers(folder, config.without_lora(), name):
                    total += int(layer.view(np.uint32).sum(dtype=np.uint32))
                    yield layer
                self._check_frozen(name, total % 2**32)
            return
        wanted = {"weights": {name: inventory.abstract(config, parallel)[name]}}
        whole = np.asarray(self._read_saved(wanted)["weights"][name])
        yield from whole if inventory.logical_axes(config)[name][0] == "layers" else [whole]

    def _read_saved(
        self, wanted: Mapping[str, Mapping[str, jax.ShapeDtypeStruct]]
    ) -> dict[str, NamedArrays]:
        arrays = _read_arrays(self.path, wanted)
        for tree, found in checksums_of(arrays).items():
            if not found.items() <= self.checksums[tree].items():
                raise Damaged("its arrays fail their checksums")
        return arrays

    @contextlib.contextmanager
    def _base_folder(self) -> Iterator[Path]:
        base = self.record.base
        assert base is not None
        folder = base.folder(self.path.parent)
        try:
            yield folder
        except ValueError as error:
            raise base.mismatch(self.path.parent, error) from error

    def _check_frozen(self, name: str, checksum: int) -> None:
        if checksum != self.checksums["weights"][name]:
            raise ValueError(f"its weights differ in {name!r}")


def is_checkpoint(source: str | Path) -> bool:
    """Whether this is a run's folder, or one step's folder in it."""
    folder = location(source)
    return not (folder / "config.json").exists() and bool(_candidates(folder))


def newest_record(folder: Path) -> Record:
    """The record of the newest checkpoint whose record can be read."""
    return from_newest(folder, lambda checkpoint: checkpoint.record, lambda _: None)


def restore(
    folder: Path,
    parallel: Parallelism,
    warn: Warn,
    trees: Sequence[str] = TREES,
    base: str | None = None,
) -> tuple[Record, dict[str, NamedArrays]]:
    """The record and the arrays of the newest checkpoint that is not damaged."""
    return from_newest(
        folder, lambda found: (found.record, found.read(parallel, trees)), warn, base
    )


def from_newest(
    folder: Path, use: Callable[[Checkpoint], Result], warn: Warn, base: str | None = None
) -> Result:
    """Returns ``use(checkpoint)`` for the newest checkpoint on which it does not raise `Damaged`.

    ``base`` overrides the location of the base model, if the checkpoint names one.
    """
    reasons = []
    for path in _candidates(folder):
        try:
            record, checksums = _read_record(path)
            if base and record.base:
                record = dataclasses.replace(record, base=BaseModel(base))
            result = use(Checkpoint(path, record, checksums))
        except Damaged as error:
            reasons.append(f"{path.name}: {error}")
            continue
        for reason in reasons:
            warn(f"a checkpoint in {folder} is damaged ({reason}); using step {record.step}")
        return result
    raise ValueError(
        f"{folder} has no usable checkpoint ({'; '.join(reasons) or 'it has none at all'});"
        " restore it from a copy, or name another folder"
    )


def _candidates(folder: Path) -> list[Path]:
    return [folder] if (folder / "record").is_dir() else [folder / str(n) for n in steps(folder)]


def _read_record(path: Path) -> tuple[Record, dict[str, dict[str, int]]]:
    try:
        body = json.loads((path / "record" / "metadata").read_bytes())
        version = body.pop("format_version")
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise Damaged("its record can't be read") from error
    if version not in range(1, FORMAT_VERSION + 1):
        raise ValueError(
            f"{path} has format version {version}, and this charm-jax reads up to"
            f" {FORMAT_VERSION}; upgrade charm-jax"
        )
    if body.pop("checksum", None) != crc(body):
        raise Damaged("its record fails its checksum")
    tokenizer = Tokenizer(body["tokenizer"]["files"], tuple(body["tokenizer"]["end_tokens"]))
    config = config_from_dict(body["config"])
    base = BaseModel(**body["base"]) if "base" in body else None
    record = Record(body["step"], body["position"], config, tokenizer, body["settings"], base)
    return record, body["checksums"]


def _read_arrays(
    path: Path, wanted: Mapping[str, Mapping[str, jax.ShapeDtypeStruct]]
) -> dict[str, NamedArrays]:
    import orbax.checkpoint as ocp
    from etils import epath

    failures.ignore_late_answers()
    # The bare handler has no barrier, at which the others would wait for a process that failed.
    handler, arrays, failure = ocp.PyTreeCheckpointHandler(), {}, None
    try:
        for name, shapes in wanted.items():
            placements = ocp.checkpoint_utils.construct_restore_args(shapes)
            arguments = ocp.args.PyTreeRestore(shapes, placements, partial_restore=True)
            arrays[name] = handler.restore(epath.Path(absolute(path) / name), args=arguments)
    except Exception as error:  # What Orbax and TensorStore raise depends on which file is hurt.
        failure = error
    if processes.all_max(failure is not None):
        reason = failures.reason(failure or "in another process")
        raise Damaged(f"its arrays can't be read: {reason}") from failure
    return arrays


def checksums_of(trees: Mapping[str, NamedArrays]) -> dict[str, dict[str, int]]:
    """A checksum of each array, since Orbax stores none. It is the sum of the bit patterns modulo
    2³², which does not depend on the order of summation, and so not on the mesh.
    """
    sums = {name: _bit_sums(tree) for name, tree in trees.items()}
    return jax.tree.map(int, sums)


@jax.jit
def _bit_sums(tree: NamedArrays) -> dict[str, Array]:
    return {
        name: jnp.sum(lax.bitcast_convert_type(x.astype(jnp.float32), jnp.uint32), dtype=jnp.uint32)
        for name, x in tree.items()
    }


def crc(body: Mapping[str, object]) -> int:
    return zlib.crc32(json.dumps(body, sort_keys=True).encode())
