"""Attention on local shards: chooses the plan and kernel, and runs them."""

import functools
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
from jax import Array, lax

from charm_jax._base import compat, marker, overlap, performance
from charm_jax._base.promotion import standard_promotion, wide
from charm_jax.attention import rebalance
from charm_jax.attention.arguments import StaticArguments
from charm_jax.cluster.chips import Chip
from charm_jax.cluster.topology import Topology
from charm_jax.executor import tokens
from charm_jax.executor.job import Context, Job, Operands
from charm_jax.executor.vjp import attend
from charm_jax.kernels import dropout, table
from charm_jax.kernels.interface import (
    Partial,
    TileArrays,
    Tokens,
    finite_base,
    normalised,
    per_token,
)
from charm_jax.masks.static_mask import NOTHING_HIDDEN, static_masks
from charm_jax.planner.choose import after_rebalancing, choose
from charm_jax.planner.plans import CallPlans
from charm_jax.planner.problem import Problem
from charm_jax.planner.replicated import Replicated
from charm_jax.plans.plan import Side
from charm_jax.schedules import Schedule
from charm_jax.sharding.meshes import Axes

Outputs = tuple[Array, Array | None]


@dataclass(frozen=True)
class Placement:
    """Where a call runs: on which mesh axes, links and kind of chip."""

    axes: Axes
    topology: Topology
    chip: Chip
    replicated: Replicated | None  # None where both sides are sharded, and a schedule runs.
    gathers: tuple[str, ...] = ()  # The all-gathers that were needed before the call, in words.

    @property
    def whole_side(self) -> Side | None:
        """The side that every device has all of."""
        return None if self.replicated is None else self.replicated.side


@dataclass(frozen=True)
class CallRecord:
    """What `explain` learns of a call."""

    problem: Problem
    plans: CallPlans
    job: Job
    placement: Placement
    dtype: str

    def __repr__(self) -> str:
        return f"{self.plans.schedule} on {self.job.choice.entry.name}"


@functools.partial(jax.jit, static_argnums=(2, 3))
@standard_promotion()
def attend_shards(
    operands: Operands, context: Context, static: StaticArguments, placement: Placement
) -> Outputs:
    """``(out [B, T, N, V], residual [B, T, N] if asked for)``."""
    sharded = placement.axes.seq and not placement.replicated
    devices = lax.axis_size(placement.axes.seq) if sharded else 1
    problem = problem_of(operands, context, static, devices)
    plans = _plans(problem, static.schedule, placement)
    if plans.schedule.rebalance:
        context = rebalance.hiding_padding(operands, context, plans.problem.devices)
    job = _job(plans, operands, context, static, placement)
    context = _with_coordinates(context, operands, placement.axes, static.broadcast_dropout)
    # Replicated inputs become varying out here, so that their gradients are summed.
    axes = compat.varying_axes((operands, context))
    if overlap.is_mesh_axis(job.axis_name):
        axes |= set(job.axis_name)
    if job.replicated is Side.KEY:
        operands = _summed_wide(operands, ("key", "value"), axes)
    elif job.replicated is Side.QUERY:
        operands = _summed_wide(operands, ("query",), axes)
    operands, context = compat.vary((operands, context), axes)

    queries = operands.query.shape[1]
    if plans.schedule.rebalance:
        operands, context = rebalance.to_balanced(operands, context, job)
    found = (_decode if job.decoding else _attend)(job, operands, context)
    out = found.out
    outputs = [out, found.residual.swapaxes(1, 2)] if static.return_residual else [out]
    if plans.schedule.rebalance:
        outputs = rebalance.from_balanced(outputs, queries, job)
    outputs = marker.mark(outputs, CallRecord(problem, plans, job, placement, out.dtype.name))
    return outputs[0], outputs[1] if static.return_residual else None


def problem_of(
    operands: Operands, context: Context, static: StaticArguments, devices: int
) -> Problem:
    """What the planner knows of a call in which each of the ``devices`` holds these arrays."""
    (query, key, value), mask = operands[:3], context.visibility
    return Problem(
        devices,
        query.shape[0],
        query.shape[1],
        key.shape[1],
        query.shape[2],
        key.shape[2],
        query.shape[3],
        value.shape[3],
        query.dtype.itemsize,
        static.layout,
        *static_masks(mask.rule, static.offset),
        segmented=mask.rule.separates_documents,
        mask_bytes=(_bytes_a_token(mask.query_data), _bytes_a_token(mask.key_data)),
    )


