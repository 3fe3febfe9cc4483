"""A cluster as the planner sees it: which devices share fast links, and how fast things are."""

import dataclasses
import math
import os
import re
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from typing import Any

import numpy as np
from jax.sharding import Mesh

from charm_jax._base import performance
from charm_jax._base.checks import positive_number, whole_number
from charm_jax._base.overlap import AxisName, axis_tuple
from charm_jax.cluster import chips, topology_file

MOST_DEVICES = 4096

_BLACKWELL = {
    "inside_rate": 730e9,
    "forward_flops": 1290e12,
    "backward_flops": 740e12,
    "memory_rate": 6.4e12,
    "memory_limit": 45e9,
}
# Each differs from the defaults, which describe an H100 cluster. docs/planner.md gives the sources.
PRESETS: dict[str, dict[str, Any]] = {
    "h100": {"group_size": 8},
    "h100-paper": {
        "group_size": 8,
        "between_rate": 25.1e9,
        "between_latency": 0.0,
        "forward_flops": 276e12,
        "backward_flops": 293e12,
        "memory_rate": 1.94e12,
        "launch_seconds": 34e-6,
    },
    "h200": {"group_size": 8, "memory_rate": 3.9e12, "memory_limit": 35e9},
    "a100": {
        "group_size": 8,
        "inside_rate": 243e9,
        "between_rate": 21e9,
        "forward_flops": 188e12,
        "backward_flops": 163e12,
        "memory_rate": 1.6e12,
    },
    "b200": _BLACKWELL | {"group_size": 8},
    "gb200": _BLACKWELL | {"group_size": 72},
    "h20": {
        "group_size": 8,
        "devices_per_uplink": 2,
        "inside_rate": 297.2e9,
        "between_rate": 42.6e9,
        "forward_flops": 89e12,
        "backward_flops": 77e12,
        "memory_limit": 24e9,
    },
    "l20": {
        "group_size": 4,
        "devices_per_uplink": 2,
        "devices_per_bus": 2,
        "inside_rate": 24.0e9,
        "bus_rate": 43e9,
        "between_rate": 14.7e9,
        "forward_flops": 72e12,
        "backward_flops": 62e12,
        "memory_rate": 0.7e12,
        "memory_limit": 12e9,
    },
}

# Assumed for a GPU that no preset describes: an L20's arithmetic, PCIe 3 and 25 Gbit/s Ethernet.
CAUTIOUS = {
    "inside_rate": 12e9,
    "between_rate": 3e9,
    "forward_flops": 72e12,
    "backward_flops": 62e12,
    "memory_rate": 0.7e12,
    "memory_limit": 4e9,
}
# Patterns of a GPU's name. Its compute capability would not do: cards of one generation come with
# NVLink or with PCIe alone.
_PRESET_OF = {
    r"(?!.*\b(PCIe|NVL)\b).*\bH100": "h100",
    r"(?!.*\bNVL\b).*\bG?H200": "h200",
    r"(?!.*\bPCIe\b).*\bA100": "a100",
    r".*\bB[23]00": "b200",
    r".*\bGB[23]00": "gb200",
    r".*\bH20": "h20",
    r".*\bL20": "l20",
}
_MEMORY_SHARE = 0.25  # Of a GPU's memory, for one call.


