"""Compile-only meshes: GPUs that need not exist, which XLA compiles for from a description of the
chip. `charm_jax.compile_for` is built on them."""

import functools
import importlib.metadata
import math
import mmap
import os
import shutil
from collections.abc import Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.experimental import topologies
from jax.sharding import AxisType, Mesh

from charm_jax._base.checks import whole_number
from charm_jax.cluster import chips
from charm_jax.cluster.chips import Chip
from charm_jax.cluster.topology import MOST_DEVICES, PRESETS

TOOLKIT = "/usr/local/cuda"


class GpuSpec(NamedTuple):
    """What XLA's cost model and code generators know of a GPU. The defaults are Hopper's."""

    chip: Chip
    memory_rate: int  # Peak, in bytes a second.
    multiprocessors: int = 132
    gigahertz: float = 1.98
    cache: int = 50 * 2**20  # L2, in bytes.
    shared_memory: int = 227 * 1024  # The most that a thread block may have, in bytes.
    cores: int = 128  # Float32 units of a multiprocessor.
    threads: int = 2048  # Resident on a multiprocessor.


MODELS = {
    "a100": GpuSpec(chips.A100, 2_039_040_000_000, 108, 1.41, 40 * 2**20, 163 * 1024, cores=64),
    "l20": GpuSpec(chips.L20, 864_000_000_000, 92, 2.52, 96 * 2**20, 99 * 1024, threads=1536),
    "h100": GpuSpec(chips.H100, 3_352_320_000_000),
    "h200": GpuSpec(chips.H200, 4_800_000_000_000),
    "b200": GpuSpec(chips.B200, 7_672_320_000_000, 148, 1.965, 132_644_864),
    "gb200": GpuSpec(chips.GB200, 7_928_064_000_000, 152, 2.062, 135_528_448),
}

# What XLA must know of a GPU, for plugins that carry no description of their own.
_BASIC_DESCRIPTION = """
gpu_device_info {{
  cuda_compute_capability {{ major: {major}  minor: {minor}  feature_extension: {extension} }}
  core_count: {model.multiprocessors}  fpus_per_core: {model.cores}
  clock_rate_ghz: {model.gigahertz}
  threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: {model.threads}
  registers_per_core_limit: 65536  registers_per_block_limit: 65536
  block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
  shared_memory_per_block: 49152  shared_memory_per_block_optin: {model.shared_memory}
  shared_memory_per_core: {shared_memory_per_core}  l2_cache_size: {model.cache}
  device_memory_size: {model.chip.memory}  memory_bandwidth: {model.memory_rate}
}}
platform_name: "CUDA"
device_description_str: "{model.chip.kind}"
"""


class MissingTools(RuntimeError):
    """This environment can't compile for a GPU. The message says what to install."""


