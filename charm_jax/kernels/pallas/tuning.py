"""Block sizes: the table that the kernels use, and the alternatives worth timing."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, NamedTuple

from charm_jax.kernels.pallas import tuning_files

WARPGROUP_ROWS = 64  # the height of one wgmma
TENSOR_ROWS, TENSOR_COLUMNS = 128, 512  # of Blackwell's tensor memory
HEAD_SIZES = (64, 128, 192, 256)  # that a thread block takes whole
WIDEST_WHOLE = HEAD_SIZES[-1]
WIDEST_HEAD = 576  # on Hopper and Blackwell, which take wider heads than those in pieces
KERNELS = ("forward", "query_gradient", "key_gradient")


@dataclass(frozen=True)
class Blocks:
    """A thread block keeps ``rows`` tokens of one side, and the other side passes through
    ``stages`` buffers of ``columns`` tokens."""

    rows: int
    columns: int
    stages: int


@dataclass(frozen=True)
class Tuning:
    """The blocks of the forward kernel, and of the kernels for dQ and for dK and dV.

    ``joint`` sums dK and dV in one kernel, which needs the registers for both. Fewer than
    ``thread_blocks`` for them are made more by splitting each key head's group of query heads.
    ``backward`` has the blocks of the one kernel for all three, which Hopper and Blackwell have.
    Heads of over 256 always take a kernel for each gradient, and dV's has the blocks of
    ``forward``.
    """

    forward: Blocks
    query_gradient: Blocks
    key_gradient: Blocks
    joint: bool = True
    thread_blocks: int = 256  # about two for each multiprocessor
    backward: Blocks | None = None
    decoding: Blocks | None = None  # by default, the table's


class Limits(NamedTuple):
    """The values that an architecture allows for each field of `Blocks`, and its memory."""

    rows: tuple[int, ...]
    columns: tuple[int, ...]
    stages: tuple[int, ...]
    memory: int  # shared, a thread block, less what barriers and the tokens' vectors may take
    registers: Mapping[int, int]  # by rows: what a thread has for its matrices, for each 64 rows


ARCHITECTURES = {
    "hopper": Limits(
        (64, 128, 192), (64, 128, 192), (1, 2, 3, 4), 212 * 1024, {64: 200, 128: 192, 192: 128}
    ),
    # The memory is Ada's, the least of the family.
    "ampere": Limits((64, 128), (16, 32, 64, 128), (2,), 96 * 1024, {64: 160, 128: 80}),
    "blackwell": Limits((128, 256), (64, 128), (1, 2, 3, 4), 216 * 1024, {}),
}


def _limits(kernel: str, architecture: str) -> Limits:
    limits = ARCHITECTURES[architecture]
    if kernel == "backward":
        columns = (128,) if architecture == "blackwell" else (64, 128)
        return limits._replace(rows=(128,), columns=columns, stages=(2, 3, 4))
    if kernel == "decoding":
        return limits._replace(rows=(WARPGROUP_ROWS,))
    if kernel != "forward" and architecture == "blackwell":
        return limits._replace(rows=(TENSOR_ROWS,))
    return limits


def check(tuning: Tuning, architecture: str) -> None:
    """Raises ValueError for blocks that the architecture's kernels can't run."""
    if tuning.backward is not None and architecture == "ampere":
        raise ValueError(f"{architecture} has no kernel for all three gradients; use backward=None")
    if tuning.decoding is not None and architecture == "blackwell":
        raise ValueError('blackwell decodes by the "ampere" kernel; use decoding=None')
    for kernel in (*KERNELS, "backward", "decoding"):
        blocks, limits = getattr(tuning, kernel), _limits(kernel, architecture)
        for field, value in (asdict(blocks) if blocks else {}).items():
            if value not in (allowed := getattr(limits, field)):
                raise ValueError(
                    f"{kernel} has {field}={value}, which {architecture} can't run;"
                    f" use one of {allowed}"
                )


def suits_fused_backward(
    backward: Blocks, key_size: int, value_size: int, architecture: str
) -> bool:
    """On Hopper, a block's dQ must be two squares of 64, one for each warpgroup. On Blackwell, the
    sums and the scores must fit tensor memory."""
    keys, values = padded_head_size(key_size), padded_head_size(value_size)
    if architecture == "blackwell":
        return values <= keys <= 128
    return backward.columns * keys == 2 * 64 * 64 and values <= WIDEST_WHOLE


def padded_head_size(size: int) -> int:
    return -(-size // 64) * 64


def widest_head(architecture: str) -> int:
    return WIDEST_WHOLE if architecture == "ampere" else WIDEST_HEAD


def _entry_size(head_size: int, architecture: str) -> int:
    """The head size under which the table has the blocks. All the wide ones share an entry."""
    if head_size > (widest := widest_head(architecture)):
        raise ValueError(
            f"the {architecture} kernels take heads of up to {widest}, not {head_size}"
        )
    return WIDEST_HEAD if head_size > WIDEST_WHOLE else padded_head_size(head_size)


def default(head_size: int, architecture: str = "hopper") -> Tuning:
    """The blocks for the larger of a problem's key and value head sizes: those that `save` has
    stored for this user, or else the package's."""
    entry = tuning_files.entry(architecture, _entry_size(head_size, architecture))
    try:
        fields: dict[str, Any] = {
            name: Blocks(**x) if isinstance(x, dict) else x for name, x in entry.items()
        }
        check(tuning := Tuning(**fields), architecture)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{tuning_files.user_file()}: {error}; or remove that file") from error
    return tuning


