"""Flash attention for NVIDIA GPUs in Pallas (Mosaic GPU)."""

from charm_jax.kernels.pallas.kernel import PallasKernel
from charm_jax.kernels.pallas.tuning import Blocks, Tuning

__all__ = ["Blocks", "PallasKernel", "Tuning"]
