"""Token ids from NumPy's files and from raw ones."""

from collections.abc import Iterator
from pathlib import Path
from typing import IO

import numpy as np

from charm_models.data import text_io
from charm_models.data.documents import Document, TokenRow, TokenStream

TOKEN_DTYPES = ("uint8", "uint16", "int16", "uint32", "int32", "uint64", "int64")
TOKENS_AT_ONCE = 1 << 18
MAX_ROW = 1 << 24


def npy_documents(source: Path, path: Path) -> Iterator[Document]:
    """Reads a ``.npy`` file. ``source`` is its uncompressed copy, and ``path`` its name in
    errors."""

    def mapped() -> np.memmap:
        """Anew for each part, since the pages of a mapping stay in memory while it is open."""
        return np.load(source, mmap_mode="r")

    def blocks(row: int = 0) -> Iterator[np.ndarray]:
        for start in range(0, shape[-1], TOKENS_AT_ONCE):
            yield np.array(np.atleast_2d(mapped())[row, start : start + TOKENS_AT_ONCE])

    try:
        array = mapped()
    except Exception as error:  # A damaged header fails in Python's own parser, in many ways.
        raise ValueError(
            f"{path} is damaged, cut short or holds objects ({error}); save integers with np.save"
        ) from error
    shape = array.shape
    if array.dtype.kind not in "iu" or array.ndim not in (1, 2):
        raise ValueError(
            f"{path} holds {array.dtype} of shape {shape}; save integers in 1 or 2 axes"
        )
    if source.stat().st_size > array.offset + array.nbytes:
        raise ValueError(f"{path} goes on after its array; save each array in a file of its own")
    if array.ndim == 1:
        yield TokenStream(blocks(), str(path))
    elif shape[1] > MAX_ROW:
        yield from (TokenStream(blocks(n), f"{path}, row {n}") for n in range(shape[0]))
    elif shape[1] == 1 < shape[0]:
        raise ValueError(f"{path} has rows of one token, which teach nothing; save tokens.ravel()")
    elif shape[1]:
        step = max(TOKENS_AT_ONCE // shape[1], 1)
        for start in range(0, shape[0], step):
            for n, row in enumerate(np.array(mapped()[start : start + step]), start):
                yield TokenRow(row, None, f"{path}, row {n}")


def raw_blocks(file: IO[bytes], path: Path, name: str | None) -> Iterator[np.ndarray]:
    """Little-endian integers with no header, as ``tokens.tofile`` writes them."""
    if name is None:
        raise ValueError(f"{path}: {text_io.BINARY}, such as uint16; for text, --format text")
    dtype, first = np.dtype(name).newbyteorder("<"), True
    with text_io.naming_damage(path):
        while data := file.read(TOKENS_AT_ONCE * dtype.itemsize):
            if len(data) % dtype.itemsize:
                raise ValueError(f"{path} ends within a {name}; check --token-dtype and the file")
            block = np.frombuffer(data, dtype)
            if first and len(block) >= 16 and block[1::2].max() < 4 <= block[::2].max():
                raise ValueError(
                    f"{path}: as {name}, every second token is near 0; give a wider --token-dtype"
                )
            first = False
            yield block
