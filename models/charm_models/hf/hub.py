"""Finds a model's files, in a folder or on the Hugging Face hub."""

import functools
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from charm_models._base.extras import require
from charm_models.model.config import PRESETS

JsonObject = Mapping[str, Any]  # A JSON object, as yet unchecked.
WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "model-*.safetensors",
    "model.safetensors-*.safetensors",  # As Qwen3.5's are named.
)


def at_revision(source: str | Path, revision: str | None) -> str | Path:
    """Joins a hub name and a branch, tag or commit as ``owner/model@revision``, for `fetch`."""
    if revision is None:
        return source
    if Path(source).expanduser().exists() or source in (*PRESETS, "bytes"):
        raise ValueError(f"{source} is not on the hub, so it has no revision {revision}; drop that")
    if "@" in str(source):
        raise ValueError(f"{source} names a revision, and so does {revision!r}; keep one")
    return f"{source}@{revision}"


def fetch(source: str | Path, *patterns: str) -> Path:
    """A folder that has those of the source's files that match ``patterns``."""
    if Path(source).expanduser().is_dir():
        return Path(source).expanduser()
    advice = f"give a folder, a hub name such as owner/model, or a preset ({', '.join(PRESETS)})"
    found = re.fullmatch(r"((?:\w[\w.-]*/)?\w[\w.-]*)(?:@(\w[\w./-]*))?", str(source))
    if Path(source).exists() or not found:
        raise ValueError(f"{source} is not a folder; {advice}")
    require("huggingface_hub")
    try:
        return _download(found[1], found[2], patterns)
    except Exception as error:  # Its errors have no common base but this.
        raise ValueError(_explained(error, found[1], found[2], advice)) from error


def fetch_weights(source: str | Path) -> Path:
    return fetch(source, *WEIGHT_FILES)


def _explained(error: BaseException, name: str, revision: str | None, advice: str) -> str:
    from huggingface_hub import errors

    log_in = "log in with `hf auth login`, or set HF_TOKEN"
    causes = [error, error.__cause__]
    if any(isinstance(cause, errors.GatedRepoError) for cause in causes):
        return f"{name} is gated: accept its terms at https://huggingface.co/{name}, and {log_in}"
    if any(isinstance(cause, errors.RevisionNotFoundError) for cause in causes):
        return f"{name} has no revision {revision}; give one of its branches, tags or commits"
    statuses = {getattr(getattr(cause, "response", None), "status_code", None) for cause in causes}
    if statuses & {401, 403}:
        advice += f"; for a private or gated model, {log_in}"
    reason = " ".join(str(error).split())[:300]
    return f"{name} is not a folder, and the Hugging Face hub did not give it ({reason}); {advice}"


@functools.cache
def _download(name: str, revision: str | None, patterns: tuple[str, ...]) -> Path:
    """Downloads the matching files, with a progress bar only for weights."""
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import tqdm

    class Hidden(tqdm):
        def __init__(self, *arguments: object, **options: object) -> None:
            super().__init__(*arguments, **options | {"disable": True})

    bar = None if any("safetensors" in pattern for pattern in patterns) else Hidden
    wanted = list(patterns)
    return Path(snapshot_download(name, revision=revision, allow_patterns=wanted, tqdm_class=bar))


def read_json(path: Path) -> JsonObject:
    if not path.is_file():
        raise ValueError(f"{path.parent} has no {path.name}; give a folder that holds a model")
    try:
        document = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON ({error}); fix or download it again") from error
    if not isinstance(document, dict):
        raise ValueError(f"{path} is not a JSON object; fix or download it again")
    return document
