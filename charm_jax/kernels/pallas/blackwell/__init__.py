"""The main loops for Blackwell (B200), on ``tcgen05`` and tensor memory (TMEM).

`warp_specialization.py` gives each stage of a step its own warps; read it first. `forward.py`,
`backward.py`, `fused.py` and `fused_in_place.py` fill in the stages; the last two give all three
gradients at once.
`wide_heads.py` has every pass for heads of more than 256.
"""

from charm_jax.kernels.pallas.blackwell.backward import Backward
from charm_jax.kernels.pallas.blackwell.forward import Forward
from charm_jax.kernels.pallas.blackwell.fused import Fused
from charm_jax.kernels.pallas.blackwell.fused_in_place import FusedInPlace
from charm_jax.kernels.pallas.blackwell.wide_heads import WideBackward, WideDecoding, WideForward

__all__ = [
    "Backward",
    "Forward",
    "Fused",
    "FusedInPlace",
    "WideBackward",
    "WideDecoding",
    "WideForward",
]
