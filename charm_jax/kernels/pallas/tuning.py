"""Block sizes: the table that the kernels use, and the alternatives worth timing."""

import functools
import itertools
import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path

WARPGROUP_ROWS = 64  # the height of one wgmma
HEAD_SIZES = (64, 128, 192, 256)
TABLE = Path(__file__).with_name("tuning.json")

# Of an H100's 227 KiB a block, less what barriers and the tokens' vectors may take.
MATRIX_BYTES = 212 * 1024
# Of a thread's registers, less what addresses and temporaries take, by computing warpgroups.
MATRIX_REGISTERS = {1: 200, 2: 192, 3: 128}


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
    """The blocks of the forward kernel, and of the kernels for dQ and for dK and dV.

    ``joint`` sums dK and dV in one kernel, which needs the registers for both. Fewer than
    ``thread_blocks`` for them are made more by splitting each key head's group of query heads.
    """

    forward: Blocks
    query_gradient: Blocks
    key_gradient: Blocks
    joint: bool = True
    thread_blocks: int = 256  # about two waves of an H100's multiprocessors


KERNELS = ("forward", "query_gradient", "key_gradient")


def padded_head_size(size: int) -> int:
    return -(-size // 64) * 64


@functools.cache
def _table() -> dict[int, Tuning]:
    return {
        int(size): Tuning(**entry | {name: Blocks(**entry[name]) for name in KERNELS})
        for size, entry in json.loads(TABLE.read_text()).items()
    }


def default(head_size: int) -> Tuning:
    """The table's entry for the larger of a problem's key and value head sizes."""
    return _table()[padded_head_size(head_size)]


def with_room(head_size: int, extras: int) -> Tuning:
    """The default, narrowed so that so many of the soft cap, ALiBi and dropout spill nothing."""
    tuning = default(head_size)
    if not extras:
        return tuning
    return replace(
        tuning,
        query_gradient=replace(tuning.query_gradient, columns=64),
        key_gradient=replace(tuning.key_gradient, columns=64),
        joint=tuning.joint and (extras == 1 or head_size <= 64),
    )


def candidates(head_size: int) -> dict[str, list[Tuning]]:
    """For each of ``KERNELS``, the default with that kernel's blocks replaced in every way that
    fits an H100. The kernels are independent, so the fastest blocks of each combine."""
    base, size = default(head_size), padded_head_size(head_size)
    shapes = itertools.product((128, 192, 64), (64, 128, 192), (2, 3, 4))
    choices = [Blocks(*shape) for shape in shapes]
    found = {}
    for kernel in KERNELS:
        fitting = [blocks for blocks in choices if _fits(kernel, blocks, size, base.joint)]
        # One warpgroup leaves the tensor cores idle during its softmax: a last resort.
        worthy = [blocks for blocks in fitting if blocks.warpgroups > 1] or fitting
        found[kernel] = [Tuning(**vars(base) | {kernel: blocks}) for blocks in worthy]
    return found


def _fits(kernel: str, blocks: Blocks, size: int, joint: bool) -> bool:
    kept = 1 if kernel == "forward" else 2
    memory = 2 * size * (kept * blocks.rows + 2 * blocks.stages * blocks.columns)
    sums = size if kernel == "key_gradient" and joint else size // 2
    scores = blocks.columns * 3 // 4 if kernel == "forward" else blocks.columns
    return memory <= MATRIX_BYTES and sums + scores <= MATRIX_REGISTERS[blocks.warpgroups]


def table_text(entries: Mapping[int, Tuning]) -> str:
    """The contents of ``TABLE`` with some head sizes' entries replaced."""
    merged = _table() | {padded_head_size(size): entry for size, entry in entries.items()}
    return json.dumps({size: asdict(merged[size]) for size in HEAD_SIZES}, indent=2) + "\n"
