"""What ``charm-jax train`` shows and writes as it goes. Only process 0 does either."""

import contextlib
import itertools
import json
import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

import jax
from charm_models.training.loop import Metrics
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

from charm_cli._base import output
from charm_cli._base.errors import UsageError, usage_errors

LINES_IN_A_LOG = 10
MAX_STEPS_PER_LINE = 100


def is_main_process() -> bool:
    return jax.process_index() == 0


def say(message: str) -> None:
    if is_main_process():
        output.say(message)


def warn(message: str) -> None:
    say(f"warning: {message}")


def check_metrics_file(path: Path) -> None:
    """Refuses a path that can't be written, or that holds anything but earlier metrics."""
    if path.is_dir():
        raise UsageError(f"--metrics {path} is a folder; give a file")
    if path.is_file():
        with path.open("rb") as file:
            if not b'{"step": '.startswith(file.read(9)):
                raise UsageError(
                    f"--metrics {path} exists and holds something else; give a new file"
                )
    parent = next(folder for folder in path.resolve().parents if folder.exists())
    if not parent.is_dir() or not os.access(path if path.exists() else parent, os.W_OK):
        raise UsageError(f"--metrics {path} can't be written; give another file")


@contextlib.contextmanager
def metrics_writer(path: Path | None, done: int) -> Iterator[Callable[[Metrics], object]]:
    """Keeps the lines of the steps that are ``done``, so that each step stands once. If there are
    others, the file is first copied beside itself."""
    if path is None or not is_main_process():
        yield lambda metrics: None
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.is_file() and (size := _size_through(path, done)) < path.stat().st_size:
        copies = (path.with_name(f"{path.stem}.{n}{path.suffix}") for n in itertools.count(1))
        with usage_errors():
            copy = shutil.copy2(path, next(copy for copy in copies if not copy.exists()))
        say(f"{path} has later steps than this run, so it is kept as {copy}")
        os.truncate(path, size)
    with path.open("ab", buffering=0) as file:
        yield _or_warn(lambda metrics: file.write(json.dumps(metrics).encode() + b"\n"), path)


@contextlib.contextmanager
def tensorboard_writer(folder: Path | None) -> Iterator[Callable[[Metrics], object]]:
    """When a resumed run repeats steps, TensorBoard shows the later ones."""
    if folder is None or not is_main_process():
        yield lambda metrics: None
        return
    from tensorboard.summary import Writer

    writer = Writer(str(folder))

    def write(metrics: Metrics) -> None:
        for name in metrics.keys() - {"step"}:
            writer.add_scalar(name, metrics[name], int(metrics["step"]))
        writer.flush()

    try:
        yield _or_warn(write, folder)
    finally:
        with contextlib.suppress(OSError):  # The user has been told.
            writer.close()


def _or_warn(write: Callable[[Metrics], object], path: Path) -> Callable[[Metrics], None]:
    """Wraps a writer so that an I/O error gives one warning, and does not stop the run."""
    failed = False

    def careful(metrics: Metrics) -> None:
        nonlocal failed
        try:
            if not failed:
                write(metrics)
        except OSError as error:
            failed = True
            warn(f"can't write {path} ({error.strerror}), so it ends before step {metrics['step']}")

    return careful


def _size_through(path: Path, step: int) -> int:
    size = 0
    with path.open("rb") as file, contextlib.suppress(ValueError, KeyError):
        for line in file:
            if not line.endswith(b"\n") or json.loads(line)["step"] > step:
                break
            size += len(line)
    return size


@contextlib.contextmanager
def progress_bar(done: int, steps: int) -> Iterator[Callable[[Metrics], None]]:
    """Yields a function that shows each step: as a bar on a terminal, else as occasional lines."""
    console = Console(stderr=True)
    live = console.is_terminal and is_main_process()
    columns = "step", MofNCompleteColumn(), BarColumn(), "{task.description}", TimeRemainingColumn()
    every = min(max(steps // LINES_IN_A_LOG, 1), MAX_STEPS_PER_LINE)
    with Progress(*columns, console=console, disable=not live) as bar:
        task = bar.add_task("", total=steps, completed=done)

        def show(metrics: Metrics) -> None:
            step = int(metrics["step"])
            text = f"loss {metrics['loss']:.4f}  {metrics['tokens_per_second']:,.0f} tokens/s"
            bar.update(task, completed=step, description=text)
            if "eval_loss" in metrics:
                say(f"step {step}/{steps}  {text}  held-out loss {metrics['eval_loss']:.4f}")
            elif not live and (step % every == 0 or step in (done + 1, steps)):
                say(f"step {step}/{steps}  {text}")

        yield show
