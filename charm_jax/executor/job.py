"""What one attention call hands to the executor: arrays with gradients, arrays without, and the
rest."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

import jax.numpy as jnp
from jax import Array

from charm_jax.cluster import exposure
from charm_jax.cluster.chips import Chip
from charm_jax.kernels.interface import Kernel, KernelConfig
from charm_jax.kernels.table import KernelChoice
from charm_jax.masks import Bias, Mask
from charm_jax.masks.library import lengths
from charm_jax.masks.operations import HIGHEST
from charm_jax.masks.terms import KEY_POSITION, QUERY_POSITION
from charm_jax.plans.plan import Plan, Side
from charm_jax.plans.sizes import Sizes


class Operands(NamedTuple):
    """The differentiable inputs. T and S count a shard's tokens."""

    query: Array  # [B, T, N, H]
    key: Array  # [B, S, K, H]
    value: Array  # [B, S, K, V]
    bias: Array | None = None  # [B or 1, N or 1, T or 1, all the plan's keys or 1]
    slopes: Array | None = None  # float32 [N]
    sinks: Array | None = None  # float32 [N]
    scale: Array | None = None  # float32 []: a traced factor on that of the config
    bias_function: Bias | None = None


class Context(NamedTuple):
    """The inputs that have no gradient."""

    visibility: Mask  # causal, window, segments, lengths and the caller's rule, joined
    mask: Array | None = None  # bool, shaped like a bias
    offset: Array | None = None  # [B]: the position of query 0
    seeds: Array | None = None  # uint32 [2], for dropout
    head_noise: Array | None = None  # uint32 [B, N]: the first seed, keyed on batch and head
    heads: Array | None = None  # int32 [N]: their global numbers, for a bias function

    def within(self, queries: Array | None, keys: Array | None) -> "Context":
        """Hides all but the first so many tokens of each side: int32 ``[B]``."""
        mask = self.visibility
        if queries is not None:
            if self.offset is not None:
                queries = jnp.minimum(queries, HIGHEST - jnp.maximum(self.offset, 0)) + self.offset
            mask &= lengths(QUERY_POSITION, queries)
        return self._replace(
            visibility=mask if keys is None else mask & lengths(KEY_POSITION, keys)
        )


class Plans(Protocol):
    def forward(self) -> Plan: ...

    def backward(self) -> Plan: ...


@dataclass(frozen=True)
class Job:
    """What is fixed at trace time. It is hashable, as the custom VJP's static argument."""

    plans: Plans
    sizes: Sizes  # of one shard
    config: KernelConfig
    choice: KernelChoice
    chip: Chip
    axis_name: tuple[str, ...]  # the mesh axes that shard the sequence
    layout: str
    shards: int
    # The side that every device has whole. Its own shard of the other side makes one tile with it,
    # which runs as a plan of one device.
    replicated: Side | None = None
    vmapped: tuple[tuple[str, int], ...] = ()  # The axes, with their sizes, if `vmap` binds them.
    query_offset: int | None = None  # None if it is known only when the call runs.

    @property
    def kernel(self) -> Kernel:
        return self.choice.entry.kernel

    @property
    def decoding(self) -> bool:
        """Whether every device has all the queries, so that its output is only a partial one."""
        return self.replicated is Side.QUERY

    def length(self, side: Side) -> int:
        """The tokens of one side, over all the shards."""
        return self.sizes.tokens(side) * (1 if side is self.replicated else self.shards)

    def why_exposed(self, plan: Plan) -> str | None:
        """Why this set-up won't hide the plan's transfers behind its tiles, with the fix."""
        return exposure.why_exposed(self.chip, 0 if self.vmapped else plan.most_overlapped_routes)
