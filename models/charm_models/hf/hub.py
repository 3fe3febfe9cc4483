"""Finds a model's files, in a folder or on the Hugging Face hub."""

import functools
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from charm_models.model.config import PRESETS
from charm_models.model.extras import require

Document = Mapping[str, Any]  # A JSON object, as yet unchecked.


def fetch(source: str | Path, *patterns: str) -> Path:
    """A folder that has those of the source's files that match ``patterns``."""
    if Path(source).expanduser().is_dir():
        return Path(source).expanduser()
    advice = f"give a folder, a hub name such as owner/model, or a preset ({', '.join(PRESETS)})"
    if Path(source).exists() or not re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", str(source)):
        raise ValueError(f"{source} is not a folder; {advice}")
    require("huggingface_hub")
    try:
        return _download(str(source), patterns)
    except Exception as error:  # Its errors have no common base but this.
        reason = str(error).strip().partition("\n")[0]
        raise ValueError(
            f"{source} is not a folder, and the Hugging Face hub did not give it ({reason});"
            f" {advice}"
        ) from error


@functools.cache
def _download(name: str, patterns: tuple[str, ...]) -> Path:
    """Only weights are large enough to deserve a progress bar."""
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import tqdm

    class Hidden(tqdm):
        def __init__(self, *arguments: object, **options: object) -> None:
            super().__init__(*arguments, **options | {"disable": True})

    bar = None if any("safetensors" in pattern for pattern in patterns) else Hidden
    return Path(snapshot_download(name, allow_patterns=list(patterns), tqdm_class=bar))


def read_json(path: Path) -> Document:
    if not path.is_file():
        raise ValueError(f"{path.parent} has no {path.name}; give a folder that holds a model")
    try:
        document = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON ({error}); fix or download it again") from error
    if not isinstance(document, dict):
        raise ValueError(f"{path} is not a JSON object; fix or download it again")
    return document
