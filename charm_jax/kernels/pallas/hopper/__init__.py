"""The kernels for Hopper: TMA, wgmma and warp specialisation."""

from charm_jax.kernels.pallas.hopper.backward import Backward
from charm_jax.kernels.pallas.hopper.forward import Forward

__all__ = ["Backward", "Forward"]