def save(tuning: Tuning, head_size: int, architecture: str = "hopper") -> None:
    """Makes these blocks this user's `default`, in later processes too."""
    check(tuning, architecture)
    tuning_files.save(architecture, _entry_size(head_size, architecture), asdict(tuning))


def without_spills(
    head_size: int, architecture: str, *, soft_cap: bool, alibi: bool, dropout: bool
) -> Tuning:
    """The default blocks, narrowed so that no registers spill under a call's features."""
    tuning, extras = default(head_size, architecture), soft_cap + alibi + dropout
    if architecture == "blackwell":  # Only its in-place backward kernel is short of registers.
        return replace(tuning, backward=None) if soft_cap and head_size > 64 else tuning
    if not extras:
        return tuning

    register_bound = extras > 1 or (dropout and head_size > 64)

    def narrowed(blocks: Blocks) -> Blocks:
        return replace(blocks, columns=min(blocks.columns, 64 if architecture == "hopper" else 32))

    return replace(
        tuning,
        query_gradient=narrowed(tuning.query_gradient),
        key_gradient=narrowed(tuning.key_gradient),
        joint=tuning.joint and (extras == 1 or head_size <= 64),
        backward=None if register_bound else tuning.backward,
    )


def within_table_blocks(tuning: Tuning, query_blocks: Sequence[int]) -> Tuning:
    """The blocks for a block-sparse mask whose tables have those sizes of query block. Forward rows
    that spanned two of them would visit what either keeps, which is up to twice the work."""
    rows = tuning.forward.rows
    if rows <= TENSOR_ROWS or not any(size % rows for size in query_blocks):
        return tuning
    return replace(tuning, forward=replace(tuning.forward, rows=TENSOR_ROWS))


def candidates(head_size: int, architecture: str = "hopper") -> dict[str, list[Tuning]]:
    """For each of `KERNELS`, the default with that kernel's blocks replaced in every way that fits
    the GPU. The kernels are independent, so the fastest blocks of each combine. The fused backward
    kernel has no choice: a third stage would not fit shared memory beside a mask's vectors.
    Nor have the kernels for heads of over 256."""
    base, size, found = default(head_size, architecture), padded_head_size(head_size), {}
    if size > WIDEST_WHOLE:
        return {kernel: [base] for kernel in KERNELS}
    for kernel in KERNELS:
        limits = _limits(kernel, architecture)
        shapes = itertools.product(limits.rows, limits.columns, limits.stages)
        choices = [blocks for blocks in itertools.starmap(Blocks, shapes) if blocks.stages > 1]
        fitting = [blocks for blocks in choices if _fits(kernel, blocks, size, base.joint, limits)]
        if architecture == "hopper":  # a lone warpgroup idles the tensor cores during its softmax
            fitting = [blocks for blocks in fitting if blocks.rows > WARPGROUP_ROWS] or fitting
        changes: list[dict[str, Any]] = [{kernel: blocks} for blocks in fitting]
        found[kernel] = [replace(base, **change) for change in changes] or [base]
    return found


def _fits(kernel: str, blocks: Blocks, size: int, joint: bool, limits: Limits) -> bool:
    if blocks.columns == 16 and size % 128:  # its copy would not divide among four warps
        return False
    kept = 1 if kernel == "forward" else 2
    memory = 2 * size * (kept * blocks.rows + 2 * blocks.stages * blocks.columns)
    sums = size if kernel == "key_gradient" and joint else size // 2
    if not limits.registers:  # Sums, factors and scores are in tensor memory.
        copies = blocks.rows // TENSOR_ROWS * (2 if sums == size else 1)
        tensors = copies * (size + blocks.columns // 2) + kept * blocks.columns
        return memory <= limits.memory and tensors <= TENSOR_COLUMNS
    scores = blocks.columns * 3 // 4 if kernel == "forward" else blocks.columns
    return memory <= limits.memory and sums + scores <= limits.registers[blocks.rows]
