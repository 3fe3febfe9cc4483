import json
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
from charm_cli.main import run
from charm_models import Tokenizer
from charm_models.model.gpt import make_gpt
from charm_models.parallel.parallelism import Parallelism
from charm_models.training import checkpoints
from charm_models.training.checkpoint_writer import Writer
from models.commands import lines, words
from models.plain_gpt import LLAMA, mesh, random_weights

FORMAT_1 = Path(__file__).parent / "checkpoint_format_1"


def trees(step):
    return {name: random_weights(LLAMA, 3 * step + n) for n, name in enumerate(checkpoints.TREES)}


def record(step):
    return checkpoints.Record(step, 10 * step, LLAMA, Tokenizer(), {"seed": 0})


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder, parallel = tmp_path_factory.mktemp("saved"), Parallelism(mesh(data=2, tensor=2))
    writer = Writer(folder, keep=2, step=0)
    for step in (1, 2):
        arrays = {k: make_gpt(LLAMA, parallel, v).arrays() for k, v in trees(step).items()}
        writer.save(record(step), arrays)
    writer.close()
    return folder


@pytest.fixture
def folder(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "run")


def assert_restores(folder, step):
    warnings = []
    found, arrays = checkpoints.restore(folder, Parallelism(mesh(seq=3)), warnings.append)
    assert found == record(step)
    jax.tree.map(np.testing.assert_array_equal, arrays, trees(step))
    return warnings


def largest_file(folder):
    return max((p for p in folder.rglob("*") if p.is_file()), key=lambda p: p.stat().st_size)


def edit(path, change):
    path.write_bytes(change(path.read_bytes()))


def flip_a_bit(data):
    middle = len(data) // 2
    return data[:middle] + bytes([data[middle] ^ 1]) + data[middle + 1 :]


DAMAGE = {
    "a file cut short": lambda path: edit(largest_file(path / "nu"), lambda data: data[:99]),
    "a file gone": lambda path: (path / "weights/manifest.ocdbt").unlink(),
    "a bit flipped": lambda path: [edit(file, flip_a_bit) for file in path.glob("weights/**/d/*")],
    "arrays swapped": lambda path: shutil.copytree(path / "nu", path / "mu", dirs_exist_ok=True),
    "a record emptied": lambda path: edit(path / "record/metadata", lambda data: b""),
    "a record changed": lambda path: edit(
        path / "record/metadata", lambda d: d.replace(b"37", b"38")
    ),
    "all gone": lambda path: (shutil.rmtree(path), path.mkdir()),
}


def test_the_newest_opens_on_another_mesh_and_an_unfinished_one_is_not_seen(folder):
    shutil.copytree(folder / "2", folder / "3.orbax-checkpoint-tmp")
    assert assert_restores(folder, 2) == []
    assert assert_restores(folder / "1", 1) == []


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_a_damaged_checkpoint_falls_back_with_a_warning(folder, damage):
    damage(folder / "2")
    (warning,) = assert_restores(folder, 1)
    assert "is damaged (2: " in warning
    damage(folder / "1")
    with pytest.raises(ValueError, match="no usable checkpoint"):
        assert_restores(folder, 1)


def test_a_later_format_is_refused_and_not_passed_over(folder):
    path = folder / "2/record/metadata"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 99}))
    with pytest.raises(ValueError, match=r"format version 99.*upgrade"):
        assert_restores(folder, 1)


def test_format_1_still_resumes(tmp_path):
    """The folder is a run stopped after step 2, with its data and options. Never write it anew."""
    folder = shutil.copytree(FORMAT_1, tmp_path / "copy")
    assert run(words("train --steps 4 --config", folder / "run.toml")) == 0
    resumed, unbroken = lines(folder / "metrics.jsonl"), lines(folder / "unbroken.jsonl")[2:]
    assert [line["step"] for line in resumed] == [3, 4]
    for name in ("loss", "weight_norm"):
        expected = [line[name] for line in unbroken]
        np.testing.assert_allclose([line[name] for line in resumed], expected, rtol=1e-5)
