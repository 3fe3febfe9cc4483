"""Where block sizes are stored: the package's table, and the user's own, which overrides it.

Both map an architecture and a padded head size to the fields of a `Tuning`. The user's file is
written by ``charm-jax bench kernel --tune``, and also has a ``format`` number.
"""

import functools
import json
import os
from pathlib import Path
from typing import Any

TABLE = Path(__file__).with_name("tuning.json")
FORMAT = 1

Entry = dict[str, Any]


def user_file() -> Path:
    if named := os.environ.get("CHARM_JAX_TUNING"):
        return Path(named)
    cache = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(cache, "charm-jax", "tuning.json")


def entry(architecture: str, head_size: int) -> Entry:
    """The fused backward kernel's blocks are never tuned. Where the user's file has any, they are a
    copy of some release's, and this release's take their place."""
    packaged = _packaged()[architecture][str(head_size)]
    tuned = _tuned(user_file()).get(architecture, {}).get(str(head_size)) or packaged
    return tuned | {"backward": packaged["backward"]} if tuned.get("backward") else tuned


def save(architecture: str, head_size: int, fields: Entry) -> None:
    """Sets one entry of the user's file, and keeps the others."""
    path = user_file()
    _tuned.cache_clear()
    table = {"format": FORMAT, **_tuned(path)}
    table[architecture] = table.get(architecture, {}) | {str(head_size): fields}
    path.parent.mkdir(parents=True, exist_ok=True)
    unfinished = path.with_suffix(f".{os.getpid()}")
    unfinished.write_text(json.dumps(table, indent=2) + "\n")
    unfinished.replace(path)
    _tuned.cache_clear()


@functools.cache
def _packaged() -> dict[str, Any]:
    return json.loads(TABLE.read_bytes())


@functools.cache
def _tuned(path: Path) -> dict[str, Any]:
    try:
        table = json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except (OSError, ValueError) as error:
        raise ValueError(f"can't read the block sizes in {path}: {error}; remove it") from error
    if not isinstance(table, dict) or table.get("format") != FORMAT:
        raise ValueError(f"{path} is no file of block sizes in format {FORMAT}; remove it")
    return table
