"""Compiles for an Ampere or Ada GPU on a machine that has none.

Mosaic GPU assembles for one generation a process, so the tests run this as a program:
`python -m ampere_gpus CHIP HEAD_SIZE...` fails unless the kernels compile well.
"""

import contextlib
import mmap
import re
import sys
from dataclasses import replace
from unittest import mock

import h100
import jax
import sass
from jax.experimental import topologies
from tile_problems import EVERY_FEATURE, Problem, both_passes

from charm_jax.kernels.pallas import PallasKernel
from charm_jax.kernels.pallas.kernel import DecodingKernel

# Compute capability, and the description in the CUDA plugin. It describes no Ada chip, but an
# A6000 has Ada's shared memory and registers.
CHIPS = {"A100": ((8, 0), b"NVIDIA A100-SXM4-80GB"), "Ada": ((8, 9), b"NVIDIA RTX A6000")}


@contextlib.contextmanager
def target(chip):
    """Yields a sharding on one such GPU. Mosaic GPU lowers for the default device's generation
    and shared memory, so those are replaced meanwhile."""
    from jax.experimental.mosaic.gpu import core, utils

    capability, name = CHIPS[chip]
    with h100.tool("xla_cuda_plugin.so").open("rb") as file:
        plugin = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    place = plugin.find(b'device_description_str: "%s"' % name)
    assert place >= 0, f"the CUDA plugin describes no {name}"
    text = plugin[plugin.rfind(b"gpu_device_info {", 0, place) : plugin.find(b"\0", place)].decode()
    text = re.sub(r"minor: 6\b", f"minor: {capability[1]}", text)
    topology = topologies.get_topology_desc(chip, "cuda", target_config=text, topology="1x1x1")
    memory = int(re.search(r"shared_memory_per_block_optin: (\d+)", text)[1])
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
                assert "sm_{}{}".format(*CHIPS[chip][0]) in kernel.log
                assert all(kernel.count(opcode) for opcode in ("HMMA", "LDSM", "LDGSTS"))
                assert not kernel.spilled_bytes, kernel.log


if __name__ == "__main__":
    main(*sys.argv[1:])