def mesh(
    gpu: str,
    axes: Mapping[str, int],
    devices_per_node: int | None = None,
    axis_types: AxisType | tuple[AxisType, ...] = AxisType.Auto,
) -> Mesh:
    """A mesh of compile-only GPUs with these axes. Neighbours on the last axis share a node."""
    if not isinstance(gpu, str) or gpu not in MODELS:
        raise ValueError(f"unknown GPU {gpu!r}; use one of {', '.join(map(repr, MODELS))}")
    if not axes:
        raise ValueError("the mesh has no axis; give each one's size, as in seq=16")
    sizes = [whole_number(f"the size of axis {name!r}", size) for name, size in axes.items()]
    count = whole_number("the number of GPUs", math.prod(sizes), most=MOST_DEVICES)
    usual = PRESETS[gpu]["group_size"]
    node = min(count, usual) if devices_per_node is None else devices_per_node
    if count % whole_number("devices_per_node", node):
        raise ValueError(
            f"{count} GPUs don't fill nodes of {node}; use a multiple, or another devices_per_node"
        )
    types = axis_types if isinstance(axis_types, tuple) else (axis_types,) * len(sizes)
    if len(types) != len(sizes) or not all(isinstance(each, AxisType) for each in types):
        raise ValueError(
            f"axis_types is {axis_types!r}; give a jax.sharding.AxisType, or one for each axis"
        )
    if reason := missing():
        raise MissingTools(reason)
    devices = _devices(MODELS[gpu], count // node, node)
    return Mesh(np.array(devices).reshape(sizes), tuple(axes), axis_types=types)


def kernels_lowered_for(absent: Mesh) -> AbstractContextManager[Any]:
    """A context in which Pallas kernels are lowered for the mesh's GPU. Mosaic GPU lowers for the
    default device's generation, and for Hopper if that is a CPU."""
    return jax.default_device(absent.devices.flat[0])


def missing() -> str | None:
    """What this environment lacks to compile for a GPU, and how to get it; or ``None``."""
    jaxlib = importlib.metadata.version("jaxlib")
    install = f"pip install jax-cuda13-plugin=={jaxlib} nvidia-cuda-nvcc (no GPU is needed)"
    plugin = _plugin()
    if plugin is None:
        return f"compiling for a GPU needs JAX's CUDA plugin; {install}"
    if plugin.version != jaxlib:
        return (
            f"compiling for a GPU needs the CUDA plugin of jaxlib's own version, {jaxlib}, not"
            f" {plugin.version}; {install}, or pip install jax=={plugin.version}"
        )
    roots = [os.environ.get("CUDA_ROOT", ""), TOOLKIT]
    in_toolkit = any(Path(root, "bin", "ptxas").is_file() for root in roots if root)
    in_package = _file(_installed("nvidia-cuda-nvcc", "nvidia-cuda-nvcc-cu12"), "ptxas")
    if not (in_package or in_toolkit or shutil.which("ptxas")):
        return "compiling for a GPU needs ptxas; pip install nvidia-cuda-nvcc"
    return None


def is_another_generations(error: Exception) -> bool:
    """Whether the error is ptxas's refusal of a kernel that was lowered for another generation of
    GPU."""
    signs = "SM version specified by .target is higher", "cannot be compiled for architecture"
    return any(sign in str(error) for sign in signs)


@functools.cache
def _devices(model: GpuSpec, nodes: int, per_node: int) -> list[Any]:
    try:
        return topologies.get_topology_desc(
            "absent", "cuda", target_config=description(model), topology=f"1x{nodes}x{per_node}"
        ).devices
    except NotImplementedError as error:
        raise MissingTools(
            "JAX's CUDA plugin is installed and did not load; on a machine with no GPU, set"
            " JAX_PLATFORMS=cpu before starting Python"
        ) from error


def description(model: GpuSpec) -> str:
    """The GPU as the installed CUDA plugin's ``target_config``.

    From jax 0.12.1 the plugin carries XLA's own description of most GPUs, as text that ends in a
    NUL. Any other gets one with only the basic fields, which every supported plugin reads.
    """
    if library := _file(_plugin(), "xla_cuda_plugin.so"):
        with library.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data:
            name = data.find(f'device_description_str: "{model.chip.kind}"'.encode())
            if name >= 0:
                start = data.rfind(b"gpu_device_info {", 0, name)
                return data[start : data.find(b"\0", name)].decode()
    return _basic_description(model)


def _basic_description(model: GpuSpec) -> str:
    assert model.chip.capability is not None
    major, minor = model.chip.capability
    return _BASIC_DESCRIPTION.format(
        model=model,
        major=major,
        minor=minor,
        extension="ACCELERATED_FEATURES" if major >= 9 else "NONE",  # The "a" of sm_90a.
        shared_memory_per_core=model.shared_memory + 1024,  # CUDA keeps 1 KiB for each block.
    )


def _plugin() -> importlib.metadata.Distribution | None:
    return _installed("jax-cuda13-pjrt", "jax-cuda12-pjrt")


def _installed(*names: str) -> importlib.metadata.Distribution | None:
    return next((each for n in names for each in importlib.metadata.distributions(name=n)), None)


def _file(package: importlib.metadata.Distribution | None, name: str) -> Path | None:
    files = (package and package.files) or ()
    return next((Path(str(file.locate())) for file in files if file.name == name), None)
