"""The main loops for Hopper (H100, H200), on TMA and ``wgmma``.

`warp_specialization.py` splits a thread block into a producer and consumers; read it first. The
other files each have one kernel's consumer loop: `forward.py`, `decoding.py`, `fused.py` for all
three gradients at once, and `backward.py` for the kernels that give one or two.
`wide_heads.py` has every pass for heads of more than 256.
"""

from charm_jax.kernels.pallas.hopper.backward import Backward
from charm_jax.kernels.pallas.hopper.decoding import Decoding
from charm_jax.kernels.pallas.hopper.forward import Forward
from charm_jax.kernels.pallas.hopper.fused import Fused
from charm_jax.kernels.pallas.hopper.wide_heads import WideBackward, WideDecoding, WideForward

__all__ = [
    "Backward",
    "Decoding",
    "Forward",
    "Fused",
    "WideBackward",
    "WideDecoding",
    "WideForward",
]