def _plans(problem: Problem, schedule: Schedule | None, placement: Placement) -> CallPlans:
    topology = placement.topology
    if placement.replicated:  # The one tile differs between devices, so nothing can be pruned.
        problem = replace(problem, safe_mask=NOTHING_HIDDEN, likely_mask=NOTHING_HIDDEN)
    if problem.devices == 1:  # There is one tile, whatever the schedule.
        topology, schedule = Topology(1), Schedule("ring", "ring")
    schedule = schedule or choose(problem, topology)
    return CallPlans(schedule, after_rebalancing(problem, schedule), topology)


def _summed_wide(operands: Operands, names: tuple[str, ...], axes: frozenset[str]) -> Operands:
    """Makes replicated inputs varying by way of float32, so that their gradients are summed in it.
    Forward, the two casts cancel."""
    arrays = {name: getattr(operands, name) for name in names}
    return operands._replace(
        **{n: compat.vary(x.astype(wide(x.dtype)), axes).astype(x.dtype) for n, x in arrays.items()}
    )


def _bytes_a_token(data: tuple[Array, ...]) -> int:
    return sum(x.dtype.itemsize for x in data)


def _job(
    plans: CallPlans,
    operands: Operands,
    context: Context,
    static: StaticArguments,
    placement: Placement,
) -> Job:
    (query, key, value), axis_name = operands[:3], placement.axes.seq
    shards = lax.axis_size(axis_name) if axis_name else 1
    why_not_static = tokens.why_not_static(plans.problem.layout, shards, context)
    config = replace(static.config, mask=context.visibility.rule, why_not_static=why_not_static)
    sides = (Tokens(jnp.zeros((1, x.shape[1]), jnp.int32)) for x in (query, key))
    tile = TileArrays(query, key, value, next(sides), next(sides))._replace(
        slopes=operands.slopes, bias=operands.bias, mask=context.mask, scales=operands.scale
    )
    choice = table.choose(static.implementation, placement.chip, tile, config)
    if choice.warning:
        performance.warn(choice.warning)
    return Job(
        plans,
        plans.problem,
        config,
        choice,
        placement.chip,
        axis_name,
        plans.problem.layout,
        shards,
        placement.whole_side,
        tuple((name, lax.axis_size(name)) for name in axis_name if not overlap.is_mesh_axis(name)),
        query_offset=static.offset,
    )


def _with_coordinates(context: Context, operands: Operands, axes: Axes, shared: bool) -> Context:
    """Adds this shard's global head and batch numbers, so that dropout and a bias function don't
    depend on the mesh. With ``shared``, one dropout mask serves every example and head."""

    def global_indices(count: int, names: tuple[str, ...]) -> Array:
        return jnp.arange(count, dtype=jnp.int32) + (lax.axis_index(names) * count if names else 0)

    batch, _, heads, _ = operands.query.shape
    if operands.bias_function is not None:
        context = context._replace(heads=global_indices(heads, axes.heads))
    if context.seeds is None:
        return context
    rows, columns = (
        jnp.zeros(count, jnp.int32) if shared else global_indices(count, names)
        for count, names in ((batch, axes.batch), (heads, axes.heads))
    )
    return context._replace(
        head_noise=dropout.noise(context.seeds[0], rows[:, None], columns[None])
    )


def _attend(job: Job, operands: Operands, context: Context) -> Partial:
    """Padding may hold NaN, so it is zeroed first for a kernel that would let that spread."""
    if job.choice.entry.ignores_unused:
        return attend(job, operands, context)
    queries, keys = tokens.slots_in_use(job, context)

    def clean(x: Array, used: Array | None) -> Array:
        return x if used is None else jnp.where(used[:, :, None, None], x, 0)

    query, key, value = map(clean, operands[:3], (queries, keys, keys))
    found = attend(job, operands._replace(query=query, key=key, value=value), context)
    return found._replace(out=clean(found.out, queries))


def _decode(job: Job, operands: Operands, context: Context) -> Partial:
    """Each device attends all the queries to its own keys, and only the partials travel."""
    if operands.sinks is not None:
        first = lax.axis_index(job.axis_name) == 0
        operands = operands._replace(sinks=jnp.where(first, operands.sinks, -jnp.inf))
    own = _attend(job, operands, context)
    peak = lax.pmax(lax.stop_gradient(own.lse), job.axis_name)
    mass = own.mass(finite_base(peak))
    out, mass = lax.psum((own.out * per_token(mass), mass), job.axis_name)
    merged = normalised(out, peak, mass, split=False)
    return merged._replace(out=merged.out.astype(operands.query.dtype))
