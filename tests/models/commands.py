"""Runs `charm-jax` on a model small enough to compile in moments."""

import json
import os
import subprocess
import sys
import time

SMALL = "--layers 1 --width 16 --hidden 16 --heads 2 --head-dim 4 --batch 4 --length 16"


def words(*parts):
    """Strings split at spaces, and paths stay whole."""
    return [w for part in parts for w in (part.split() if isinstance(part, str) else [str(part)])]


def launch(*parts, optimized=False, without=(), **variables):
    """`without` names modules to treat as not installed."""
    environment = {k: v for k, v in os.environ.items() if not (optimized and k == "XLA_FLAGS")}
    hide = f"import sys; sys.modules.update(dict.fromkeys({without}))"
    program = f"{hide}; from charm_cli.main import main; main()"
    command = [sys.executable, "-c", program, *words(*parts)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(command, env=environment | variables, text=True, **pipes)


def lines(path):
    whole = path.read_text().split("\n")[:-1] if path.exists() else []
    return [json.loads(line) for line in whole]


def losses(path):
    found = lines(path)
    assert [line["step"] for line in found] == list(range(1, len(found) + 1))
    return [line["loss"] for line in found]


def wait_until(condition, process, seconds=240):
    deadline = time.monotonic() + seconds
    while not condition():
        assert process.poll() is None, process.communicate()
        assert time.monotonic() < deadline
        time.sleep(0.002)
