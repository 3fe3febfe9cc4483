"""The kernels for Hopper: TMA, wgmma and warp specialisation."""

from charm_jax.kernels.pallas.hopper.backward import Backward
from charm_jax.kernels.pallas.hopper.decoding import Decoding
from charm_jax.kernels.pallas.hopper.forward import Forward
from charm_jax.kernels.pallas.hopper.fused import Fused

__all__ = ["Backward", "Decoding", "Forward", "Fused"]
