"""The chips that the `gpu` fixture stands for, and the kernel that each runs."""

import re
from dataclasses import dataclass

import jax
import pytest

from charm_jax._base.compat import JAX_VERSION
from charm_jax.kernels.pallas import PallasKernel

ARCHITECTURES = {
    "h100": "hopper",
    "a100": "ampere",
    "ada": "ampere",
    "b200": "blackwell",
    "rtx50": "ampere",
}
GENERATIONS = {
    "h100": "9",
    "a100": "8",
    "ada": "8",
    "b200": "10",
    "rtx50": "12",
}  # of compute capability
SEEDS = range(3)


@dataclass
class RealGpu:
    chip: str
    seed: int = 0


def real(chip):
    """Skips the test unless this machine's GPU runs the same kernels as `chip`."""
    device = jax.devices()[0]
    if str(device.compute_capability).split(".")[0] != GENERATIONS[chip]:
        pytest.skip(f"an {device.device_kind} is not of the generation of {chip}")
    return RealGpu(chip)


def skip_if_jax_is_too_old(architecture):
    if architecture == "ampere" and JAX_VERSION < (0, 12, 1):
        pytest.skip("the ampere kernels need jax 0.12.1")


def kernel(gpu, **options):
    return PallasKernel(architecture=ARCHITECTURES[gpu.chip], **options)


def assert_no_spills(gpu):
    for kernel in getattr(gpu, "kernels", {}).values():
        assert re.search(r"(\d+) bytes spill stores", kernel.compiled.host)[1] == "0", kernel.name
