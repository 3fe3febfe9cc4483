"""No command takes the CPU for a GPU whose CUDA did not start."""

import json
import logging
import os
import subprocess
import sys

import jax
import pytest
from charm_cli.runtime import cuda

CAUSE = "cuInit(0) failed: CUDA_ERROR_INSUFFICIENT_DRIVER"


def test_doctor_fails_with_the_cause_that_a_broken_plugin_gives_jax(tmp_path):
    (tmp_path / "broken.py").write_text(f"def initialize(): raise RuntimeError({CAUSE!r})")
    (tmp_path / "broken-1.dist-info").mkdir()
    (tmp_path / "broken-1.dist-info/METADATA").write_text("Name: broken\nVersion: 1")
    (tmp_path / "broken-1.dist-info/entry_points.txt").write_text("[jax_plugins]\ncuda = broken")
    # This stands in for the real plugin too, which might start.
    (tmp_path / "jax_plugins.py").write_text("__path__ = []")
    path = os.pathsep.join([str(tmp_path), *sys.path])
    environment = os.environ | {"JAX_PLATFORMS": "", "PYTHONPATH": path}
    environment.pop("CUDA_VISIBLE_DEVICES", None)
    line = [sys.executable, "-m", "charm_cli", "doctor", "--only", "main", "--json"]
    run = subprocess.run(line, env=environment, capture_output=True, text=True)
    (row,) = json.loads(run.stdout)["rows"]
    assert run.returncode == 1 and "Traceback" not in run.stderr
    assert row["result"].startswith(f"FAILED: CUDA did not start: RuntimeError: {CAUSE}")


@pytest.fixture
def machine(monkeypatch):
    """Poses as a machine on which JAX raises the failure, or logs it and takes the CPU."""

    def pose(plugin, gpu, platforms="", raises=False):
        def default_backend():
            if raises:
                raise RuntimeError(f"Unable to initialize backend 'cuda': {CAUSE}")
            if plugin:
                logging.getLogger("jax.plugins").error("failed", exc_info=RuntimeError(CAUSE))
            return "cpu"

        values = jax.config.values | {"jax_platforms": platforms}
        monkeypatch.setattr(type(jax.config), "values", values)
        monkeypatch.setattr(jax, "default_backend", default_backend)
        monkeypatch.setattr(cuda, "_has_plugin", lambda: plugin)
        monkeypatch.setattr(cuda, "_has_gpu", lambda: gpu)
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)

    return pose


@pytest.mark.parametrize("line", ["train", "bench kernel", "bench attention", "bench matmul"])
@pytest.mark.parametrize("raises", [False, True])
def test_a_command_stops_beside_a_gpu_that_it_cannot_use(command, machine, line, raises):
    machine(plugin=True, gpu=True, raises=raises)
    status, out, errors = command(line)
    assert (status, out) == (2, "") and errors.startswith("error: CUDA did not start")
    assert CAUSE in errors and "JAX_PLATFORMS=cpu" in errors


@pytest.mark.parametrize(
    ("plugin", "gpu", "cause"),
    [(True, False, "no NVIDIA GPU is visible"), (False, True, "plugin is not installed")],
)
def test_half_a_set_up_warns_and_fails_doctor(command, machine, capsys, plugin, gpu, cause):
    machine(plugin, gpu)
    cuda.start_backends()
    warning = capsys.readouterr().err
    assert warning.startswith("warning: running on the CPU") and cause in warning
    status, out, _ = command("doctor --only main")
    assert status == 1 and out.startswith("FAILED") and cause in out


def test_cuda_that_was_asked_for_must_start(machine):
    machine(plugin=False, gpu=False, platforms="cuda,cpu")
    with pytest.raises(cuda.StartFailure, match="plugin is not installed"):
        cuda.start_backends()


def test_a_cpu_that_is_expected_gets_no_word(machine, monkeypatch, capsys):
    for how in ((False, False), (True, True, "cpu")):
        machine(*how)
        cuda.start_backends(strict=True)
    machine(plugin=True, gpu=True)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    cuda.start_backends(strict=True)
    assert capsys.readouterr().err == ""
