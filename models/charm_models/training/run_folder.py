"""A run's folder of checkpoints, on a disk or in a bucket."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import cast
from urllib.parse import unquote

import jax

from charm_models.parallel import processes
from charm_models.training.failures import reason

LOCK = ".lock"


def location(source: str | Path) -> Path:
    """The path of a folder or a ``gs://`` URL, which `pathlib` would take for a local name."""
    scheme, is_url, rest = str(source).partition("://")
    if not is_url or scheme == "file":
        return Path(unquote(rest) if is_url else source).expanduser()
    if scheme != "gs" or not rest.strip("/"):
        raise ValueError(f"Orbax can't keep checkpoints at {source}; give gs://BUCKET or a folder")
    from etils import epath

    try:
        (folder := epath.Path(source)).exists()
    except ImportError as error:
        raise ValueError(f"{source} needs gcsfs; pip install gcsfs") from error
    except Exception as error:  # Each library on the way has errors of its own.
        raise ValueError(f"can't reach {source} ({reason(error)}); check its name") from error
    return cast(Path, folder)


def is_remote(folder: Path) -> bool:
    return str(folder).startswith("gs://")


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keeps other runs out. The lock is the kernel's, so it goes with a process that is killed.

    A bucket has no locks. There, a `Writer` stops when it meets another's checkpoint.
    """
    import filelock

    with contextlib.ExitStack() as stack:
        taken = False
        if jax.process_index() == 0 and not is_remote(folder):
            new = [path for path in (folder, *folder.parents) if not path.exists()]
            try:
                stack.enter_context(filelock.FileLock(folder / LOCK, timeout=0))
                stack.callback(_leave_nothing, folder, new)
            except filelock.Timeout:
                taken = True
            except NotImplementedError:  # Some network file systems have no locks either.
                pass
        if processes.all_max(taken):
            raise ValueError(f"another run is using {folder}; stop it, or give another folder")
        yield


def steps(folder: Path) -> list[int]:
    """The steps of the finished checkpoints, newest first.

    Orbax finishes one by renaming its folder, or in a bucket, by adding ``commit_success.txt``.
    """
    if is_remote(folder):
        paths = [path.parent for path in folder.glob("*/commit_success.txt")]
    else:
        paths = [path for path in folder.glob("[0-9]*") if path.is_dir()]
    return sorted((int(path.name) for path in paths if path.name.isdecimal()), reverse=True)


def _leave_nothing(folder: Path, new: Sequence[Path]) -> None:
    """Removes the lock file, and those of the ``new`` folders that are still empty."""
    with contextlib.suppress(OSError):
        (folder / LOCK).unlink()
        for path in new:
            path.rmdir()


def absolute(folder: Path) -> Path:
    return folder if is_remote(folder) else folder.resolve()


def move(path: Path, target: Path) -> None:
    if is_remote(path):
        import fsspec

        fsspec.filesystem("gs").mv(str(path), str(target), recursive=True)
    else:
        path.rename(target)
