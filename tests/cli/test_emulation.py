"""The emulated cluster. Its network exists only inside namespaces that each test makes."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from charm_cli.runtime import cluster

from charm_jax import Topology, estimate

needs_namespaces = pytest.mark.skipif(bool(cluster.missing()), reason=f"needs {cluster.missing()}")


def launch(line):
    # A shell's background jobs ignore SIGINT, and their children inherit that.
    as_in_a_terminal = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)"
    program = f"{as_in_a_terminal}; from charm_cli.main import main; main()"
    command = [sys.executable, "-c", program, *line.split()]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def descendants(pid):
    files = Path(f"/proc/{pid}/task").glob("*/children")
    children = [int(child) for file in files for child in file.read_text().split()]
    return children + [each for child in children for each in descendants(child)]


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def command_line(pid):
    """Empty once the process has ended."""
    try:
        return Path(f"/proc/{pid}/cmdline").read_bytes()
    except OSError:
        return b""


@pytest.mark.slow
@needs_namespaces
@pytest.mark.parametrize(("uplink", "sharing"), [("device", 1), ("node", 2)])
def test_the_interface_counters_show_the_modelled_bytes(uplink, sharing):
    shape = {"batch": 1, "length": 128, "heads": 16, "head_dim": 128}
    flags = " ".join(f"--{name.replace('_', '-')} {value}" for name, value in shape.items())
    how = "--schedule charm --topology 2 --warmup 1 --iterations 8 --json"
    with launch(f"bench attention --emulate 2x2 --uplink {uplink} {flags} {how}") as process:
        try:
            out, errors = process.communicate(timeout=400)
        finally:
            process.kill()
    assert process.returncode == 0, errors
    topology = Topology(2, devices_per_uplink=sharing)
    model = estimate("charm", topology, devices=4, dtype="float32", **shape)
    counted = [1e6 * row["uplink_MB"] for row in json.loads(out)["rows"]]
    assert counted == pytest.approx([model.forward.uplink_bytes, model.backward.uplink_bytes], 0.05)


@needs_namespaces
@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_run_leaves_nothing_behind(how):
    def machine():
        return Path("/etc/hosts").read_text(), sorted(os.listdir("/sys/class/net"))

    def ranks():
        try:
            return [p for p in descendants(process.pid) if b"sethostname" in command_line(p)]
        except OSError:  # One of the commands that wire the cluster has just ended.
            return []

    before = machine()
    with launch("bench attention --emulate 2x1") as process:
        try:
            wait_until(lambda: len(ranks()) == 2)
            started = descendants(process.pid)
            process.send_signal(how)
            wait_until(lambda: not any(map(command_line, started)))
        finally:
            process.kill()
    assert machine() == before


def test_a_machine_without_namespaces_is_told_what_it_lacks(command, monkeypatch, tmp_path):
    monkeypatch.setattr(cluster.sys, "platform", "linux")
    monkeypatch.setattr(cluster, "_path", lambda: str(tmp_path))
    monkeypatch.setenv("PATH", str(tmp_path))
    assert "needs the unshare command; install util-linux" in command("doctor --emulate 2x2")[2]
    for tool in ("unshare", "ip", "tc"):
        (tmp_path / tool).write_text("#!/bin/sh\necho Operation not permitted >&2; exit 1\n")
        (tmp_path / tool).chmod(0o755)
    status, _, errors = command("doctor --emulate 2x2")
    assert status == 2 and "user namespaces" in errors and "Operation not permitted" in errors
