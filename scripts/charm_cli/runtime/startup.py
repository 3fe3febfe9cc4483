"""Starts the devices that a command runs on, and gives their mesh.

They may be local, spread over many processes, on an emulated cluster, or GPUs that are absent and
only compiled for.
"""

import contextlib
import math
import os
import sys
import traceback
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, NoReturn

import typer

from charm_cli._base.errors import UsageError
from charm_cli._base.output import say
from charm_cli.runtime import cluster, cuda, devices

if TYPE_CHECKING:
    from jax.sharding import Mesh


@dataclass(frozen=True)
class DeviceFlags:
    """The flags that say which devices and processes to run on."""

    mesh: devices.MeshFlag = None
    coordinator: devices.Coordinator = None
    processes: devices.Processes = None
    process_id: devices.ProcessId = None
    slurm: devices.Slurm = False
    emulate: Annotated[
        str | None, typer.Option(help="Run on an emulated cluster of NODESxDEVICES, as 2x4.")
    ] = None
    uplink: Annotated[
        str | None, typer.Option(help="Emulate an uplink for each 'device' (default) or 'node'.")
    ] = None
    mbit: Annotated[float | None, typer.Option(help="An uplink's Mbit/s. Default: 40.")] = None


@contextlib.contextmanager
def started(
    where: DeviceFlags,
    arguments: Sequence[str] = (),
    *,
    axis: str = "seq",
    cpu_devices: int = devices.DEFAULT_CPU_DEVICES,
    absent_gpu: str | None = None,
    peer_timeout: int = devices.PEER_TIMEOUT,
    strict_cuda: bool = False,
) -> Iterator["Mesh"]:
    """Gives the mesh, by default with every device on ``axis``.

    Args:
        arguments: The command line, which an emulated cluster runs again on each rank.
        cpu_devices: How many to make where there is neither an accelerator nor a ``--mesh``.
        absent_gpu: The mesh is of such GPUs, which are only compiled for.
        strict_cuda: Any sign that CUDA should have started, and did not, is an error.
    """
    sizes, rank = devices.parse_mesh(where.mesh), cluster.current()
    if rank:
        where = DeviceFlags(where.mesh, rank.coordinator, rank.ranks, rank.rank)
    elif emulated := _emulated(where):
        raise typer.Exit(cluster.launch(emulated, arguments))

    import jax

    _ask_xla_for_overlap()
    _let_xla_pin_host_memory()
    # JAX's own handler would swallow a SIGTERM.
    jax.config.update("jax_enable_preemption_service", False)
    if absent_gpu is not None:  # The CUDA plugin then loads without a driver, and takes no GPU.
        jax.config.update("jax_platforms", "cpu")
    count = math.prod(sizes.values()) if sizes else cpu_devices
    devices.start(
        count, where.coordinator, where.processes, where.process_id, where.slurm, peer_timeout
    )
    cuda.start_backends(strict_cuda)
    several = jax.process_count() > 1
    try:
        with _only_results_on_stdout():
            if absent_gpu is None:
                yield devices.make_mesh(sizes or devices.all_on(axis, jax.device_count()))
            else:
                from charm_jax.cluster import absent_gpus

                mesh = devices.absent_mesh(absent_gpu, sizes, axis)
                with absent_gpus.kernels_lowered_for(mesh):
                    yield mesh
    except BaseException as error:
        if not several or isinstance(error, typer.Exit):
            raise
        if not (rank and isinstance(error, UsageError)):
            _abandon(error)
        if rank.rank:  # The ranks share their files and a terminal, so the first speaks for all.
            raise typer.Exit(0) from None
        raise


def _ask_xla_for_overlap() -> None:
    """XLA reads its flags as JAX starts, before the GPU is known. Those that the user gave stand,
    and CPUs ignore the rest."""
    from charm_jax._base import xla_flags

    given = os.environ.get("XLA_FLAGS", "").strip()
    if given and not given.startswith("-"):  # The name of a file of flags.
        return
    wanted = xla_flags.for_overlap().items()
    added = [f"--{name}={str(x).lower()}" for name, x in wanted if xla_flags.value(name) is None]
    os.environ["XLA_FLAGS"] = " ".join([given, *added]).strip()


def _let_xla_pin_host_memory() -> None:
    """Lifts XLA's cap on what a step may offload. It takes only what the step needs, unless it is
    told to preallocate."""
    from charm_jax._base import xla_flags

    if "XLA_PJRT_GPU_HOST_MEMORY_PREALLOCATE" not in os.environ:
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        gib = max(memory // 2**30, xla_flags.DEFAULT_PINNED_GIB)
        os.environ.setdefault(xla_flags.PINNED_LIMIT, str(gib))


def _emulated(where: DeviceFlags) -> cluster.EmulatedCluster | None:
    if where.emulate is None:
        if where.uplink is not None or where.mbit is not None:
            raise UsageError("--uplink and --mbit describe an emulated cluster; add --emulate 2x4")
        return None
    if where.slurm or (where.coordinator, where.processes, where.process_id) != (None,) * 3:
        raise UsageError("--emulate starts its own processes; drop the flags that join others")
    mbit = 40 if where.mbit is None else where.mbit
    return cluster.parse(where.emulate, where.uplink or "device", mbit)


def _abandon(error: BaseException) -> NoReturn:
    """Reports ``error`` and exits at once. An ordinary exit would wait minutes for the other
    processes, which may be dead or waiting for this one."""
    mistake = isinstance(error, UsageError)
    if not mistake:
        traceback.print_exception(error)
    say(f"error: {error if mistake else 'this process or another failed; run the command again'}")
    os._exit(2 if mistake else 1)


@contextlib.contextmanager
def _only_results_on_stdout() -> Iterator[None]:
    """gloo greets each of its connections on standard output, which would spoil ``--json``."""
    import jax

    if jax.process_count() == 1:
        yield
        return
    sys.stdout.flush()
    with open(os.dup(1), "w") as real, open(os.devnull, "w") as nowhere:
        os.dup2(nowhere.fileno(), 1)
        with contextlib.redirect_stdout(nowhere if jax.process_index() else real):
            yield


def hardware(mesh: "Mesh") -> str:
    """A line that says which devices and which jax a measurement was taken on."""
    import jax

    device = mesh.devices.flat[0]
    sizes = ",".join(f"{name}={size}" for name, size in mesh.shape.items() if size > 1)
    kind = f"{os.cpu_count()} cores" if device.platform == "cpu" else device.device_kind
    text = f"measured on {device.platform.upper()} ({kind}), {sizes or 'one device'}"
    if emulated := cluster.current():
        text += (
            f", emulating {emulated.nodes} x {emulated.per_node} with {emulated.mbit:g} Mbit/s"
            f" for each {'node' if emulated.shared_uplink else 'device'}"
        )
    return f"{text}, jax {jax.__version__}"
