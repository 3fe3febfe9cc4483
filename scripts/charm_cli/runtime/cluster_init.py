"""The first process inside an emulated cluster's namespaces: wires it up and runs its ranks."""

import os
import shlex
import subprocess
import sys
import threading
from collections.abc import Iterator
from dataclasses import replace

from charm_cli.runtime import cluster as clusters
from charm_cli.runtime.cluster import SCRATCH, SLOW_INTERFACE, EmulatedCluster

TCP_SETTINGS = {
    "tcp_congestion_control": "reno",
    "tcp_slow_start_after_idle": "0",
    # With a large window, gloo's control messages queue behind bulk data and slow the baseline.
    "tcp_rmem": "4096 65536 65536",
}


def wiring(cluster: EmulatedCluster) -> Iterator[str]:
    """Commands that give each node a fast bridge, and a bridge to the core behind slow links."""

    def bridge(name: str) -> Iterator[str]:
        yield f"ip link add {name} up type bridge"

    def cable(name: str, on: str, peer: str) -> Iterator[str]:
        yield f"ip link add {name} mtu 9000 master {on} up type veth peer mtu 9000 name {peer}"

    yield f"mount -t tmpfs none {SCRATCH}"
    yield from bridge("core")
    for node in range(cluster.nodes):
        yield from bridge(f"near{node}")
        yield from bridge(f"far{node}")
        yield from cable(f"up{node}", f"far{node}", f"down{node}")
        yield f"ip link set down{node} master core up"
        if cluster.shared_uplink:
            yield from _limit(cluster, "tc", f"up{node}")
            yield from _limit(cluster, "tc", f"down{node}")
    for rank in range(cluster.ranks):
        host, node = _host(rank), rank // cluster.per_node
        yield f"ip netns add {host}"
        yield f"ip -n {host} link set lo up"
        # The longer prefix wins, so a node's own addresses are reached on the fast interface.
        for interface, tier, prefix in (("fast", "near", 24), (SLOW_INTERFACE, "far", 16)):
            yield from cable(f"{interface}{rank}", f"{tier}{node}", f"{interface} netns {host}")
            yield f"ip -n {host} address add {cluster.address(rank)}/{prefix} dev {interface}"
            yield f"ip -n {host} link set {interface} up"
        for name, value in TCP_SETTINGS.items():
            yield f"ip netns exec {host} sh -c 'echo {value} >/proc/sys/net/ipv4/{name}'"
        if not cluster.shared_uplink:
            yield from _limit(cluster, f"tc -n {host}", SLOW_INTERFACE)
            yield from _limit(cluster, "tc", f"{SLOW_INTERFACE}{rank}")


def _limit(cluster: EmulatedCluster, tc: str, interface: str) -> Iterator[str]:
    """A token bucket whose queue lets bare ACKs go first. Larger packets must keep their order."""
    on = f"dev {interface}"
    yield f"{tc} qdisc add {on} root handle 1: tbf rate {cluster.mbit}mbit burst 32kb limit 8mb"
    yield f"{tc} qdisc add {on} parent 1:1 handle 2: htb default 2"
    for priority in (1, 2):
        unlimited = "rate 100gbit burst 1mb cburst 1mb quantum 60000"
        yield f"{tc} class add {on} parent 2: classid 2:{priority} htb {unlimited} prio {priority}"
    under_64_bytes = "match u16 0 0xffc0 at 2"
    yield f"{tc} filter add {on} parent 2: protocol ip u32 {under_64_bytes} flowid 2:1"


def _host(rank: int) -> str:
    return f"rank{rank}"


def _build(cluster: EmulatedCluster) -> None:
    def run(command: str) -> None:
        result = subprocess.run(shlex.split(command), capture_output=True, text=True, check=False)
        if result.returncode:
            reason = " ".join(result.stderr.split())
            print(
                f"error: --emulate could not run `{command}` ({reason}); it needs a kernel with"
                " veth, bridge, tbf, htb and u32",
                file=sys.stderr,
            )
            sys.exit(2)

    for command in wiring(cluster):
        run(command)
    # gloo listens on the address that its host name resolves to.
    names = [f"{cluster.address(rank)} {_host(rank)}\n" for rank in range(cluster.ranks)]
    (SCRATCH / "hosts").write_text("".join(["127.0.0.1 localhost\n", *names]))
    run(f"mount --bind {SCRATCH}/hosts /etc/hosts")


def _start(cluster: EmulatedCluster, arguments: list[str]) -> subprocess.Popen[bytes]:
    host = _host(cluster.rank)
    program = (
        f"import socket; socket.sethostname({host!r}); from charm_cli.main import main; main()"
    )
    on_host = ["ip", "netns", "exec", host, "unshare", "--uts"]
    return subprocess.Popen(
        [*on_host, sys.executable, "-c", program, *arguments],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL if cluster.rank else None,
        env=os.environ | {clusters.VARIABLE: cluster.encode()},
    )


def main() -> None:
    def end_with_the_command() -> None:
        os.read(0, 1)
        os._exit(130)

    cluster = clusters.current()
    if cluster is None or os.getpid() != 1:  # Anywhere else, this would rewire the real machine.
        sys.exit("this is a part of charm-jax --emulate; use that flag")
    threading.Thread(target=end_with_the_command, daemon=True).start()
    _build(cluster)
    started = [_start(replace(cluster, rank=rank), sys.argv[1:]) for rank in range(cluster.ranks)]
    running = {rank.pid for rank in started}
    while running:
        pid, status = os.wait()
        if pid in running and status:
            os._exit(max(os.waitstatus_to_exitcode(status), 1))
        running.discard(pid)


if __name__ == "__main__":
    main()
