"""Runs in processes of their own: the defaults, signals, kills and several hosts."""

import contextlib
import json
import re
import shutil
import signal
import socket

import charm_models
import manual
import numpy as np
import pytest
from charm_models.training import checkpoints
from models.commands import SMALL, launch, lines, losses, wait_until

pytestmark = pytest.mark.slow
STEPS = 150
# At the default rate, rounding alone parts two meshes' losses by 1e-4 within so many steps.
TRAIN = f"train {SMALL} --steps {STEPS} --learning-rate 1e-3"


@pytest.fixture
def start():
    with contextlib.ExitStack() as stack:

        def start(*parts, **options):
            process = stack.enter_context(launch(*parts, **options))
            stack.callback(process.kill)
            return process

        yield start


def finish(process, status=0):
    out, errors = process.communicate(timeout=400)
    assert process.returncode == status, errors
    return out, errors


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    path = tmp_path_factory.mktemp("unbroken") / "m.jsonl"
    with launch(TRAIN, "--mesh seq=1 --metrics", path) as process:
        finish(process)
    return losses(path)


def test_the_default_run_learns(start, tmp_path):
    _, log = finish(start("train --metrics", tmp_path / "auto", optimized=True))
    assert "8 cpu device(s) in 2 group(s)" in log
    assert "tokens/s" in log
    curve = losses(tmp_path / "auto")
    assert curve[39] < 0.75 * curve[0]
    print(f"loss {curve[0]:.2f} at step 1 and {curve[39]:.2f} at step 40")


def test_auto_ring_and_charm_follow_the_curve_of_one_device(start, tmp_path):
    """Not at the default rate: there one device drifts 3e-4 from itself in 40 steps when only the
    rate's last bits change."""

    def run(name, flags):
        command = f"train --steps 40 --layers 1 --batch 2 --learning-rate 1e-3 {flags} --metrics"
        finish(start(command, tmp_path / name, optimized=True))
        return losses(tmp_path / name), [line["gradient_norm"] for line in lines(tmp_path / name)]

    curve, norms = run("one", "--mesh seq=1")
    assert curve[39] < 0.75 * curve[0]
    for name in ("auto", "ring", "charm"):
        found, found_norms = run(name, f"--schedule {name}")
        np.testing.assert_allclose(found, curve, atol=1e-5)
        np.testing.assert_allclose(found_norms, norms, rtol=1e-5)


def test_only_checkpoints_need_grain_and_orbax(start, tmp_path):
    absent = "grain", "orbax", "etils", "tensorstore", "huggingface_hub", "tokenizers"
    command = (f"train {SMALL} --steps {STEPS} --mesh seq=1 --holdout 0.01 --json",)
    out, log = finish(start(*command, without=absent))
    assert json.loads(out)["eval_loss"] < 0.75 * np.log(257)
    assert "warning: grain is not installed" in log
    _, log = finish(start(*command, "--checkpoint-dir", tmp_path, without=absent), 2)
    assert "--checkpoint-dir needs grain" in log


def test_the_readmes_run_of_both_papers_merges_in_the_switch(start, unbroken):
    [flags] = re.findall(r"run train (.*)# both papers", (manual.ROOT / "README.md").read_text())
    command = TRAIN, flags, f"--steps 2 --decay-steps {STEPS} --json"
    summary = json.loads(finish(start(*command))[0])
    assert summary["loss"] == pytest.approx(unbroken[1], abs=1e-4)
    assert 0 < summary["switch"]["merges"] < summary["switch"]["requests"]


def test_a_run_stopped_and_killed_follows_the_unbroken_curve(start, unbroken, tmp_path):
    folder, metrics = tmp_path / "run", tmp_path / "m.jsonl"
    command = TRAIN, "--mesh seq=1 --checkpoint-dir", folder, "--metrics", metrics

    for number in (signal.SIGTERM, signal.SIGINT):
        process, done = start(*command), len(lines(metrics))
        wait_until(lambda done=done: len(lines(metrics)) > done, process)
        process.send_signal(number)
        finish(process, 128 + number)
        assert checkpoints.steps(folder)[0] == len(lines(metrics)) < 100

    process, done = start(*command, "--checkpoint-every 2"), len(lines(metrics))
    wait_until(lambda: len(lines(metrics)) > done + 4, process)
    wait_until(lambda: any(folder.glob("*tmp*/weights*")), process)
    process.kill()
    finish(process, -signal.SIGKILL)

    assert "resuming from step" in finish(start(*command))[1]
    assert losses(metrics) == unbroken
    assert not list(folder.glob("*tmp*"))


def pair(start, *parts):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    flags = f"--coordinator {address} --processes 2 --peer-timeout 30 --process-id"
    return [
        start(TRAIN, *parts, f"{flags} {number}", JAX_COORDINATOR_BIND_ADDRESS=address)
        for number in range(2)
    ]


def test_two_processes_follow_one_through_a_stop_a_death_and_damage(start, unbroken, tmp_path):
    folder, metrics = tmp_path / "run", tmp_path / "m.jsonl"
    outputs = "--checkpoint-dir", folder, "--metrics", metrics

    first, second = pair(start, "--mesh data=2,seq=2", *outputs)
    wait_until(lambda: len(lines(metrics)) > 2, first)
    second.terminate()
    for process in (first, second):
        finish(process, 128 + signal.SIGTERM)
    (stopped,) = checkpoints.steps(folder)

    first, second = pair(start, "--mesh seq=2 --checkpoint-every 10", *outputs)
    wait_until(lambda: checkpoints.steps(folder)[0] > stopped, first)
    second.kill()
    assert first.wait(timeout=90) != 0

    shutil.rmtree(folder / str(checkpoints.steps(folder)[0]) / "weights/ocdbt.process_1")
    first, second = pair(start, "--mesh seq=2 --json --export", tmp_path / "export", *outputs)
    out, errors = finish(first)
    assert "is damaged" in errors and json.loads(out)["step"] == len(unbroken)
    assert "loss" not in "".join(finish(second))
    np.testing.assert_allclose(losses(metrics), unbroken, atol=1e-4)
    saved, exported = (charm_models.from_pretrained(path) for path in (folder, tmp_path / "export"))
    np.testing.assert_array_equal(saved.arrays()["up"], exported.arrays()["up"])
