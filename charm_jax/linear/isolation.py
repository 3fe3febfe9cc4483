"""Keeps a NaN or an infinity in its own document.

A kernel separates documents by factors of zero inside matrix products, and zero times NaN is NaN.
So values that are not finite are replaced by zeros on the way in, and NaN is written on the way out
wherever they would have reached: in the outputs, the rest of the document for that head, and in the
gradients, the document up to the last such output.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from charm_jax._base.overlap import fence
from charm_jax._base.promotion import standard_promotion
from charm_jax.linear import passes
from charm_jax.linear.kernels.interface import Inputs
from charm_jax.linear.passes import Job
from charm_jax.linear.runs import Runs

Results = tuple[Array, Array]
NO_EVENT = -2  # Even, as is the code of a document's start.


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def recur(job: Job, inputs: Inputs, state: Array, starts: Array) -> Results:
    """`passes.recur`, where ``starts``, ``[B, T]``, marks each document's first token."""
    spoiled, state_spoiled = _spoiled(job.runs, inputs, state, starts)
    out, final = passes.recur(job, *_finite(inputs, state))
    return _with_nan(out, spoiled), _with_nan(final, state_spoiled)


def _forward(job: Job, inputs: Inputs, state: Array, starts: Array) -> tuple[Results, Any]:
    with standard_promotion():
        spoiled, state_spoiled = _spoiled(job.runs, inputs, state, starts)
        (out, final), pull_back = jax.vjp(
            functools.partial(passes.recur, job), *_finite(inputs, state)
        )
    results = _with_nan(out, spoiled), _with_nan(final, state_spoiled)
    return results, (pull_back, spoiled, starts)


@standard_promotion()
def _backward(
    job: Job, saved: tuple[Callable[..., Any], Array, Array], upstream: Results
) -> tuple[Inputs, Array, None]:
    pull_back, spoiled, starts = saved
    d_out, d_final = upstream
    with job.runs.bound():
        bad = spoiled | _is_bad(d_out) | _at(-1, _is_bad_state(d_final), spoiled)
        reached = _spread_back(job.runs, bad, starts)
        found, d_state = pull_back((_zeroed(d_out), _zeroed(d_final)))
    of_keys = reached.reshape(*found.key.shape[:3], -1).any(3)
    flags = Inputs(of_keys, of_keys, reached, reached, None if found.beta is None else reached)
    return jax.tree.map(_with_nan, found, flags), _with_nan(d_state, reached[:, 0]), None


recur.defvjp(_forward, _backward)


def _finite(inputs: Inputs, state: Array) -> tuple[Inputs, Array]:
    log_decay = jnp.where(inputs.log_decay < jnp.inf, inputs.log_decay, 0)
    return jax.tree.map(_zeroed, inputs)._replace(log_decay=log_decay), _zeroed(state)


def _spoiled(runs: Runs, inputs: Inputs, state: Array, starts: Array) -> tuple[Array, Array]:
    """Which outputs, ``[B, T, N]``, and which final states, ``[B, N]``, a bad value reaches."""
    query, key = (jnp.repeat(_is_bad(x), inputs.group, 2) for x in inputs[:2])
    bad = key | _is_bad(inputs.value) | ~(inputs.log_decay < jnp.inf).all(3)
    if inputs.beta is not None:
        bad |= _is_bad(inputs.beta)
    bad |= _at(0, _is_bad_state(state), bad)
    spoiled = _latest_event(runs, bad | starts[..., None], bad, reverse=False)[:, 1:]
    return spoiled | query, spoiled[:, -1]


def _spread_back(runs: Runs, bad: Array, starts: Array) -> Array:
    """Whether each token, or a later one of its document, is bad."""
    starts = starts[..., None]
    flipped = _latest_event(runs, (bad | starts)[:, ::-1], (bad & ~starts)[:, ::-1], reverse=True)
    return bad | flipped[:, :-1][:, ::-1]


def _latest_event(runs: Runs, events: Array, values: Array, reverse: bool) -> Array:
    """``[B, 1 + T, N]``: the value at the latest event, before a run and after each of its tokens.

    An event's code is twice its time plus its value, so the latest has the largest.
    """
    times = lax.broadcasted_iota(jnp.int32, events.shape, 1)
    codes = lax.cummax(jnp.where(events, 2 * times + values, NO_EVENT), 1)
    before = jnp.full_like(codes[:, :1], NO_EVENT)
    if runs.count > 1:
        place = runs.places(len(events) // runs.per_shard)[:, None]
        time = runs.count - 1 - place if reverse else place
        last = jnp.where(codes[:, -1] < 0, NO_EVENT, 2 * time + codes[:, -1] % 2)
        by_example = last.reshape(-1, runs.per_shard, last.shape[1])
        every = lax.all_gather(by_example, runs.names, axis=1, tiled=True)
        every = jnp.repeat(every, runs.per_shard, 0)
        before = jnp.where(every < 2 * time[..., None], every, NO_EVENT).max(1, keepdims=True)
    return jnp.concatenate([before, jnp.where(codes < 0, before, codes)], 1) % 2 == 1


def _at(token: int, flags: Array, like: Array) -> Array:
    """Puts ``[B, N]`` flags on one token."""
    return flags[:, None] & (jnp.arange(like.shape[1]) == token % like.shape[1])[:, None]


def _is_bad(x: Array) -> Array:
    """For each token and head."""
    return ~jnp.isfinite(x).all(tuple(range(3, x.ndim)))


def _is_bad_state(state: Array) -> Array:
    # A state is often a constant zero, which XLA would take seconds to search while it compiles.
    return ~jnp.isfinite(fence(state)).all((2, 3))


def _zeroed(x: Array) -> Array:
    return jnp.where(jnp.isfinite(x), x, 0)


def _with_nan(x: Array, flags: Array) -> Array:
    return jnp.where(lax.expand_dims(flags, range(flags.ndim, x.ndim)), jnp.nan, x)
