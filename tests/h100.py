"""Compiles for clusters of H100s on a machine that has none, and reads the result."""

import functools
import importlib.metadata
import mmap
import re
from pathlib import Path

import jax
import numpy as np
from jax.experimental import topologies

from charm_jax.compat import JAX_VERSION

USABLE_BYTES = 0.75 * 80e9  # The share of an H100 that JAX takes by default.
PACKAGES = {
    "xla_cuda_plugin.so": "jax-cuda13-pjrt",
    "ptxas": "nvidia-cuda-nvcc",
    "nvdisasm": "nvidia-cuda-nvdisasm",
}


def tool(name):
    files = importlib.metadata.files(PACKAGES[name])
    return Path(next(file for file in files if file.name == name).locate())


def missing():
    """Why this environment can't compile for H100, or None."""
    if JAX_VERSION < (0, 12, 1):
        return "compiling for H100 needs jax 0.12.1"
    try:
        for name in PACKAGES:
            tool(name)
    except importlib.metadata.PackageNotFoundError as error:
        return f"compiling for H100 needs {error.name}"
    return None


@functools.cache
def devices(nodes, per_node):
    with tool("xla_cuda_plugin.so").open("rb") as file:
        plugin = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    # The plugin carries XLA's description of each chip as a NUL-terminated text proto.
    name = plugin.find(b'device_description_str: "NVIDIA H100 80GB HBM3"')
    assert name >= 0, "the CUDA plugin describes no H100"
    chip = plugin[plugin.rfind(b"gpu_device_info {", 0, name) : plugin.find(b"\0", name)]
    return topologies.get_topology_desc(
        "h100", "cuda", target_config=chip.decode(), topology=f"1x{nodes}x{per_node}"
    ).devices


def mesh(nodes, per_node, axes=None, explicit=False):
    """`axes` maps names to sizes; by default every device is on "seq"."""
    axes = axes or {"seq": nodes * per_node}
    kind = jax.sharding.AxisType.Explicit if explicit else jax.sharding.AxisType.Auto
    grid = np.array(devices(nodes, per_node)).reshape(tuple(axes.values()))
    return jax.sharding.Mesh(grid, tuple(axes), axis_types=(kind,) * len(axes))


def memory(compiled):
    """Bytes on each device."""
    use = compiled.memory_analysis()
    kept = use.argument_size_in_bytes + use.output_size_in_bytes - use.alias_size_in_bytes
    return kept + use.temp_size_in_bytes


def order(compiled, kernel=r"mosaic_gpu", within=""):
    """The scheduled program as letters: S and D start and finish a transfer, K is a `kernel`,
    and B is a transfer that blocks. Only instructions whose text holds `within` count."""
    letters = ""
    for line in compiled.as_text().split("\nENTRY ")[1].split("\n}")[0].splitlines():
        if within not in line:
            continue
        line = re.sub(r", metadata=\{[^}]*\}", "", line)
        if re.search(r" \S+-start\(", line):
            letters += "B" if '"is_sync":true' in line else "S"
        elif re.search(r" \S+-done\(", line):
            letters += "" if letters.endswith("B") else "D"
        elif re.search(r" (collective-permute|all-gather|all-reduce|reduce-scatter)\(", line):
            letters += "B"
        elif re.search(r" (custom-call|fusion)\(", line) and re.search(kernel, line):
            letters += "K"
    return letters
