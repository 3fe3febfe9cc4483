"""The table of tile kernels, and the choice among them. Nothing else knows which kernels exist."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from charm_jax._base import performance, xla_flags
from charm_jax.cluster.chips import H100, Chip
from charm_jax.kernels.cudnn import CudnnKernel
from charm_jax.kernels.interface import Kernel, KernelConfig, Refusal, TileArrays, Tokens
from charm_jax.kernels.pallas import PallasKernel
from charm_jax.kernels.pallas.kernel import DecodingKernel
from charm_jax.kernels.xla import XlaKernel


class Family(NamedTuple):
    """The NVIDIA GPUs of one major compute capability."""

    name: str  # Of the kernels' architecture, and of their entries in the table of block sizes.
    major: int
    decodes_as: str | None = None  # Another architecture, for decoding the heads that it takes.

    def includes(self, chip: Chip) -> bool:
        return chip.platform == "cuda" and (chip.capability or (0,))[0] == self.major


HOPPER, AMPERE = Family("hopper", 9), Family("ampere", 8)  # Ada is 8.9.
# Memory is decoding's limit, so mma does as well as tcgen05, which needs 128 rows.
BLACKWELL = Family("blackwell", 10, decodes_as="ampere")
RTX_50 = Family("ampere", 12)  # A Blackwell with mma and no tcgen05.
FAMILIES = HOPPER, BLACKWELL, AMPERE, RTX_50
SERVED = "an Ampere, Ada, Hopper or Blackwell GPU"


@dataclass(frozen=True)
class KernelEntry:
    """A kernel, the GPUs that it runs on, and what it promises. Which calls it serves is its own
    `Kernel.refusal`."""

    name: str  # As `implementation=` gives it. Entries may share one.
    kernel: Kernel
    family: Family | None = None  # None runs on any device.
    same_bits: bool = False  # On every run.
    ignores_unused: bool = False  # NaN in padding, or past a cache's end, reaches no result.
    slope_gradients: bool = False
    uses_confinement: bool = False  # Its caller may then do that; see `confinement.py`.
    needs_static_positions: bool = False  # See `KernelConfig.static_positions`.

    def runs_on(self, chip: Chip) -> bool:
        if self is CUDNN:
            return chip.platform == "cuda" and (chip.capability or (0,))[0] >= AMPERE.major
        return self.family is None or self.family.includes(chip)


XLA = KernelEntry(
    "xla",
    XlaKernel(),
    same_bits=True,
    ignores_unused=True,
    slope_gradients=True,
    needs_static_positions=True,
)
# Nothing can check its numbers without a GPU, so it runs only where it is asked for.
CUDNN = KernelEntry("cudnn", CudnnKernel(), needs_static_positions=True)


def _pallas(family: Family) -> Iterator[KernelEntry]:
    for name, same_bits in (("pallas", False), ("pallas_deterministic", True)):
        for architecture in filter(None, (family.decodes_as, family.name)):
            decoding = DecodingKernel(architecture=architecture, deterministic=same_bits)
            yield KernelEntry(name, decoding, family, same_bits, ignores_unused=True)
        kernel = PallasKernel(architecture=family.name, deterministic=same_bits)
        yield KernelEntry(name, kernel, family, same_bits, uses_confinement=True)


# The first entry that runs on the device and takes the call serves it, so the fastest come first.
TABLE = (*(entry for each in FAMILIES for entry in _pallas(each)), CUDNN, XLA)
NAMES = tuple(dict.fromkeys(entry.name for entry in TABLE))


@dataclass(frozen=True)
class KernelChoice:
    """The kernel for a call, and why."""

    entry: KernelEntry
    reason: str
    warning: str | None = None  # Where a GPU gets the XLA kernel unasked.
    on_gpu: bool = False

    def backward_kernel(self, slopes: bool) -> Kernel:
        """For a backward pass that does, or does not, want the gradient of ALiBi's slopes."""
        if not slopes or self.entry.slope_gradients:
            return self.entry.kernel
        if self.on_gpu:
            performance.warn(
                "attention's backward pass falls back to the slower xla kernel, the only one with"
                " a gradient for alibi_slopes; pass jax.lax.stop_gradient(alibi_slopes), or"
                ' implementation="xla" to accept it'
            )
        return XLA.kernel


