"""Tensor-parallel matmuls for JAX, and an emulation of the CAIS switch that would merge them.

For real hardware, `matmuls/` has the collective matmuls, `graph/` has `fuse`, which finds them in a
function written with plain collectives, and `flax.py` has hooks for Flax's layers. Start with
`matmuls/`.

CAIS (Zhang et al., arXiv 2605.05628) proposes a switch that merges the GPUs' loads and reductions.
`switch/` emulates it on real tensors, and `simulator/` models how fast it would be. `dataflow.py`
gives the order of a pipeline's tiles to both the matmuls and the simulator.
"""

from cais_jax import dataflow, flax
from cais_jax.graph.api import fuse
from cais_jax.matmuls.collective import all_gather_matmul, matmul_all_reduce, matmul_reduce_scatter
from cais_jax.matmuls.fused import matmul_norm_matmul
from cais_jax.simulator.hardware import Hardware
from cais_jax.simulator.kernels import simulate_kernel
from cais_jax.simulator.result import Simulation
from cais_jax.simulator.run import simulate
from cais_jax.simulator.workloads import Workload
from cais_jax.switch.counters import Counters, Meter
from cais_jax.switch.instructions import ld_cais, red_cais
from cais_jax.switch.operands import Remote
from cais_jax.switch.pallas import pallas_call
from cais_jax.switch.settings import Switch

__all__ = [
    "Counters",
    "Hardware",
    "Meter",
    "Remote",
    "Simulation",
    "Switch",
    "Workload",
    "all_gather_matmul",
    "dataflow",
    "flax",
    "fuse",
    "ld_cais",
    "matmul_all_reduce",
    "matmul_norm_matmul",
    "matmul_reduce_scatter",
    "pallas_call",
    "red_cais",
    "simulate",
    "simulate_kernel",
]
