"""A run keeps its work: from another run, a full disk and a release that read its data wrongly."""

import errno
import resource
import shutil
from pathlib import Path

import charm_models
import fsspec
import orbax.checkpoint as ocp
import pytest
from charm_cli.main import run
from charm_cli.runtime import slurm
from charm_cli.train import run as running
from charm_cli.train.options import read_options
from charm_models.training import checkpoints, run_folder
from charm_models.training.checkpoint_writer import Writer
from etils.epath import backend
from fsspec.implementations.memory import MemoryFileSystem
from models.commands import SMALL, launch, lines, wait_until, words
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
from tensorboard.util.tensor_util import make_ndarray

FORMAT_1 = Path(__file__).parent / "checkpoint_format_1"


@pytest.fixture
def old(tmp_path):
    """A run of the first release, stopped after step 2."""
    return shutil.copytree(FORMAT_1, tmp_path / "old")


def resume(old, *flags):
    return run(words("train --steps 4 --config", old / "run.toml", *flags))


def test_a_second_run_in_a_folder_is_refused(old, capsys):
    with run_folder.locked(old / "run"):
        assert resume(old) == 2
    assert "another run is using" in capsys.readouterr().err
    assert [path.name for path in (old / "run").iterdir()] == ["2"]


def test_an_old_run_goes_on_with_a_warning_where_its_tokens_differ(old, capsys, monkeypatch):
    """Also to a URL, with TensorBoard, and with an export that fails at the end."""
    (old / "data.jsonl").write_text('{"text": [1, 2, 3, 4], "labels": [-100, -100, 3, 4]}')

    def full(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device", "out")

    monkeypatch.setattr(running, "save_pretrained", full)
    flags = "--checkpoint-dir", (old / "run").as_uri(), "--tensorboard", old / "board"
    assert resume(old, *flags, "--export", old / "out") == 2
    messages = capsys.readouterr().err
    assert "1 document(s) of token ids; 4 tokens, of which 50.0% count" in messages
    assert "warning: an older release began this run, and its tokens differ" in messages
    assert "The checkpoint is saved, and the same command exports it" in messages
    assert checkpoints.steps(old / "run") == [4, 2]
    (path,) = (old / "board").iterdir()
    events = [(e.step, v) for e in LegacyEventFileLoader(str(path)).Load() for v in e.summary.value]
    plotted = {
        step: make_ndarray(value.tensor).item() for step, value in events if value.tag == "loss"
    }
    assert plotted == pytest.approx({m["step"]: m["loss"] for m in lines(old / "metrics.jsonl")})
    (old / "data.jsonl").write_text('{"text": [1, 2, 3, 5], "labels": [-100, -100, 3, 5]}')
    assert resume(old) == 2


def test_without_a_checkpoint_a_failed_export_goes_elsewhere(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))

    def train(options, program, record, state):
        (tmp_path / "out").write_text("taken meanwhile")
        return state, {"step": 1}, 0

    monkeypatch.setattr(running, "_train", train)
    assert run(words("train --steps 1 --mesh seq=1", SMALL, "--export", tmp_path / "out")) == 2
    (spare,) = tmp_path.glob("charm-jax-export-*")
    assert f"The model is in {spare}" in capsys.readouterr().err
    assert charm_models.from_pretrained(spare).config.width == 16


@pytest.mark.slow
def test_a_failed_save_stops_the_run_with_one_line(old):
    """No file may grow past 6 KB: neither the arrays nor, soon, the metrics."""
    command = "train --steps 99999 --checkpoint-every 200 --config", old / "run.toml"
    process = launch(*command, PYTHONDONTWRITEBYTECODE="1")  # The limit would cut a .pyc short.
    resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (6000, 6000))
    messages = process.communicate()[1]
    assert process.returncode == 2
    assert "Traceback" not in messages
    assert "step 400/" not in messages
    assert "warning: can't write" in messages
    assert f"error: step 200 could not be saved in {old / 'run'} (File too large)" in messages
    assert messages.endswith("the checkpoint of step 2 is saved\n")
    assert [path.name for path in (old / "run").iterdir()] == ["2"]