def choose(
    implementation: str | Kernel | None, chip: Chip, tile: TileArrays, config: KernelConfig
) -> KernelChoice:
    """``tile`` stands for all of a call's tiles; only its shapes and dtypes are read."""
    if implementation is None:
        return _fastest(chip, tile, config)
    if isinstance(implementation, str):
        # A call traced where no GPU shows may yet be exported for one, and Mosaic assumes Hopper.
        target = chip if chip.platform in ("cuda", "rocm") else H100
        name, entry = implementation, _first(implementation, target, tile, config)
    else:
        alike = (entry for entry in TABLE if type(entry.kernel) is type(implementation))
        like = next(alike, KernelEntry(type(implementation).__name__, implementation))
        name = like.name
        entry = implementation.refusal(tile, config) or replace(
            like, kernel=implementation, family=None
        )
    if isinstance(entry, Refusal):
        raise ValueError(f'implementation="{name}" can\'t serve: {entry}; use "xla" or None')
    return KernelChoice(entry, "it was asked for", on_gpu=chip.is_gpu)


def refusal(name: str, chip: Chip, tile: TileArrays | None = None) -> str | None:
    """Why no kernel of that name serves the tile on the chip, or without a tile, any at all."""
    found = _first(name, chip, sample_tile() if tile is None else tile, KernelConfig(1.0))
    return found.reason if isinstance(found, Refusal) else None


def sample_tile(
    dtype: DTypeLike = jnp.bfloat16, head_size: int = 128, queries: int = 1024
) -> TileArrays:
    """The shapes of a plain call, to ask `refusal` about."""

    def side(tokens: int) -> tuple[Any, Any]:
        array = jax.ShapeDtypeStruct((1, tokens, 1, head_size), dtype)
        positions: Any = jax.ShapeDtypeStruct((1, tokens), jnp.int32)
        return array, Tokens(positions)

    (query, rows), (key, columns) = side(queries), side(1024)
    return TileArrays(query, key, key, rows, columns)


def family(chip: Chip) -> str | None:
    """The chip's key in the table of block sizes."""
    return next(
        (entry.family.name for entry in TABLE if entry.family and entry.runs_on(chip)), None
    )


def _first(name: str, chip: Chip, tile: TileArrays, config: KernelConfig) -> KernelEntry | Refusal:
    """The first entry of that name that serves, or else why the last, and most general, does
    not."""
    reason = _no_kernel_for(chip)
    for entry in TABLE:
        if entry.name == name and entry.runs_on(chip):
            if (refused := entry.kernel.refusal(tile, config)) is None:
                return entry
            reason = refused
    return reason


def _fastest(chip: Chip, tile: TileArrays, config: KernelConfig) -> KernelChoice:
    repeatable, last = _wants_same_bits(), _no_kernel_for(chip)
    for entry in TABLE:
        if entry in (CUDNN, XLA) or not entry.runs_on(chip) or (repeatable and not entry.same_bits):
            continue
        refused = entry.kernel.refusal(tile, config)
        if refused is None:
            why = " that gives the same bits on every run, as XLA_FLAGS asks" * repeatable
            return KernelChoice(entry, f"the fastest on {chip}{why}", on_gpu=True)
        last = refused
    reason = f"the pallas kernel can't serve: {last}"
    if not chip.is_gpu:
        return KernelChoice(XLA, reason)
    fix = f"{last.fix}, or " if last.fix else ""
    if CUDNN.runs_on(chip) and CUDNN.kernel.refusal(tile, config) is None:
        fix += 'pass implementation="cudnn", which serves this call, or '
    warning = (
        f"attention falls back to the slower xla kernel, because {reason};"
        f' {fix}pass implementation="xla" to accept it'
    )
    return KernelChoice(XLA, reason, warning, on_gpu=True)


def _no_kernel_for(chip: Chip) -> Refusal:
    if chip.platform == "gpu":
        return Refusal(
            f"it needs {SERVED}, and the compute capability of {chip} can't be seen here",
            "pass mesh=, or call under jax.set_mesh",
        )
    return Refusal(f"it needs {SERVED}, not {chip}")


def _wants_same_bits() -> bool:
    flags = ("xla_gpu_deterministic_ops", "xla_gpu_exclude_nondeterministic_ops")
    return any(xla_flags.value(flag) in ("true", "1") for flag in flags)
