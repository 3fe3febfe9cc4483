"""The recurrence over all runs, from a kernel's stages and the exchange between them.

Every array here is folded (see `Runs`), and a state is ``[B * per_shard, N, H, V]``.
"""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from charm_jax._base.overlap import fence
from charm_jax._base.promotion import standard_promotion
from charm_jax.linear import exchange
from charm_jax.linear.kernels.interface import BackwardKernel, Inputs, Kernel
from charm_jax.linear.runs import Runs


@dataclass(frozen=True)
class Job:
    kernel: Kernel
    runs: Runs
    scale: float


class Exchanged(NamedTuple):
    """What the backward pass needs of the forward pass's exchange."""

    entering: Array  # The state before each of this shard's runs.
    matrices: Array | None  # Each run's M, as `exchange.to_heads` gave it. None with one run.


def recur(job: Job, inputs: Inputs, state: Array) -> tuple[Array, Array]:
    """The outputs, and the state after each run. ``state`` is added to what enters each run."""
    own_backward = isinstance(job.kernel, BackwardKernel)
    return (_with_own_backward if own_backward else _results)(job, inputs, state)


def _results(job: Job, inputs: Inputs, state: Array) -> tuple[Array, Array]:
    return _forward(job, inputs, state)[0]


@jax.named_scope("linear_attention_forward")
@standard_promotion()
def _forward(job: Job, inputs: Inputs, state: Array) -> tuple[tuple[Array, Array], Exchanged]:
    """Everything is linear in the state that enters a run. So a run is scanned once, before that
    state is known, with the identity matrix as further columns of its state. Those columns end as
    ``M``, and their outputs are the queries with which each token reads the entering state."""
    kernel, runs = job.kernel, job.runs
    examples, heads, size, value_size = state.shape
    if runs.count == 1:
        chunks, final = kernel.scan(inputs, state)
        out = kernel.outputs(chunks, 0, value_size, job.scale)
        return (out, final), Exchanged(state, None)

    if inputs.beta is None:  # M is only the run's decay.
        chunks, summary = kernel.scan(inputs, state)
        decay = jnp.exp(inputs.log_decay.sum(1))[..., None]
        summary = jnp.concatenate([summary, jnp.broadcast_to(decay, (*state.shape[:3], 1))], 3)
    else:
        identity = jnp.broadcast_to(jnp.eye(size, dtype=state.dtype), (*state.shape[:3], size))
        chunks, summary = kernel.scan(inputs, jnp.concatenate([state, identity], 3))

    # Each all-to-all flies behind the outputs of one group of columns.
    chunks, summary = fence((chunks, summary))
    chunks, arrived, out = fence(
        (chunks, exchange.to_heads(summary, runs), kernel.outputs(chunks, 0, value_size, job.scale))
    )
    chunks, leaving = fence((chunks, exchange.entering_states(arrived, value_size, runs)))
    if inputs.beta is None:
        queries = _decayed_queries(inputs, job.scale)
    else:
        queries = kernel.outputs(chunks, value_size, size, job.scale)
    returned, queries = fence((exchange.to_runs(leaving, runs), queries))

    entering = exchange.own_heads(returned, runs, examples, heads)
    dtype = queries.dtype if queries.dtype == jnp.bfloat16 else state.dtype
    read = jnp.einsum("btnh,bnhv->btnv", queries.astype(dtype), entering.astype(dtype))
    final = summary[..., :value_size] + exchange.transition(summary[..., value_size:], entering)
    out = (out.astype(state.dtype) + read).astype(out.dtype)
    return (out, final), Exchanged(state + entering, arrived[..., value_size:])


def _decayed_queries(inputs: Inputs, scale: float) -> Array:
    query = jnp.repeat(inputs.query, inputs.group, 2)
    return (scale * query * jnp.exp(jnp.cumsum(inputs.log_decay, 1))).astype(query.dtype)


def _saving(
    job: Job, inputs: Inputs, state: Array
) -> tuple[tuple[Array, Array], tuple[Inputs, Exchanged]]:
    results, exchanged = _forward(job, inputs, state)
    return results, (inputs, exchanged)


@jax.named_scope("linear_attention_backward")
@standard_promotion()
def _backward(
    job: Job, saved: tuple[Inputs, Exchanged], upstream: tuple[Array, Array]
) -> tuple[Inputs, Array]:
    """A run maps the state's gradient affinely too, by ``Mᵀ``, so the same exchange serves in
    reverse. Its all-to-alls fly behind the two stages that need only the forward states."""
    kernel, runs = job.kernel, job.runs
    assert isinstance(kernel, BackwardKernel)
    (inputs, (entering, matrices)), (d_out, d_final) = saved, upstream
    # Without the fence, XLA would keep the forward pass's arrays and not recompute them.
    prepared = kernel.prepare_backward(*fence((inputs, d_out)), job.scale)
    if matrices is None:
        chunks, _ = kernel.rescan(prepared, entering)
        so_far = kernel.output_gradients(prepared, chunks, job.scale)
    else:
        with runs.bound():
            _, own = kernel.scan_backward(prepared, d_final, keep=False)
            own, entering = fence((own, entering))
            arrived, (chunks, _) = fence(
                (exchange.to_heads(own, runs), kernel.rescan(prepared, entering))
            )
            summaries = jnp.concatenate([arrived, matrices.swapaxes(-1, -2)], -1)
            leaving = exchange.entering_states(summaries, own.shape[3], runs, reverse=True)
            chunks, leaving = fence((chunks, leaving))
            returned, so_far = fence(
                (
                    exchange.to_runs(leaving, runs),
                    kernel.output_gradients(prepared, chunks, job.scale),
                )
            )
        d_final += exchange.own_heads(returned, runs, *own.shape[:2])
    d_chunks, d_state = kernel.scan_backward(prepared, d_final, keep=True)
    return kernel.gradients(prepared, chunks, d_chunks, so_far), d_state


_with_own_backward = jax.custom_vjp(_results, nondiff_argnums=(0,))
_with_own_backward.defvjp(_saving, _backward)
