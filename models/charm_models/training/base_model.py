"""The frozen base model of a LoRA run. Checkpoints refer to it, and don't hold its weights."""

import dataclasses
import os
from pathlib import Path

from charm_models.hf import hub
from charm_models.training.run_folder import is_remote


@dataclasses.dataclass(frozen=True)
class BaseModel:
    """Where the base model is.

    ``source`` is a hub name with its commit, or a folder. ``from_run`` is that folder's path
    relative to the run's, which finds it when the two have been moved together.
    """

    source: str
    from_run: str | None = None

    @classmethod
    def of(cls, source: str, run: Path | None) -> "BaseModel":
        folder = hub.fetch_weights(source)
        if not Path(source).expanduser().is_dir():
            return cls(f"{source.partition('@')[0]}@{folder.name}")  # The cache's, by commit.
        is_near = run is not None and not is_remote(run)
        way = os.path.relpath(folder.resolve(), run.resolve()) if run and is_near else None
        return cls(str(folder.resolve()), way)

    def located(self, run: Path) -> str:
        """``source``, or the relative folder if ``source`` is gone."""
        if self.from_run and not Path(self.source).is_dir() and (run / self.from_run).is_dir():
            return str((run / self.from_run).resolve())
        return self.source

    def folder(self, run: Path) -> Path:
        try:
            return hub.fetch_weights(self.located(run))
        except ValueError as error:
            raise ValueError(
                f"{run} holds only LoRA adapters, and their base model {self.source} can't be"
                f" opened; say where it is now with --base ({error})"
            ) from error

    def mismatch(self, run: Path, detail: object) -> ValueError:
        return ValueError(
            f"{self.located(run)} is not the base model on which the adapters in {run} were trained"
            f" ({detail}); name that one with --base"
        )
