"""Saves a run's checkpoints, in the format that `checkpoints` describes and reads."""

import contextlib
import dataclasses
import itertools
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path

import jax

from charm_models.model.config import config_to_dict
from charm_models.model.weights.stored_names import NamedArrays
from charm_models.parallel import processes
from charm_models.training import failures
from charm_models.training.checkpoints import FORMAT_VERSION, Record, checksums_of, crc
from charm_models.training.run_folder import absolute, is_remote, move, steps


class SaveFailed(Exception):
    """A save failed. Earlier checkpoints are intact."""


class Writer:
    """Saves checkpoints in the background, and keeps the newest ``keep``.

    ``step`` is where the run resumes. Any later checkpoints are those that `restore` found damaged:
    they are renamed to free their names, and never deleted.
    """

    def __init__(self, folder: Path, keep: int, step: int) -> None:
        import orbax.checkpoint as ocp

        processes.barrier()
        if jax.process_index() == 0:
            for later in (found for found in steps(folder) if found > step):
                move(folder / str(later), next(_free_names(folder, f"damaged-{later}")))
        processes.barrier()
        options = ocp.CheckpointManagerOptions(
            max_to_keep=keep, cleanup_tmp_directories=True, lightweight_initialize=True
        )
        self._manager = ocp.CheckpointManager(absolute(folder), options=options)
        self._folder, self._quiet = folder, contextlib.ExitStack()
        self._quiet.enter_context(failures.without_tracebacks())
        failures.ignore_late_answers()
        self._started = self.saved_step = step

    def save(self, record: Record, trees: Mapping[str, NamedArrays]) -> None:
        """Starts a save, and returns once the arrays are copied off the devices."""
        import orbax.checkpoint as ocp

        body = dataclasses.asdict(record) | {"checksums": checksums_of(trees)}
        body["config"] = config_to_dict(record.config)
        if record.base:
            trees = {**trees, "weights": {name: trees["weights"][name] for name in trees["mu"]}}
        else:
            del body["base"]
        document = {"format_version": FORMAT_VERSION, "checksum": crc(body), **body}
        items = {name: ocp.args.StandardSave(tree) for name, tree in trees.items()}
        arguments = ocp.args.Composite(record=ocp.args.JsonSave(document), **items)
        self._wait()
        if processes.all_max(max(steps(self._folder), default=0) > self.saved_step):
            raise SaveFailed(f"another run is saving in {self._folder}; give another folder")
        self._started = record.step
        with self._failures():
            self._manager.save(record.step, args=arguments, force=True)

    def check(self) -> None:
        """Raises `SaveFailed` if a background save has failed. Doesn't wait for one to end."""
        if self._started != self.saved_step and not self._manager.is_saving_in_progress():
            self._wait()

    def close(self) -> None:
        """Waits for the last save."""
        with self._quiet:
            self._wait()
            with self._failures():
                self._manager.close()

    def _wait(self) -> None:
        with self._failures():
            self._manager.wait_until_finished()
        self.saved_step = self._started

    @contextlib.contextmanager
    def _failures(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # What Orbax and TensorStore raise depends on the file.
            if self._started == self.saved_step:
                return  # It is told of a second time.
            step, self._started = self._started, self.saved_step
            if not is_remote(self._folder):
                for draft in self._folder.glob(f"{step}.orbax-checkpoint-tmp*"):
                    shutil.rmtree(draft, ignore_errors=True)
            raise SaveFailed(
                f"step {step} could not be saved in {self._folder} ({failures.reason(error)});"
                " mend that and run the command again"
            ) from error


def _free_names(folder: Path, stem: str) -> Iterator[Path]:
    paths = (folder / f"{stem}-{n}.kept" for n in itertools.count(1))
    return (path for path in paths if not path.exists())
