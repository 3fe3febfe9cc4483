"""Attention over a sharded sequence that keeps the slow links between nodes nearly idle."""

from charm_jax import flax, masks
from charm_jax._base.performance import PerformanceWarning
from charm_jax.attention.api import dot_product_attention, shard_attention
from charm_jax.cluster.topology import Topology
from charm_jax.executor.vjp import CHECKPOINT_NAMES
from charm_jax.inspection import compile_for, explain
from charm_jax.layouts import positions
from charm_jax.linear.api import linear_attention
from charm_jax.planner.choose import Estimate
from charm_jax.planner.estimate import estimate
from charm_jax.schedules import Schedule
from charm_jax.sequence import merge_attention, shift, write_cache
from charm_jax.sharding.reorder import from_layout, to_layout

__all__ = [
    "CHECKPOINT_NAMES",
    "Estimate",
    "PerformanceWarning",
    "Schedule",
    "Topology",
    "compile_for",
    "dot_product_attention",
    "estimate",
    "explain",
    "flax",
    "from_layout",
    "linear_attention",
    "masks",
    "merge_attention",
    "positions",
    "shard_attention",
    "shift",
    "to_layout",
    "write_cache",
]
