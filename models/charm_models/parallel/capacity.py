"""How much memory a mesh's devices may use: their own, and their host's."""

import os
from typing import NamedTuple

import jax
from jax.sharding import Mesh

from charm_jax._base.xla_flags import DEFAULT_PINNED_GIB, PINNED_LIMIT
from charm_jax.cluster import chips

GIB = 2**30
HOST_SHARE = 0.85  # Of a host's memory. The rest is for the system, the data and checkpoints.
USUAL_HOST_BYTES = 256 * GIB  # For each GPU that is only compiled for, as in a DGX H100.
USUAL_NODE = 8


class Memory(NamedTuple):
    """Bytes for one device: on it, and on its host."""

    device: int
    host: int

    def fits(self, available: "Memory") -> bool:
        return self.device <= available.device and self.host <= available.host


def capacity(mesh: Mesh) -> Memory | None:
    """What JAX may allocate for each device. None if that is not known, as for a CPU, whose
    devices share the machine's memory with everything else.

    Measured sizes are rounded, so that the processes of a run on like hosts agree.
    """
    chip = chips.describe(mesh.devices.flat[0])
    if chip.platform == "cpu":
        return None
    here = next((each for each in jax.local_devices() if each in mesh.local_devices), None)
    if limit := ((here and here.memory_stats()) or {}).get("bytes_limit"):
        device = limit - limit % (GIB // 4)
    elif chip.memory:
        device = int(_memory_fraction() * chip.memory)
    else:
        return None
    if here is None:
        return Memory(device, int(HOST_SHARE * USUAL_HOST_BYTES))
    host = _share_of_host(mesh)
    return Memory(device, min(host, pinned_limit()) if chip.is_gpu else host)


def pinned_limit() -> int:
    given = os.environ.get(PINNED_LIMIT, "")
    return GIB * (int(given) if given.isdecimal() else DEFAULT_PINNED_GIB)


def _memory_fraction() -> float:
    given = map(os.environ.get, ("XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION"))
    return float(next(filter(None, given), chips.JAX_MEMORY_SHARE))


def _share_of_host(mesh: Mesh) -> int:
    # A process can't see whether others share its host, so it takes them to fill a node.
    sharing = max(len(mesh.local_devices), min(mesh.size, USUAL_NODE))
    share = HOST_SHARE * os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / sharing
    return int(share // GIB) * GIB
