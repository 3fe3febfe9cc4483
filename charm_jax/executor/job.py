"""What one attention call hands to the executor."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

from jax import Array

from charm_jax.kernels.interface import Kernel, Rules
from charm_jax.kernels.table import Choice
from charm_jax.plans.plan import Plan
from charm_jax.plans.sizes import Sizes


class Operands(NamedTuple):
    """The differentiable inputs. T and S count a shard's tokens."""

    query: Array  # [B, T, N, H]
    key: Array  # [B, S, K, H]
    value: Array  # [B, S, K, V]
    bias: Array | None = None  # [B or 1, N or 1, T or 1, all the plan's keys or 1]
    slopes: Array | None = None  # float32 [N]
    sinks: Array | None = None  # float32 [N]
    scale: Array | None = None  # float32 []: a traced factor on that of the rules


class Context(NamedTuple):
    """The integer inputs."""

    mask: Array | None = None  # bool, shaped like a bias
    query_segments: Array | None = None  # [B, T]
    key_segments: Array | None = None  # [B, S]
    query_lengths: Array | None = None  # [B]
    key_lengths: Array | None = None  # [B]
    offset: Array | None = None  # [B]
    seeds: Array | None = None  # uint32 [2], for dropout
    head_noise: Array | None = None  # uint32 [B, N]: the first seed, keyed on batch and head


class Plans(Protocol):
    def forward(self) -> Plan: ...

    def backward(self) -> Plan: ...


@dataclass(frozen=True)
class Job:
    """The static inputs."""

    plans: Plans
    sizes: Sizes
    rules: Rules
    choice: Choice
    axis_name: tuple[str, ...]
    layout: str
    shards: int
    # Every device has all the queries and attends them to its own keys, as a plan of one device.
    decoding: bool = False
    vmapped: tuple[tuple[str, int], ...] = ()  # The axes, with their sizes, if `vmap` binds them.

    @property
    def kernel(self) -> Kernel:
        return self.choice.row.kernel
