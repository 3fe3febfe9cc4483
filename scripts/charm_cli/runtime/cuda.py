"""Starts JAX's backends, and notices when CUDA was meant to run and the CPU has taken its place."""

import importlib.metadata
import logging
import logging.handlers
import os

from charm_cli._base.errors import UsageError
from charm_cli._base.output import in_one_line, say

# The driver's files on Linux, in a container and under WSL.
GPU_FILES = ("/dev/nvidia0", "/dev/nvidiactl", "/dev/dxg")
FIX = (
    "install the extra cuda, or cuda12 for a driver older than 580 or a GPU older than Turing;"
    " to use the CPU, set JAX_PLATFORMS=cpu"
)


class StartFailure(UsageError):
    def __init__(self, cause: str) -> None:
        super().__init__(f"CUDA did not start: {cause.rstrip('. ')}; {FIX}")


def start_backends(strict: bool = False) -> None:
    """Raises `StartFailure` if CUDA was asked for, or has both its plugin and a GPU, and fails.

    With only the plugin or only a GPU, the CPU may be what the user wants. That gives a warning,
    unless ``strict``. With neither, or where the environment rules GPUs out, the CPU is expected.
    """
    import jax

    platforms = set(filter(None, (jax.config.values["jax_platforms"] or "").split(",")))
    asked = not platforms.isdisjoint({"cuda", "gpu"})
    if not asked and (platforms or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")):
        return

    # JAX only logs why a plugin failed, and goes on without it.
    log = logging.handlers.BufferingHandler(capacity=1000)
    log.setLevel(logging.WARNING)
    logging.getLogger("jax").addHandler(log)
    try:
        backend = jax.default_backend()
    except (RuntimeError, AssertionError) as error:  # JAX asserts that some backend is left.
        if not (asked or "cuda" in str(error)):
            raise
        raise StartFailure(_cause(log.buffer, str(error))) from error
    finally:
        logging.getLogger("jax").removeHandler(log)

    signs = _has_plugin(), _has_gpu()
    if backend != "cpu" or not (asked or any(signs)):
        for record in log.buffer:
            say(log.format(record))
        return
    failure = StartFailure(_cause(log.buffer))
    if strict or asked or all(signs):
        raise failure
    say(f"warning: running on the CPU. {failure}")


def _cause(records: list[logging.LogRecord], raised: str = "") -> str:
    if not _has_plugin():
        return "JAX's CUDA plugin is not installed"
    errors = [error for record in records if record.exc_info and (error := record.exc_info[1])]
    causes = [*map(in_one_line, errors), raised]
    if not any(causes):
        causes = [record.getMessage() for record in records]
    causes.append("" if _has_gpu() else "no NVIDIA GPU is visible")
    return " ".join("; ".join(filter(None, causes)).split()) or "JAX gives no reason"


def _has_plugin() -> bool:
    return any("cuda" in x.name for x in importlib.metadata.entry_points(group="jax_plugins"))


def _has_gpu() -> bool:
    return any(map(os.path.exists, GPU_FILES))