class Bucket(MemoryFileSystem):
    protocol, root_marker = ("gs", "gcs"), ""

    @classmethod
    def _strip_protocol(cls, path):
        return "/" + str(path).removeprefix("gs://").strip("/")

    def glob(self, *arguments, **options):
        return [path.lstrip("/") for path in super().glob(*arguments, **options)]


def test_a_url_goes_to_orbax_as_it_is(tmp_path, monkeypatch):
    """The bucket is in memory, and Orbax's manager is never made."""
    bucket, given = Bucket(skip_instance_cache=True), []
    bucket.store, bucket.pseudo_dirs = {}, [""]
    monkeypatch.setattr(backend.fsspec_backend, "fs", lambda _: bucket)
    monkeypatch.setattr(fsspec, "filesystem", lambda _: bucket)
    monkeypatch.setattr(ocp, "CheckpointManager", lambda folder, **_: given.append(str(folder)))
    record = (FORMAT_1 / "run/2/record/metadata").read_bytes()
    bucket.pipe({f"b/run/{step}/record/metadata": record for step in (2, 3, 4)})
    bucket.pipe({f"b/run/{step}/commit_success.txt": b"" for step in (2, 3)})
    (tmp_path / "run.toml").write_text('checkpoint-dir = "gs://b/run"')
    folder = run_folder.location(read_options(tmp_path / "run.toml")["checkpoint_dir"])
    assert checkpoints.steps(folder) == [3, 2]  # Step 4 is unfinished.
    assert charm_models.load_tokenizer("gs://b/run") == charm_models.Tokenizer()
    with run_folder.locked(folder):
        Writer(folder, keep=1, step=2)._quiet.close()
    assert given == ["gs://b/run"]
    assert checkpoints.steps(folder) == [2]
    assert bucket.cat("b/run/damaged-3-1.kept/record/metadata") == record


@pytest.mark.parametrize(
    ("visible", "variables", "gpus"),
    [
        (8, "STEP_TASKS_PER_NODE=1(x2) LOCALID=0", range(8)),
        (8, "STEP_TASKS_PER_NODE=8(x2) LOCALID=3", [3]),
        (8, "STEP_TASKS_PER_NODE=8(x2),2 NODEID=2 LOCALID=1", range(4, 8)),
        (1, "STEP_TASKS_PER_NODE=8(x2) LOCALID=3", [0]),
        (4, "STEP_TASKS_PER_NODE=2 GPUS_PER_TASK=h100:4 LOCALID=1", range(4)),
        (4, "STEP_TASKS_PER_NODE=2 TRES_PER_TASK=cpu=8,gres/gpu:h100=4 LOCALID=1", range(4)),
        (4, "STEP_TASKS_PER_NODE=2 GPUS_ON_NODE=8 LOCALID=1", range(4)),
        (8, "STEP_TASKS_PER_NODE=8 GPUS_PER_TASK=1 GPUS_ON_NODE=8 LOCALID=5", [5]),
    ],
)
def test_slurm_tasks_use_every_gpu_once(visible, variables, gpus):
    given = dict(f"SLURM_{item}".split("=", 1) for item in variables.split())
    given["CUDA_VISIBLE_DEVICES"] = ",".join(map(str, range(visible)))
    assert slurm.own_gpus(given) == list(gpus)


@pytest.mark.slow
def test_a_killed_run_leaves_no_lock(old):
    first = launch("train --steps 1000000 --config", old / "run.toml")
    try:
        wait_until(lambda: len(lines(old / "metrics.jsonl")) > 1, first)
        assert resume(old) == 2
    finally:
        first.kill()
        first.communicate()
    assert resume(old) == 0
