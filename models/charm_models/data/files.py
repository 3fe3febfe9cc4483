"""Which files are the data: those named, those that a glob matches and those in a folder."""

import glob
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from charm_models.data.documents import Diagnostics
from charm_models.data.readers import SUFFIXES
from charm_models.data.text_io import plain_name

LITTER = ("__MACOSX", "Thumbs.db", "desktop.ini")
ABOUT = re.compile(
    r"(readme|licen[cs]e|citation|notice|changelog)([._-]\w\w)?(\.(md|txt|rst|cff))?"
)
METADATA = re.compile(
    r"(dataset_(infos?|dict)|state|(dataset-)?metadata|croissant)\.json|cache-\w+\.arrow"
    r"|_success|_(common_)?metadata|.*\.(lock|crc|md5|sha256)|(md5|sha\d+)sums(\.txt)?"
)
PROSE = {".md", ".rst"}
BESIDE_DATA = PROSE | {".py", ".sh", ".ipynb", ".yaml", ".yml", ".png", ".jpg", ".svg", ".pdf"}
HELD_OUT = {"test", "valid", "validation", "val", "dev", "eval"}


def find_files(paths: Sequence[str | Path], diagnostics: Diagnostics) -> list[Path]:
    """Expands folders and globs to files, in a fixed order. A file with several names comes
    once."""
    files: dict[object, Path] = {}
    for path in (Path(path).expanduser() for path in paths):
        for file in [path] if path.exists() and not path.is_dir() else _within(path, diagnostics):
            if files.setdefault(identity(file), file) is not file:
                diagnostics.warn("already read under this name or another, so skipped", file)
    stems: dict[Path, Path] = {}
    for file in (file for file in files.values() if plain_name(file).suffix in SUFFIXES):
        if stems.setdefault(file.parent / plain_name(file).stem, file) is not file:
            diagnostics.warn("another file differs only in its suffix, and both are read", file)
    return list(files.values())


def identity(path: Path) -> object:
    status = path.stat()
    return (status.st_dev, status.st_ino) if status.st_ino else path.resolve()


def _within(path: Path, diagnostics: Diagnostics) -> list[Path]:
    """The data files in a folder, or that a glob matches."""
    tops = [path] if path.is_dir() else sorted(map(Path, glob.glob(str(path), recursive=True)))
    if not tops:
        raise ValueError(f"{path} does not exist or matches nothing; check the path of the data")
    seen: set[object] = set()
    found = list(dict.fromkeys(file for top in tops for file in _walk(top, seen)))
    data = _without_metadata(found)
    for file in sorted(set(found) - set(data)):
        diagnostics.warn("not data, so skipped; to train on such a file, name it", file)
    if not data:
        raise ValueError(f"{path} has no files of data; name one, or check the download")
    _check_splits(path, data, diagnostics)
    return data


def _walk(path: Path, seen: set[object]) -> Iterator[Path]:
    if not path.is_dir():
        yield path
    elif identity(path) not in seen:
        seen.add(identity(path))
        for name in sorted(os.listdir(path)):
            if not name.startswith(".") and name not in LITTER:
                yield from _walk(path / name, seen)


def _without_metadata(files: list[Path]) -> list[Path]:
    """Drops a dataset's metadata, README and licence, and the scripts and pictures beside its data.

    In a folder of Markdown or reStructuredText pages, the README is kept as one more page.
    """
    data = [file for file in files if not METADATA.fullmatch(file.name.lower())]
    rest = [file for file in data if not ABOUT.fullmatch(file.name.lower())]
    suffixes = {plain_name(file).suffix for file in rest}
    if suffixes & SUFFIXES.keys() and len(rest) < len(files):
        return [file for file in rest if plain_name(file).suffix not in BESIDE_DATA]
    return data if suffixes & PROSE else rest


def _check_splits(path: Path, files: list[Path], diagnostics: Diagnostics) -> None:
    """Refuses a folder that mixes training and test files. A glob that does gets a warning."""
    root = Path(os.path.commonpath([file.absolute() for file in files]))
    words = {
        file: set(re.findall("[a-z]+", str(file.absolute().relative_to(root)).lower()))
        for file in files
        if plain_name(file).suffix in {*SUFFIXES, ".txt", ".raw", ".tokens", ""}
    }
    # Files that are named for their splits all are, unlike books with such a word in their titles.
    named = [file for file in words if words[file] & {"train", *HELD_OUT}]
    train = next((file for file in named if not words[file] & HELD_OUT), None)
    test = next((file for file in named if words[file] & HELD_OUT), None)
    if not (train and test and 2 * len(named) > len(words)):
        return
    message = f"training and held-out files are together, as {train} and {test}"
    if path.is_dir():
        raise ValueError(
            f"{path}: {message}; name those you mean, as in --data '{train.parent}/*train*'"
            f" and --eval-data {test}, or take them all with --data '{path}/*'"
            if "train" in train.name.lower()
            else f"{path}: {message}; name those you mean, as in --data {train.parent}"
        )
    diagnostics.warn(message, path)
