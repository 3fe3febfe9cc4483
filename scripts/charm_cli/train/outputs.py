"""Where ``charm-jax train`` writes: checked before the first step, so that no work is lost."""

import contextlib
import importlib
import itertools
import os
import re
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from charm_models.parallel import processes
from charm_models.training import run_folder

from charm_cli._base.errors import UsageError, usage_errors
from charm_cli._base.flags import flag_name
from charm_cli.train import report
from charm_cli.train.options import TrainOptions

NAMES = ("checkpoint_dir", "metrics", "export", "cache_dir", "tensorboard")


def local(options: TrainOptions) -> dict[str, Path]:
    given = {name: getattr(options, name) for name in NAMES} | {"checkpoint_dir": options.folder}
    return {
        name: path.resolve()
        for name, path in given.items()
        if path is not None and not run_folder.is_remote(path)
    }


def check(options: TrainOptions) -> None:
    for name in (*NAMES[1:], "data", "eval_data"):
        value = getattr(options, name)
        for path in value if isinstance(value, list) else [value]:
            if re.match(r"[a-z][a-z0-9]+:/", str(path)) and not path.exists():
                raise UsageError(f"{flag_name(name)} takes no URL; give a path on this machine")
    paths = local(options)
    for (name, path), (other, outer) in itertools.permutations(paths.items(), 2):
        if other in ("export", "metrics") and path.is_relative_to(outer):
            raise UsageError(
                f"{flag_name(other)} {getattr(options, other)} would hold {flag_name(name)}"
                f" {getattr(options, name)}; keep them apart"
            )
    for name in paths.keys() & {"checkpoint_dir", "tensorboard"}:
        existing = next(path for path in (paths[name], *paths[name].parents) if path.exists())
        if not existing.is_dir() or not os.access(existing, os.W_OK):
            raise UsageError(
                f"{flag_name(name)}: {existing} is not a folder that can be written; give one"
            )
    if options.metrics:
        report.check_metrics_file(options.metrics)
    if options.tensorboard:
        _check_installed("--tensorboard", "tensorboard.summary", "tensorboard")
    if folder := options.folder:
        # Without Grain the data comes in another order, in which a saved position means nothing.
        _check_installed("--checkpoint-dir", "grain", "grain")
        _check_installed("--checkpoint-dir", "orbax.checkpoint", "orbax-checkpoint")
        if (folder / "record").is_dir():
            raise UsageError(f"--checkpoint-dir {folder} is one checkpoint; give its parent folder")


@contextlib.contextmanager
def claimed(options: TrainOptions) -> Iterator[None]:
    """Checks the outputs, and keeps other runs out of the checkpoint folder."""
    with contextlib.ExitStack() as stack:
        with usage_errors():
            check(options)
            if options.folder and not options.dry_run:
                stack.enter_context(run_folder.locked(options.folder))
        yield


def export(save: Callable[[Path], None], folder: Path, has_checkpoint: bool) -> None:
    """Exports the model. If that fails and there is no checkpoint, it exports to a temporary
    folder, so that the weights are not lost.
    """
    failure = None
    try:
        with usage_errors():
            save(folder)
    except UsageError as mistake:
        failure = mistake
    if not processes.all_max(failure is not None):
        report.say(f"exported to {folder}")
        return
    reason = failure or "the export failed"
    if has_checkpoint:
        raise UsageError(f"{reason}. The checkpoint is saved, and the same command exports it")
    spare = Path(tempfile.mkdtemp(prefix="charm-jax-export-"))
    with usage_errors():
        save(spare)
    raise UsageError(f"{reason}. The model is in {spare} instead")


def _check_installed(flag: str, module: str, package: str) -> None:
    try:
        importlib.import_module(module)
    except ImportError as error:
        raise UsageError(f"{flag} needs {package}; pip install {package}") from error
