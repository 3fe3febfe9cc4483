"""The choice of kernel."""

from typing import Any, Literal, NamedTuple, get_args

import jax

from charm_jax.cluster.chips import Chip
from charm_jax.kernels.table import HOPPER
from charm_jax.linear.kernels.hopper import kernel as hopper
from charm_jax.linear.kernels.interface import CHUNK, Inputs, Kernel
from charm_jax.linear.kernels.xla import XlaKernel

KernelName = Literal["pallas", "xla"]
NAMES: tuple[str, ...] = get_args(KernelName)


class KernelChoice(NamedTuple):
    name: str
    kernel: Kernel
    reason: str
    warning: str | None = None  # Where a GPU gets the XLA kernel unasked.


def choose(implementation: str | None, chip: Chip, inputs: Inputs) -> KernelChoice:
    """Only the shapes and dtypes of ``inputs`` are read."""
    if implementation == "xla":
        return KernelChoice("xla", XlaKernel(), "it was asked for")
    if implementation == "pallas":
        # A call traced where no GPU shows may yet be exported for one, and Mosaic assumes Hopper.
        _raise(chip_refusal(chip) if chip.platform in ("cuda", "rocm") else None)
        _raise(hopper.refusal(inputs))
        return KernelChoice("pallas", hopper.HopperKernel(), "it was asked for")
    if inputs.value.shape[1] < CHUNK:  # As in decoding.
        return KernelChoice("xla", XlaKernel(), f"a shard has fewer than {CHUNK} tokens")
    refused = chip_refusal(chip) or hopper.refusal(inputs)
    if refused is None:
        return KernelChoice("pallas", hopper.HopperKernel(), f"the fastest on {chip}")
    reason = f"the pallas kernel can't serve: {refused}"
    warning = (
        f"linear attention falls back to the slower xla kernel, because {reason};"
        ' pass implementation="xla" to accept it'
    )
    return KernelChoice("xla", XlaKernel(), reason, warning if chip.is_gpu else None)


def refusal(chip: Chip, head_size: int, dtype: str) -> str | None:
    """Why the Pallas kernel can't run the gated delta rule, with a decay for each head."""
    head: Any = jax.ShapeDtypeStruct((1, CHUNK, 1, head_size), dtype)
    gate: Any = jax.ShapeDtypeStruct((1, CHUNK, 1, 1), "float32")
    return chip_refusal(chip) or hopper.refusal(Inputs(head, head, head, gate, gate))


def check_device(implementation: str | None, chip: Chip) -> None:
    """For an eager call, which can't be lowered for another platform later."""
    if implementation == "pallas":
        _raise(chip_refusal(chip))


def chip_refusal(chip: Chip) -> str | None:
    """Why the Pallas kernel does not run on the chip."""
    if chip.platform == "gpu":
        return (
            f"it needs a Hopper GPU, and the compute capability of {chip} can't be seen without"
            " mesh= or jax.set_mesh"
        )
    return None if HOPPER.includes(chip) else f"it needs a Hopper GPU, not {chip}"


def _raise(refused: str | None) -> None:
    if refused:
        raise ValueError(f'implementation="pallas" can\'t serve: {refused}; use "xla" or None')
