"""Turns every run's summary into the state that enters each run.

Gathering all the summaries on every device would send more bytes the more devices there are.
Instead an all-to-all gives each device a few heads of every run. It composes those in order, and a
second all-to-all returns the states to the runs' own devices.
"""

import jax.numpy as jnp
from jax import Array, lax

from charm_jax.linear.runs import Runs


def to_heads(x: Array, runs: Runs) -> Array:
    """From ``[B * per_shard, N, ...]``, all heads of this shard's runs, to
    ``[shards, per_shard, B * N / shards, ...]``, some heads of all runs."""
    rest = x.shape[2:]
    x = x.reshape(-1, runs.per_shard, *x.shape[1:]).swapaxes(0, 1)
    x = x.reshape(runs.per_shard, -1, *rest)
    x = jnp.pad(x, [(0, 0), (0, -x.shape[1] % runs.shards), (0, 0), (0, 0)])
    x = x.reshape(runs.per_shard, runs.shards, -1, *rest).swapaxes(0, 1)
    return lax.all_to_all(x, runs.names, 0, 0, tiled=True)


def to_runs(x: Array, runs: Runs) -> Array:
    """The way back. `own_heads` then drops the padding."""
    return lax.all_to_all(x, runs.names, 0, 0, tiled=True)


def own_heads(x: Array, runs: Runs, examples: int, heads: int) -> Array:
    """What `to_runs` gave, as ``[examples, heads, ...]``, where each run counts as an example."""
    rest, batch = x.shape[3:], examples // runs.per_shard
    x = x.swapaxes(0, 1).reshape(runs.per_shard, -1, *rest)[:, : batch * heads]
    return x.reshape(-1, batch, heads, *rest).swapaxes(0, 1).reshape(examples, heads, *rest)


def entering_states(summaries: Array, value_size: int, runs: Runs, reverse: bool = False) -> Array:
    """The state that the earlier runs leave to each run, or with ``reverse`` the later ones.

    A summary is ``U`` and ``M`` side by side, as `to_heads` gave them. The runs are composed by
    doubling, which takes a few launches where a loop over them would take a few for each.
    """
    x = runs.in_order(summaries)
    x = x[::-1] if reverse else x
    x = jnp.concatenate([jnp.zeros_like(x[:1]), x[:-1]])
    is_state = jnp.arange(x.shape[-1]) < value_size
    span = 1
    while span < runs.count - 1:
        earlier, later = x[:-span], x[span:]
        joined = transition(later[..., value_size:], earlier) + jnp.where(is_state, later, 0)
        x, span = jnp.concatenate([x[:span], joined]), 2 * span
    states = x[..., :value_size]
    return runs.by_shard(states[::-1] if reverse else states)


def transition(matrix: Array, state: Array) -> Array:
    """``M S``. Without the delta rule ``M`` is diagonal, and is kept as one column."""
    if matrix.shape[-1] == 1:
        return matrix * state
    return jnp.matmul(matrix, state, precision="highest")
