"""Finding devices, or making them on CPU, and arranging them in a mesh."""

import math
import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, get_args

import typer

from charm_cli._base import flags
from charm_cli._base.errors import UsageError, usage_errors
from charm_cli.runtime.slurm import own_gpus, task_count

if TYPE_CHECKING:
    from jax.sharding import Mesh

    from charm_jax.attention.keywords import KernelName
    from charm_jax.cluster.chips import Chip

AXES = ("data", "seq", "tensor")
DEFAULT_CPU_DEVICES = 8
MOST_CPU_DEVICES = 256
PEER_TIMEOUT = 100  # Seconds.

MeshFlag = Annotated[
    str | None,
    typer.Option("--mesh", help="Axis sizes, as data=1,seq=8,tensor=1. Default: all on seq."),
]
Coordinator = Annotated[
    str | None, typer.Option(help="HOST:PORT of process 0, to run on several processes.")
]
Processes = Annotated[int | None, typer.Option(help="How many processes take part.")]
ProcessId = Annotated[int | None, typer.Option(help="This process's number, from 0.")]
Slurm = Annotated[bool, typer.Option("--slurm", help="Take the processes from Slurm.")]


def parse_mesh(text: str | None) -> dict[str, int] | None:
    """``"seq=2,tensor=4"`` as the size of every axis."""
    if text is None:
        return None
    sizes: dict[str, int] = {}
    for item in text.split(","):
        name, _, size = (part.strip() for part in item.partition("="))
        if name not in AXES or name in sizes or not size.isdecimal() or int(size) < 1:
            raise UsageError(
                f"--mesh {text}: can't use {item!r}; give each of {', '.join(AXES)} at most once,"
                " with a size from 1, as in data=2,seq=4"
            )
        sizes[name] = int(size)
    return {name: sizes.get(name, 1) for name in AXES}


def start(
    devices: int,
    coordinator: str | None,
    processes: int | None,
    process_id: int | None,
    slurm: bool,
    peer_timeout: int,
) -> None:
    """Joins the other processes, if any. On CPU, they make ``devices`` devices between them."""
    import jax

    flags = (coordinator, processes, process_id)
    if slurm:
        if any(flag is not None for flag in flags[1:]):
            raise UsageError("--slurm sets --processes and --process-id itself; drop them")
        processes = task_count(os.environ)
    elif any(flag is not None for flag in flags):
        if coordinator is None or processes is None or process_id is None:
            raise UsageError(
                "--coordinator, --processes and --process-id go together; give all three"
            )
        if not 0 <= process_id < processes:
            raise UsageError(f"--process-id {process_id} must be from 0 to --processes minus 1")
        if not coordinator.rpartition(":")[2].isdecimal() or ":" not in coordinator:
            raise UsageError(f"--coordinator {coordinator} has no port; give HOST:PORT")

    chosen = "xla_force_host_platform_device_count" in os.environ.get("XLA_FLAGS", "")
    if not chosen and jax.config.values["jax_num_cpu_devices"] < 0:
        share = math.ceil(devices / (processes or 1))
        jax.config.update("jax_num_cpu_devices", min(share, MOST_CPU_DEVICES))
    if processes is not None:
        jax.distributed.initialize(
            coordinator,
            processes,
            process_id,
            local_device_ids=own_gpus(os.environ) if slurm else None,
            cluster_detection_method="slurm" if slurm else "deactivate",
            heartbeat_timeout_seconds=peer_timeout,
        )


def all_on(axis: str, count: int) -> dict[str, int]:
    return {name: count if name == axis else 1 for name in AXES}


def make_mesh(sizes: Mapping[str, int]) -> "Mesh":
    """Auto axes ``data``, ``seq`` and ``tensor``; neighbours on ``tensor`` share a node."""
    import jax
    import numpy as np

    devices = sorted(jax.devices(), key=lambda device: (device.process_index, device.id))
    shape = [sizes[axis] for axis in AXES]
    needed = math.prod(shape)
    if needed > len(devices) or (needed < len(devices) and jax.process_count() > 1):
        raise UsageError(
            f"--mesh asks for {needed} devices and there are {len(devices)};"
            f" choose sizes whose product is {len(devices)}"
        )
    return jax.sharding.Mesh(np.array(devices[:needed]).reshape(shape), AXES)


def absent_mesh(gpu: str, sizes: dict[str, int] | None, axis: str) -> "Mesh":
    """A mesh of GPUs to compile for, which need not exist. By default it has 8, on ``axis``."""
    from charm_jax.cluster import absent_gpus, topology

    if gpu not in absent_gpus.MODELS:
        raise UsageError(f"--gpu: unknown GPU {gpu!r}; use one of {', '.join(absent_gpus.MODELS)}")
    node = topology.PRESETS[gpu]["group_size"]
    sizes = sizes or all_on(axis, 8)
    if (count := math.prod(sizes.values())) > node and count % node:
        raise UsageError(
            f"--mesh has {count} GPUs, which don't fill nodes of {node}; use a multiple"
        )
    with usage_errors():
        try:
            return absent_gpus.mesh(gpu, sizes)
        except absent_gpus.MissingTools as error:
            raise UsageError(f"--gpu {gpu}: {error}") from error


def default_group_size(mesh: "Mesh") -> int | None:
    """Treats one process's CPU devices as two nodes, so that two-level schedules have an effect.

    Returns the size of such a node, or None where the mesh's own nodes count.
    """
    shards = mesh.shape["seq"]
    pretend = not mesh.is_multi_process and on_cpu(mesh)
    return shards // 2 if pretend and shards % 2 == 0 else None


def chip(mesh: "Mesh") -> "Chip":
    from charm_jax.cluster import chips

    return chips.describe(mesh.devices.flat[0])


def kernel(name: str | None, mesh: "Mesh") -> "KernelName | None":
    """Checks that the kernel which ``--implementation`` names can run on these devices."""
    from charm_jax.attention.keywords import KernelName
    from charm_jax.kernels import table

    if name is None:
        return None
    chosen: KernelName = flags.choice("--implementation", name, get_args(KernelName))
    if reason := table.refusal(chosen, chip(mesh)):
        raise UsageError(f"--implementation {name} can't serve: {reason}; use xla")
    return chosen


def on_cpu(mesh: "Mesh") -> bool:
    return mesh.devices.flat[0].platform == "cpu"


def usual_dtype(mesh: "Mesh") -> str:
    return "float32" if on_cpu(mesh) else "bfloat16"
