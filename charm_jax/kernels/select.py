"""Picks the tile kernel."""

import re

from charm_jax.kernels.interface import Kernel, Rules, Tile
from charm_jax.kernels.pallas import PallasKernel
from charm_jax.kernels.xla import XlaKernel

# With fewer queries than this, most of each wgmma would be padding.
FEWEST_PALLAS_QUERIES = 64

ARCHITECTURES = {
    "hopper": r"\b(G?H(100|200|800|20))\b",
    "ampere": r"\b(A(100|800|10G?|30|40)|L(4|20|40S?)|RTX (A\d{4}|[34]0\d0)|Ada)\b",  # And Ada.
}


def architecture(device_kind: str) -> str | None:
    """Which of the Pallas kernels the device runs, if any."""
    return next(
        (name for name, kinds in ARCHITECTURES.items() if re.search(kinds, device_kind)), None
    )


def select(
    implementation: str | Kernel | None, device_kind: str, tile: Tile, rules: Rules
) -> Kernel:
    """``tile`` stands for all of a call's tiles; only its shapes and dtypes are read."""
    if implementation is None:
        if architecture(device_kind) is None or tile.query.shape[1] < FEWEST_PALLAS_QUERIES:
            return XlaKernel()
        return XlaKernel() if _pallas(device_kind).refusal(tile, rules) else _pallas(device_kind)
    if implementation == "xla":
        return XlaKernel()
    kernel = _pallas(device_kind) if isinstance(implementation, str) else implementation
    if refusal := kernel.refusal(tile, rules):
        raise ValueError(f'implementation="pallas" can\'t serve: {refusal}; use "xla" or None')
    return kernel


def _pallas(device_kind: str) -> Kernel:
    return PallasKernel(architecture=architecture(device_kind) or "hopper")