@dataclass(frozen=True)
class Topology:
    """A cluster's links and speeds, from which ``schedule="auto"`` chooses.

    A *group* is ``group_size`` consecutive devices of the sequence axis that share fast links,
    usually a node. An *uplink* is a slower link out of a group, such as a network card. Rates are
    effective, in bytes a second each way, and times are in seconds. A topology changes how fast
    attention runs, never what it gives.
    """

    group_size: int
    _: KW_ONLY
    inside_rate: float = 365.1e9  # Of each device's link into its group.
    between_rate: float = 42.5e9  # Of each uplink out of a group.
    inside_latency: float = 10e-6
    between_latency: float = 25e-6
    devices_per_uplink: int = 1
    swap_slowdown: float = 1.0  # Of two devices in different groups that send to each other.
    devices_per_bus: int = 1  # On PCIe: neighbours whose traffic to all others shares one link,
    bus_rate: float | None = None  # at this rate, or else at `inside_rate`.
    forward_flops: float = 595e12  # The kernel's rate on a large tile.
    backward_flops: float = 516e12
    memory_rate: float = 2.7e12
    launch_seconds: float = 10e-6
    interference: float = 0.17  # The share of overlapped time that is lost all the same.
    memory_limit: float = 20e9  # What schedule="auto" lets a call use, where any plan fits in it.
    groups: tuple[int, ...] | None = None  # Each device's group, where they aren't consecutive.

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            name, value = field.name, getattr(self, field.name)
            if field.type is int:
                value = whole_number(name, value, most=MOST_DEVICES)
            elif name == "groups":
                value = self._checked_groups()
            elif value is not None or name != "bus_rate":
                may_be_zero = name.endswith(("latency", "seconds", "interference"))
                value = positive_number(name, value, or_zero=may_be_zero)
            object.__setattr__(self, name, value)
        if self.interference > 1:
            raise ValueError(f"interference is {self.interference}; give a share from 0 to 1")
        if self.swap_slowdown < 1:
            raise ValueError(f"swap_slowdown is {self.swap_slowdown}; give a factor from 1")

    def _checked_groups(self) -> tuple[int, ...] | None:
        if self.groups is None:
            return None
        if not isinstance(self.groups, list | tuple | np.ndarray):
            raise ValueError(f"groups is {self.groups!r}; give a list with each device's group")
        groups = tuple(whole_number("each of groups", group, least=0) for group in self.groups)
        if set(Counter(groups).values()) != {self.group_size}:
            raise ValueError(
                f"groups is {groups}; name each group group_size={self.group_size} times"
            )
        return groups

    @classmethod
    def preset(cls, name: str, /, **overrides: Any) -> "Topology":
        """A cluster of that GPU, such as ``"a100"``, ``"h100"`` or ``"gb200"``, with any field
        overridden."""
        if not isinstance(name, str) or name not in PRESETS:
            raise ValueError(f"unknown preset {name!r}; use one of {', '.join(PRESETS)}")
        return cls._from_fields(PRESETS[name] | overrides)

    @classmethod
    def from_mesh(cls, mesh: Mesh, axis_name: AxisName = "seq") -> "Topology":
        """Groups the axis's devices by node. The rates are those of the GPU's preset, or slow ones
        if it has none."""
        if not isinstance(mesh, Mesh):
            raise ValueError("an abstract mesh has no devices to group; pass the mesh itself")
        names = axis_tuple(axis_name)
        if not names or not set(names) <= set(mesh.axis_names):
            raise ValueError(
                f"axis_name {axis_name!r} is not in the mesh; use one of {mesh.axis_names}"
            )
        axes = [mesh.axis_names.index(name) for name in names]
        line = np.moveaxis(_nodes(mesh), axes, range(len(axes)))
        line = line.reshape(math.prod(line.shape[: len(axes)]), -1)
        # Devices are together if they are in every copy of the axis.
        chip = chips.describe(mesh.devices.flat[0])
        return cls.from_nodes([tuple(row) for row in line.tolist()], chip.kind, chip.memory)

    @classmethod
    def from_nodes(
        cls, nodes: Sequence[Hashable], device_kind: str = "", memory: int | None = None
    ) -> "Topology":
        """The topology of an axis whose device i is on the node labelled ``nodes[i]``. Nodes of
        unequal size are cut into equal groups.

        ``memory`` is a device's, in bytes.
        """
        fields = _rates_of(device_kind, memory, linked=len(nodes) > 1)
        size = math.gcd(*Counter(nodes).values())
        # An L20's groups are NUMA domains, which JAX does not report.
        if _preset_of(device_kind) == "l20":
            size = math.gcd(size, fields["group_size"])
        seen: Counter[Hashable] = Counter()
        numbers: dict[Hashable, int] = {}
        groups = []
        for node in nodes:
            groups.append(numbers.setdefault((node, seen[node] // size), len(numbers)))
            seen[node] += 1
        scattered = None if groups == sorted(groups) else tuple(groups)
        return cls._from_fields(fields | {"group_size": size, "groups": scattered})

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Topology":
        """Reads a TOML file of fields, which may start from a ``preset``."""
        fields = topology_file.read(path)
        try:
            if "preset" in fields:
                return cls.preset(fields.pop("preset"), **fields)
            return cls._from_fields(fields)
        except ValueError as error:
            raise ValueError(f"{path}: {error}") from None

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the TOML file that `load` reads."""
        topology_file.write(path, dataclasses.asdict(self))

    @classmethod
    def _from_fields(cls, fields: dict[str, Any]) -> "Topology":
        names = [field.name for field in dataclasses.fields(cls)]
        if unknown := [name for name in fields if name not in names]:
            raise ValueError(f"unknown key {unknown[0]!r}; the keys are {', '.join(names)}")
        if "group_size" not in fields:
            raise ValueError("group_size is missing; give it, or a preset to start from")
        return cls(**fields)


@dataclass(frozen=True)
class Grouping:
    """Which group, uplink and bus each device of the sequence axis belongs to. Making one checks
    that the topology fits that many devices."""

    topology: Topology
    devices: int

    def __post_init__(self) -> None:
        size, groups = self.topology.group_size, self.topology.groups
        if self.devices % size:
            fits = [n for n in range(1, self.devices + 1) if self.devices % n == 0]
            raise ValueError(
                f"group_size {size} does not divide the {self.devices} devices of the sequence"
                f" axis; use a group_size among {fits}"
            )
        if groups is not None and len(groups) != self.devices:
            raise ValueError(
                f"the topology's groups name {len(groups)} devices and the axis has"
                f" {self.devices}; name one group for each"
            )

    @cached_property
    def order(self) -> np.ndarray:
        """The devices, group by group."""
        return np.argsort(self.topology.groups or [0] * self.devices, kind="stable")

    def sharing(self, neighbours: int) -> np.ndarray:
        """For each device, the number of the link that it uses, where each link is shared by that
        many ``neighbours`` of one group."""
        group, place = np.divmod(np.argsort(self.order), self.topology.group_size)
        return group * math.ceil(self.topology.group_size / neighbours) + place // neighbours


def _preset_of(kind: str) -> str | None:
    names = (name for form, name in _PRESET_OF.items() if re.match(rf"(?i){form}\b", kind))
    return None if "MIG" in kind.split() else next(names, None)


def _rates_of(kind: str, memory: int | None, linked: bool) -> dict[str, Any]:
    """The fields of a `Topology` for a kind of device. It warns of an unknown GPU if there are
    several, which is what ``linked`` says."""
    if kind in ("", "cpu") or kind.startswith("TPU"):
        return {}
    own = {"memory_limit": _MEMORY_SHARE * memory} if memory else {}
    if (name := _preset_of(kind)) is not None:
        # Only these three come with a single size of memory, which their presets assume.
        return PRESETS[name] | ({} if name in ("h100", "h20", "l20") else own)
    if linked:
        performance.warn(
            f"no preset describes {kind}, so attention is planned for slow links (PCIe, and"
            " 25 Gbit/s between nodes); measure yours with `charm-jax doctor --save-topology FILE`"
            " and pass topology=charm_jax.Topology.load(FILE)"
        )
    return CAUTIOUS | own


def _nodes(mesh: Mesh) -> np.ndarray:
    """A label of each device's node.

    GPUs that share fast links share a ``slice_index``, even with a process for each. Where that
    tells nothing, a process with several devices is taken to be a node, except in a GB200 rack,
    whose NVLink spans its hosts of 4.
    """
    devices = list(mesh.devices.flat)
    processes = [device.process_index for device in devices]
    slices = [getattr(device, "slice_index", 0) for device in devices]
    one_each = len(set(processes)) == len(devices) and devices[0].platform != "cpu"
    in_rack = _preset_of(devices[0].device_kind) == "gb200" and processes.count(processes[0]) <= 4
    by_slice = len(set(slices)) > 1 or one_each or in_rack
    return np.reshape(slices if by_slice else processes, mesh.devices.shape)


def checked_topology(topology: object) -> Topology:
    if not isinstance(topology, Topology):
        raise ValueError(
            f"topology is {topology!r}; give a charm_jax.Topology, such as Topology(group_size=8)"
            ' or Topology.preset("h100")'
        )
    return topology
