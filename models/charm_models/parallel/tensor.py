"""Tensor parallelism: which attention heads and MLP hidden units each device computes."""

from typing import Protocol

import numpy as np

from charm_models.parallel.parallelism import Parallelism

# The logical axes that are split over the mesh's ``tensor`` axis.
TENSOR_AXES = ("heads", "kv_heads", "hidden", "linear_heads", "linear_key_heads")


class ModelSizes(Protocol):
    """The sizes in a model's config that decide its sharding."""

    @property
    def width(self) -> int: ...
    @property
    def hidden(self) -> int: ...
    @property
    def heads(self) -> int: ...
    @property
    def kv_heads(self) -> int: ...
    @property
    def linear_heads(self) -> int: ...
    @property
    def linear_key_heads(self) -> int: ...


def local_size(config: ModelSizes, parallel: Parallelism, axis: str) -> int:
    """How many units of one of `TENSOR_AXES` one device computes."""
    table = uneven_split(config, parallel, axis)
    return getattr(config, axis) // parallel.size("tensor") if table is None else table.shape[1]


def splits_evenly(config: ModelSizes, parallel: Parallelism, axis: str) -> bool:
    """Whether ``tensor`` divides this axis. Heads must stay with the key head that they share."""
    units = {"heads": config.kv_heads, "kv_heads": config.kv_heads, "hidden": config.hidden}
    units |= dict.fromkeys(("linear_heads", "linear_key_heads"), config.linear_key_heads)
    devices = parallel.size("tensor")
    return devices > 1 and axis in units and units[axis] % devices == 0


def uneven_split(config: ModelSizes, parallel: Parallelism, axis: str) -> np.ndarray | None:
    """Assigns heads or hidden units to devices where ``tensor`` does not divide their number.

    Returns a ``[tensor, units]`` table of each device's indices, or None if no table is needed. An
    index past the end stands for a unit of zeros. A KV head is replicated on several devices, each
    with some of its query heads, when that is less work than padding with zeros.
    """
    devices = parallel.size("tensor")
    if devices == 1 or axis not in TENSOR_AXES:
        return None
    if splits_evenly(config, parallel, axis):
        return None
    if axis not in ("heads", "kv_heads"):
        units = config.hidden if axis == "hidden" else config.linear_key_heads
        padded = -(-units // devices) * devices
        return np.arange(padded * getattr(config, axis) // units).reshape(devices, -1)
    group = config.heads // config.kv_heads

    def key_slots(copies: int) -> int:
        return -(-config.kv_heads * copies // devices)

    divisors = (n for n in range(1, group + 1) if group % n == 0)
    copies = min(divisors, key=lambda n: key_slots(n) * (group // n + 2))
    slots = devices * key_slots(copies)
    table = np.arange(slots) // copies if axis == "kv_heads" else np.arange(slots * group // copies)
    return table.reshape(devices, -1)
