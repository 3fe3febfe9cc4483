"""Compiles for an Ampere or Ada GPU on a machine that has none.

Mosaic GPU assembles for one generation a process, so the tests run this as a program:
`python -m ampere_gpus CHIP HEAD_SIZE...` fails unless the kernels compile well.
"""

import contextlib
import sys
from dataclasses import replace
from unittest import mock

import jax
import sass
from jax.experimental import topologies
from ptxrun.compiler import CHIPS, description
from tile_problems import EVERY_FEATURE, Problem, both_passes

from charm_jax.kernels.pallas import PallasKernel
from charm_jax.kernels.pallas.kernel import DecodingKernel


@contextlib.contextmanager
def target(chip):
    """Yields a sharding on one such GPU. Mosaic GPU lowers for the default device's generation
    and shared memory, so those are replaced meanwhile."""
    from jax.experimental.mosaic.gpu import core, utils

    capability, memory = CHIPS[chip].chip.capability, CHIPS[chip].shared_memory
    text = description(CHIPS[chip])
    topology = topologies.get_topology_desc(chip, "cuda", target_config=text, topology="1x1x1")
    with (
        mock.patch.object(utils, "_infer_arch", lambda: capability),
        mock.patch.object(core, "_SMEM_SIZE_BOUND", memory),
    ):
        yield jax.NamedSharding(jax.sharding.Mesh(topology.devices, ("seq",)), jax.P())


def main(chip, *head_sizes):
    causal = Problem(queries=256, keys=256, heads=128, key_heads=64, right=0, carry=True)
    with target(chip) as sharding:
        for size in head_sizes:  # "128+" has every feature
            features = EVERY_FEATURE if size.endswith("+") else {}
            problem = replace(causal, head_size=int(size.rstrip("+")), **features)
            run, arguments = both_passes(PallasKernel(architecture="ampere"), problem, sharding)
            _, kernels = sass.compile(jax.jit(run).lower(*arguments))
            few = replace(problem, queries=4)
            run, arguments = both_passes(DecodingKernel(architecture="ampere"), few, sharding)
            kernels += sass.compile(jax.jit(lambda *x, run=run: run(*x)[0]).lower(*arguments))[1]
            assert len(kernels) >= 4
            for kernel in kernels:
                assert "sm_{}{}".format(*CHIPS[chip].chip.capability) in kernel.log
                assert all(kernel.count(opcode) for opcode in ("HMMA", "LDSM", "LDGSTS"))
                assert not kernel.spilled_bytes, kernel.log


if __name__ == "__main__":
    main(*sys.argv[1:])
