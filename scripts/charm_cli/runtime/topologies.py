"""Turns ``--topology`` into a `Topology`, for a mesh or for a bare number of devices."""

import math
import warnings
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from charm_cli._base import flags
from charm_cli._base.errors import UsageError, usage_errors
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


def is_measured(topology_flag: str | None) -> bool:
    """Whether to measure the topology: by default, only that of an emulated cluster."""
    return topology_flag == "measure" or (topology_flag is None and cluster.current() is not None)


def of_mesh(text: str | None, mesh: "Mesh", group_size: int | None = None) -> "Topology":
    """The topology of the mesh's ``seq`` axis, given ``text``, the value of ``--topology``.

    A group size, in ``text`` or in ``group_size``, regroups the devices and keeps the rates.
    """
    from charm_cli.runtime.measure import measure
    from charm_jax.cluster.topology import PRESETS, Topology

    shards, flag, measured = mesh.shape["seq"], "--group-size", is_measured(text)
    if text is not None and text.isdecimal():
        flag, group_size, text = "--topology", flags.numbers("--topology", text)[0], None
    if group_size and shards % group_size:
        divisors = ", ".join(str(n) for n in range(1, shards + 1) if shards % n == 0)
        raise UsageError(
            f"{flag} {group_size} does not divide the {shards} devices along seq;"
            f" choose from {divisors}"
        )
    if measured:
        found = measure(mesh, bare_groups_of(mesh))
    elif text is None:
        found = groups_of(mesh)
    elif text in PRESETS:  # The tensor axis takes its part of each of the preset's nodes.
        along_seq = max(PRESETS[text]["group_size"] // mesh.shape["tensor"], 1)
        found = Topology.preset(text, group_size=math.gcd(shards, along_seq))
    else:
        found = from_flag(text, shards)
    return replace(found, group_size=group_size, groups=None) if group_size else found


def from_flag(text: str, count: int) -> "Topology":
    """The topology that a group size, a preset or a file describes, for ``count`` devices.

    There may be fewer devices than a preset's node has.
    """
    from charm_jax.cluster.topology import PRESETS, Grouping, Topology

    with usage_errors():
        if text.isdecimal():
            found = Topology(int(text))
        elif text in PRESETS:
            found = Topology.preset(text, group_size=min(PRESETS[text]["group_size"], count))
        elif Path(text).exists():
            found = Topology.load(text)
        else:
            raise UsageError(
                f"--topology {text} is no file and no preset; give a TOML file, a group size,"
                f" or one of {', '.join(PRESETS)}"
            )
        Grouping(found, count)
    return found


def groups_of(mesh: "Mesh") -> "Topology":
    """The mesh's nodes, with the default rates of its devices."""
    from charm_jax import Topology

    if emulated := cluster.current():
        ranks = [device.process_index for device in mesh.devices[0, :, 0]]
        return Topology.from_nodes([rank // emulated.per_node for rank in ranks])
    found = Topology.from_mesh(mesh, "seq")
    return replace(found, group_size=devices.default_group_size(mesh) or found.group_size)


def bare_groups_of(mesh: "Mesh") -> "Topology":
    """`groups_of` without its warning of guessed rates, for callers that use no rates."""
    from charm_jax import PerformanceWarning

    with warnings.catch_warnings(action="ignore", category=PerformanceWarning):
        return groups_of(mesh)
