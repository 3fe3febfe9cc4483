"""A two-tier cluster on one Linux machine: a process for each device, and slow links between nodes.

The command runs again, once for each rank, inside throwaway namespaces. It needs no root. The
namespaces' first process holds a pipe from the command, and takes all the others with it when
that closes, however the command ends.
"""

import json
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from charm_cli._base.errors import UsageError

VARIABLE = "CHARM_JAX_CLUSTER"
SLOW_INTERFACE = "slow"
SCRATCH = Path("/run")  # The namespaces mount their own, which all the ranks see.
MOST_RANKS = 32  # Linux's default neighbour table fits no more.
_UNSHARE = ("unshare", "--map-root-user", "--net", "--mount", "--pid", "--fork", "--kill-child")


@dataclass(frozen=True)
class EmulatedCluster:
    """The cluster that ``--emulate`` describes, and which rank of it this process is.

    ``mbit`` is an uplink's rate. With ``shared_uplink`` a node has one, and otherwise each device.
    """

    nodes: int
    per_node: int
    shared_uplink: bool
    mbit: float
    rank: int = 0

    @property
    def ranks(self) -> int:
        return self.nodes * self.per_node

    @property
    def bytes_per_second(self) -> float:
        return self.mbit * 1e6 / 8

    @property
    def coordinator(self) -> str:
        return f"{self.address(0)}:29500"

    def address(self, rank: int) -> str:
        node, slot = divmod(rank, self.per_node)
        return f"10.77.{node}.{slot + 1}"

    def encode(self) -> str:
        return json.dumps(asdict(self))


def parse(shape: str, uplink: str, mbit: float) -> EmulatedCluster:
    match = re.fullmatch(r"(\d+)x(\d+)", shape)
    if not match or int(match[1]) < 2 or not 2 <= int(match[1]) * int(match[2]) <= MOST_RANKS:
        raise UsageError(
            f"--emulate {shape}: give NODESxDEVICES, as 2x4, with at least 2 nodes"
            f" and at most {MOST_RANKS} devices in all"
        )
    if uplink not in ("device", "node"):
        raise UsageError(f"--uplink {uplink} is unknown; choose device or node")
    if not 0.1 <= mbit <= 10_000:
        raise UsageError(f"--mbit {mbit} is out of range; give a rate from 0.1 to 10000")
    return EmulatedCluster(int(match[1]), int(match[2]), uplink == "node", mbit)


def current() -> EmulatedCluster | None:
    """The emulated cluster in which this process is a rank, or None outside one."""
    return EmulatedCluster(**json.loads(os.environ[VARIABLE])) if VARIABLE in os.environ else None


def slow_bytes() -> tuple[int, int]:
    """The bytes that this rank has received from other nodes and sent to them so far."""
    for line in Path("/proc/self/net/dev").read_text().splitlines():
        name, _, counters = line.partition(":")
        if name.strip() == SLOW_INTERFACE:
            return int(counters.split()[0]), int(counters.split()[8])
    raise RuntimeError("this process is no rank of an emulated cluster")


def missing() -> str | None:
    """What this machine lacks to emulate a cluster, with the fix; None if nothing."""
    if sys.platform != "linux":
        return f"Linux namespaces, and this is {sys.platform}; use a Linux machine"
    for tool, package in (("unshare", "util-linux"), ("ip", "iproute2"), ("tc", "iproute2")):
        if shutil.which(tool, path=_path()) is None:
            return f"the {tool} command; install {package}"
    trial = subprocess.run([*_UNSHARE, "true"], capture_output=True, text=True, check=False)
    if trial.returncode:
        return (
            f"user namespaces, which are unavailable here ({trial.stderr.strip()});"
            " allow unprivileged ones, or run the container with them enabled"
        )
    return None


def launch(cluster: EmulatedCluster, arguments: Sequence[str]) -> int:
    """Runs ``charm-jax ARGUMENTS`` on every rank, and gives the exit status."""
    if lack := missing():
        raise UsageError(f"--emulate needs {lack}")
    environment = {
        name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")
    }
    environment |= {VARIABLE: cluster.encode(), "JAX_PLATFORMS": "cpu", "PATH": _path()}
    environment["JAX_NUM_CPU_DEVICES"] = "1"
    command = [*_UNSHARE, sys.executable, "-m", "charm_cli.runtime.cluster_init", *arguments]
    # In its own session, Ctrl-C reaches only this process, which then closes the pipe.
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, env=environment, start_new_session=True
    ) as namespaces:
        return namespaces.wait()


def _path() -> str:
    return os.pathsep.join([os.environ.get("PATH", os.defpath), "/usr/sbin", "/sbin"])
