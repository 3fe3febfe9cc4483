"""Starts the devices that ``bench`` and ``doctor`` run on: local, many processes, or emulated."""

import contextlib
import math
import os
import sys
import traceback
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Annotated

import typer

from charm_cli._base import flags
from charm_cli._base.output import Mistake
from charm_cli.runtime import cluster, devices

if TYPE_CHECKING:
    from jax.sharding import Mesh

    from charm_jax import Topology

TopologyFlag = Annotated[
    str | None,
    typer.Option(
        "--topology",
        help="A preset, a TOML file, a group size, or 'measure'. Default: read from the mesh.",
    ),
]


@dataclass(frozen=True)
class Where:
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
def started(where: Where, context: typer.Context, axis: str = "seq") -> Iterator["Mesh"]:
    """Gives the mesh, by default with every device on ``axis``."""
    sizes = devices.parse_mesh(where.mesh)
    count = math.prod(sizes.values()) if sizes else None
    if rank := cluster.current():
        devices.start(count, rank.coordinator, rank.ranks, rank.rank)
    elif where.emulate is not None:
        if where.slurm or any(
            x is not None for x in (where.coordinator, where.processes, where.process_id)
        ):
            raise Mistake("--emulate starts its own processes; drop the flags that join others")
        emulated = cluster.parse(
            where.emulate, where.uplink or "device", 40 if where.mbit is None else where.mbit
        )
        raise typer.Exit(cluster.launch(emulated, context.obj))
    elif where.uplink is not None or where.mbit is not None:
        raise Mistake("--uplink and --mbit describe an emulated cluster; add --emulate 2x4")
    else:
        devices.start(count, where.coordinator, where.processes, where.process_id, where.slurm)

    import jax

    sizes = sizes or {name: jax.device_count() if name == axis else 1 for name in devices.AXES}
    try:
        with only_results_on_stdout():
            yield devices.make_mesh(sizes)
    except Mistake:
        if jax.process_index():  # Every process finds the same mistake, and the first reports it.
            raise typer.Exit(0 if rank else 2) from None
        raise
    except Exception as error:
        if jax.process_count() == 1 or isinstance(error, typer.Exit):
            raise
        traceback.print_exc()
        os._exit(1)  # An orderly exit would wait minutes for the other processes.


@contextlib.contextmanager
def only_results_on_stdout() -> Iterator[None]:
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


def is_measured(topology_flag: str | None) -> bool:
    """An emulated cluster is measured by default, since no preset describes it."""
    return topology_flag == "measure" or (topology_flag is None and cluster.current() is not None)


def find_topology(text: str | None, mesh: "Mesh") -> "Topology":
    from charm_cli.runtime.measure import measure

    if is_measured(text):
        return measure(mesh, bare_groups_of(mesh))
    return groups_of(mesh) if text is None else flags.topology(text, mesh.shape["seq"])


def groups_of(mesh: "Mesh") -> "Topology":
    from charm_jax import Topology

    if emulated := cluster.current():
        ranks = [device.process_index for device in mesh.devices[0, :, 0]]
        return Topology.from_nodes([rank // emulated.per_node for rank in ranks])
    found = Topology.from_mesh(mesh, "seq")
    return replace(found, group_size=devices.default_group_size(mesh) or found.group_size)


def bare_groups_of(mesh: "Mesh") -> "Topology":
    """For uses in which the rates play no part, so that it is no matter if they are guessed."""
    from charm_jax import PerformanceWarning

    with warnings.catch_warnings(action="ignore", category=PerformanceWarning):
        return groups_of(mesh)


def hardware(mesh: "Mesh") -> str:
    """How and where figures were taken."""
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
