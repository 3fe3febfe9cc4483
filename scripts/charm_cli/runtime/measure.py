"""Measures a topology's rates on the live mesh, with every device busy at once."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import P
from jax.sharding import Mesh, NamedSharding
from jax.typing import DTypeLike

from charm_cli.runtime import timing
from charm_jax import Topology, shard_attention
from charm_jax._base import overlap
from charm_jax.cluster.topology import Grouping
from charm_jax.plans.plan import NOBODY, ppermute_pairs
from charm_jax.schedules.grid import Grid

ENOUGH_SECONDS = 0.1  # Sizes grow until a transfer takes this long, or reach their limit.
MANY_TRANSFERS = 64


def measure(mesh: Mesh, topology: Topology) -> Topology:
    """``topology`` with measured rates. It keeps those of any kind of link that the mesh lacks."""
    probe = _Probe(mesh)
    found: dict[str, Any] = probe.kernel()  # Fields of a Topology.
    order = Grouping(topology, mesh.shape["seq"]).order
    grid = Grid(tuple(order.tolist()), topology.group_size)
    slowest = None
    if grid.inside.size > 1:
        slowest = "inside_rate", grid.inside.rotation(1)
        found["inside_rate"], found["inside_latency"] = probe.link(slowest[1])
    if grid.between.size > 1:
        whole_group = np.where(grid.between.rank == 1, grid.between.rotation(1), NOBODY)
        one_device = np.where(grid.inside.rank == 0, whole_group, NOBODY)
        swap, (target,) = one_device.copy(), np.flatnonzero(one_device != NOBODY)
        swap[one_device[target]] = target
        rate, found["between_latency"] = probe.link(one_device)
        found["between_rate"], slowest = rate, ("between_rate", one_device)
        found["swap_slowdown"] = float(np.clip(rate / probe.link(swap)[0], 1, 2))
        slowdown = rate / probe.link(whole_group)[0]
        divisors = (n for n in range(1, grid.group_size + 1) if grid.group_size % n == 0)
        found["devices_per_uplink"] = min(divisors, key=lambda n: abs(np.log(n / slowdown)))
    if slowest is not None:
        launch = probe.launch(grid.whole.rotation(1))
        found["launch_seconds"] = max(topology.launch_seconds, launch)
        found["interference"] = probe.interference(slowest[1], found[slowest[0]])
    return replace(topology, **found)


class _Probe:
    """Microbenchmarks that run on every device of a mesh at once."""

    def __init__(self, mesh: Mesh) -> None:
        self.mesh, self.spec = mesh, P(mesh.axis_names)
        on_cpu = mesh.devices.flat[0].platform == "cpu"
        self.dtype = jnp.float32 if on_cpu else jnp.bfloat16
        self.tile = (1, 256, 8, 128) if on_cpu else (1, 8192, 16, 128)
        self.most_bytes = 2**23 if on_cpu else 2**29
        self.floor = self.seconds(lambda x: x + 1, self.bytes(4))  # The cost of any call at all.

    def noise(self, shape: tuple[int, ...], dtype: DTypeLike) -> jax.Array:
        """A random array whose shard on each device has ``shape``."""
        whole = (shape[0] * self.mesh.size, *shape[1:])
        return jax.jit(
            lambda: jax.random.normal(jax.random.key(0), whole, dtype),
            out_shardings=NamedSharding(self.mesh, self.spec),
        )()

    def bytes(self, size: int) -> jax.Array:
        whole, sharding = (max(size // 4, 1) * self.mesh.size,), NamedSharding(self.mesh, self.spec)
        return jax.make_array_from_callback(
            whole, sharding, lambda _: np.ones(sharding.shard_shape(whole), np.float32)
        )

    def seconds(self, function: Callable[..., object], *arguments: jax.Array) -> float:
        mapped = jax.shard_map(function, mesh=self.mesh, in_specs=self.spec, out_specs=self.spec)
        return timing.seconds_of(mapped, *arguments)

    def net(self, function: Callable[..., object], *arguments: jax.Array) -> float:
        """The seconds of a call, less the overhead that any call has."""
        seconds = self.seconds(function, *arguments)
        return max(seconds - self.floor, seconds / 10)

    @staticmethod
    def attend(x: jax.Array) -> jax.Array:
        return shard_attention(x, x, x, axis_name=())

    @staticmethod
    def send(x: jax.Array, route: np.ndarray) -> jax.Array:
        return overlap.permute_together([x], [ppermute_pairs(route)], "seq")[0]

    def kernel(self) -> dict[str, float]:
        x = self.noise(self.tile, self.dtype)
        forward = self.net(self.attend, x)
        both = self.net(lambda x: jax.vjp(self.attend, x)[1](x)[0], x)
        copy = self.net(lambda x: x + 1, self.bytes(self.most_bytes))
        flops = 4 * self.tile[1] * np.prod(self.tile, dtype=float)
        return {
            "forward_flops": flops / forward,
            "backward_flops": 2.5 * flops / max(both - forward, forward),
            "memory_rate": 2 * self.most_bytes / copy,
        }

    def link(self, route: np.ndarray) -> tuple[float, float]:
        """The bytes a second and the latency of a ``ppermute`` along ``route``."""

        def seconds(size: int) -> float:
            return self.net(lambda x: self.send(x, route), self.bytes(size))

        latency, size = seconds(4), 2**17
        while (elapsed := seconds(size)) < ENOUGH_SECONDS and size < self.most_bytes:
            size *= 8
        if size < self.most_bytes:  # The difference of two sizes leaves out any initial burst.
            return 2 * size / max(seconds(3 * size) - elapsed, elapsed), latency
        return size / max(elapsed - latency, elapsed / 2), latency

    def launch(self, route: np.ndarray) -> float:
        """What one more tiny transfer adds to a step."""

        def seconds(count: int) -> float:
            def send(x: jax.Array) -> list[jax.Array]:
                return overlap.permute_together(
                    jnp.split(x, count), [ppermute_pairs(route)] * count, "seq"
                )

            return self.seconds(send, self.bytes(4 * count))

        return (seconds(MANY_TRANSFERS) - seconds(1)) / (MANY_TRANSFERS - 1)

    def interference(self, route: np.ndarray, rate: float) -> float:
        """The share of the shorter that stays exposed when a kernel and a transfer overlap.

        It times a pair of about equal length, first apart and then together.
        """
        x = self.noise(self.tile, self.dtype)
        compute = self.net(self.attend, x)
        load = self.bytes(min(int(compute * rate), self.most_bytes))
        faster, slower = sorted((compute, self.net(lambda y: self.send(y, route), load)))
        both = self.net(lambda x, y: overlap.fence((self.attend(x), self.send(y, route))), x, load)
        return float(np.clip((both - slower) / faster, 0, 1))
