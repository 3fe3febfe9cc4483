"""How long transfers take on a topology's links."""

from collections.abc import Iterable

import numpy as np

from charm_jax.cluster.topology import Grouping
from charm_jax.plans.plan import NOBODY

Traffic = Iterable[tuple[np.ndarray, int]]  # Each transfer's route, and the bytes of each sender.


class Links:
    """The links of a cluster, and the time that a set of transfers takes on them.

    There are three kinds, each counted once in each direction: a device's link into its group, an
    uplink out of a group, and a PCIe bus that neighbours share.

    A *load* is an array of the bytes on every link. The slices ``inside``, ``between`` and
    ``buses`` pick each kind from it. A last one, ``swaps``, has the bytes that each device
    exchanges both ways with a device of another group, for transports on which the two directions
    take turns.
    """

    def __init__(self, placement: Grouping) -> None:
        self.topology = topology = placement.topology
        self.devices = devices = placement.devices
        self.group = placement.sharing(topology.group_size)
        self.uplink = placement.sharing(topology.devices_per_uplink)
        self.bus = placement.sharing(topology.devices_per_bus)
        self.has_buses, self.has_swaps = topology.devices_per_bus > 1, topology.swap_slowdown > 1
        edges = np.cumsum([0, 2, 2, 2 * self.has_buses, self.has_swaps]) * devices
        self.inside, self.between, self.buses, self.swaps = map(slice, edges, edges[1:])
        self._unit_loads: dict[bytes, np.ndarray] = {}

    def load(self, traffic: Traffic) -> np.ndarray:
        """The bytes that these transfers put on every link."""
        total = np.zeros(self.swaps.stop)
        for sender, size in traffic:
            key = sender.tobytes()
            if key not in self._unit_loads:
                self._unit_loads[key] = self._unit_load(sender)
            total += self._unit_loads[key] * float(size)
        return total

    def seconds(self, load: np.ndarray) -> tuple[float, float]:
        """How long the busiest link inside groups takes, and how long the busiest between them."""
        topology = self.topology
        inside = load[self.inside].max() / topology.inside_rate
        if self.has_buses:
            bus_rate = topology.bus_rate or topology.inside_rate
            inside = max(inside, load[self.buses].max() / bus_rate)
        between = load[self.between].max() / topology.between_rate
        if self.has_swaps:
            swapped = load[self.swaps].max() * topology.swap_slowdown
            between = max(between, swapped / topology.between_rate)
        return (
            float(inside and inside + topology.inside_latency),
            float(between and between + topology.between_latency),
        )

    def _unit_load(self, sender: np.ndarray) -> np.ndarray:
        """The load of one byte from each sender of a route."""
        devices = np.arange(self.devices)
        targets = devices[(sender != NOBODY) & (sender != devices)]
        sources = sender[targets]
        leaves = self.group[sources] != self.group[targets]
        tiers = [(devices, ~leaves), (self.uplink, leaves)]
        if self.has_buses:
            tiers.append((self.bus, self.bus[sources] != self.bus[targets]))
        counts = [
            np.bincount(link[ends[crossing]], minlength=self.devices)
            for link, crossing in tiers
            for ends in (sources, targets)
        ]
        if self.has_swaps:
            swapping = targets[leaves & (sender[sources] == targets)]
            counts.append(np.bincount(swapping, minlength=self.devices))
        return np.concatenate(counts).astype(np.int16)
