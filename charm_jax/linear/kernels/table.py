"""The choice of kernel."""

from typing import Literal, NamedTuple, get_args

from charm_jax.cluster.chips import Chip
from charm_jax.linear.kernels.interface import Inputs, Kernel
from charm_jax.linear.kernels.xla import XlaKernel

KernelName = Literal["xla"]
NAMES: tuple[str, ...] = get_args(KernelName)


class KernelChoice(NamedTuple):
    name: str
    kernel: Kernel
    reason: str
    warning: str | None = None  # Where a GPU gets the XLA kernel unasked.


def choose(implementation: str | None, chip: Chip, inputs: Inputs) -> KernelChoice:
    return KernelChoice("xla", XlaKernel(), "it serves every call")
