"""Block sizes: the table that the kernels use, and the alternatives worth timing."""

import functools
import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path

WARPGROUP_ROWS = 64  # the height of one wgmma
HEAD_SIZES = (64, 128, 192, 256)
TABLE = Path(__file__).with_name("tuning.json")

# Of an H100's 227 KiB a block, less what barriers and the tokens' vectors may take.
MATRIX_BYTES = 212 * 1024


@dataclass(frozen=True)
class Blocks:
    """A thread block keeps ``rows`` tokens of one side, and the other side passes through
    ``stages`` buffers of ``columns`` tokens."""

    rows: int
    columns: int
    stages: int

    def __post_init__(self) -> None:
        if self.rows not in (64, 128, 192):
            raise ValueError(f"rows={self.rows} is not 1 to 3 warpgroups; use 64, 128 or 192")
        if self.columns not in (64, 128, 192, 256):
            raise ValueError(f"columns={self.columns} fits no wgmma; use 64, 128, 192 or 256")
        if self.stages < 1:
            raise ValueError(f"stages={self.stages} leaves no buffer; use 1 or more")

    @property
    def warpgroups(self) -> int:
        return self.rows // WARPGROUP_ROWS


@dataclass(frozen=True)
class Tuning:
    """The blocks of the forward kernel, and of the kernels for dQ and for dK and dV."""

    forward: Blocks
    query_gradient: Blocks
    key_gradient: Blocks


def padded_head_size(size: int) -> int:
    return -(-size // 64) * 64


@functools.cache
def _table() -> dict[int, Tuning]:
    return {
        int(size): Tuning(**{name: Blocks(**blocks) for name, blocks in entry.items()})
        for size, entry in json.loads(TABLE.read_text()).items()
    }


def default(head_size: int) -> Tuning:
    """The table's entry for the larger of a problem's key and value head sizes."""
    return _table()[padded_head_size(head_size)]


def table_text(entries: Mapping[int, Tuning]) -> str:
    """The contents of ``TABLE`` with some head sizes' entries replaced."""
    merged = _table() | {padded_head_size(size): entry for size, entry in entries.items()}
    return json.dumps({size: asdict(merged[size]) for size in HEAD_SIZES}, indent=2) + "\n"
