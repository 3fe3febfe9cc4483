"""Picks the tile kernel."""

import re

from charm_jax.kernels.interface import Kernel, Rules, Tile
from charm_jax.kernels.xla import XlaKernel

# With fewer queries than this, most of each wgmma would be padding.
FEWEST_PALLAS_QUERIES = 64


def is_hopper(device_kind: str) -> bool:
    return re.search(r"\bG?H(100|200|800|20)\b", device_kind) is not None


def select(
    implementation: str | Kernel | None, device_kind: str, tile: Tile, rules: Rules
) -> Kernel:
    """``tile`` stands for all of a call's tiles; only its shapes and dtypes are read."""
    if implementation is None:
        if not is_hopper(device_kind) or tile.query.shape[1] < FEWEST_PALLAS_QUERIES:
            return XlaKernel()
        return XlaKernel() if _pallas().refusal(tile, rules) else _pallas()
    if implementation == "xla":
        return XlaKernel()
    kernel = _pallas() if isinstance(implementation, str) else implementation
    if refusal := kernel.refusal(tile, rules):
        raise ValueError(f'implementation="pallas" can\'t serve: {refusal}; use "xla" or None')
    return kernel


def _pallas() -> Kernel:
    from charm_jax.kernels.pallas import PallasKernel  # Slow to import, and often not needed.

    return PallasKernel()
