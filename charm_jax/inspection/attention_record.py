"""What `explain` says of a call of softmax attention."""

import functools
from dataclasses import dataclass, replace

from charm_jax._base import marker
from charm_jax.attention.per_shard import CallRecord
from charm_jax.cluster.topology import Topology
from charm_jax.executor import tokens
from charm_jax.executor.job import Job
from charm_jax.inspection.report import Shape, report
from charm_jax.kernels.xla import XlaKernel
from charm_jax.kernels.xla_gpu_loop import Rates, TileShape
from charm_jax.planner import replicated
from charm_jax.planner.choose import Estimate, evaluate
from charm_jax.planner.problem import Problem
from charm_jax.plans.plan import Side, Tile
from charm_jax.schedules import Schedule


@dataclass(frozen=True)
class Record:
    """One attention call. Shapes, bytes and memory are one device's; figures are modelled."""

    query_shape: Shape
    key_shape: Shape
    value_shape: Shape
    dtype: str
    device: str
    shards: int
    schedule: Schedule | None  # None on one shard, and where a side is replicated.
    replicated: str | None  # "query" or "key", if every device has that side whole.
    kernel: str
    reason: str
    forward_seconds: float
    backward_seconds: float
    forward_bytes: int  # Sent by the busiest device.
    backward_bytes: int
    peak_bytes: int
    differentiated: bool  # Otherwise the backward figures are zero.
    repeats: int  # The turns of the scans around the call. Figures are for one.
    warnings: tuple[str, ...]

    def __str__(self) -> str:
        passes = [("forward", self.forward_seconds, self.forward_bytes)]
        passes += [("backward", self.backward_seconds, self.backward_bytes)] * self.differentiated
        unscheduled = {
            None: "none: one shard",
            "query": "none: the keys stay put, and only queries and partial results travel",
            "key": "none: every device has all the keys",
        }
        lines = [
            ("schedule", self.schedule or unscheduled[self.replicated]),
            ("kernel", f"{self.kernel}: {self.reason}"),
            *((name, f"{1e3 * s:.3g} ms, {sent / 1e6:,.1f} MB sent") for name, s, sent in passes),
            ("memory", f"{self.peak_bytes / 1e6:,.1f} MB"),
        ]
        what = f"attention on {self.shards} x {self.device}"
        shapes = self.query_shape, self.key_shape, self.value_shape
        return report(what, self.repeats, self.dtype, shapes, lines, self.warnings)


def describe(seen: marker.Sighting) -> Record:
    note = seen.note
    assert isinstance(note, CallRecord)
    job, problem = note.job, note.problem
    copies = seen.copies // job.shards if job.vmapped else seen.copies  # Those `vmap`s are devices.
    problem = replace(problem, batch=problem.batch * copies)
    found = _estimate(note, problem)
    forward_bytes, backward_bytes = (
        int(cost.link_bytes.sum(1).max()) for cost in (found.forward, found.backward)
    )
    plans = [job.plans.forward(), *([job.plans.backward()] if seen.backward else [])]
    exposed = job.why_exposed(max(plans, key=lambda plan: plan.most_overlapped_routes))
    keys = problem.batch, problem.key_tokens, problem.kv_heads
    return Record(
        (problem.batch, problem.query_tokens, problem.heads, problem.head_dim),
        (*keys, problem.head_dim),
        (*keys, problem.value_dim),
        note.dtype,
        note.placement.chip.kind,
        job.shards,
        note.plans.schedule if problem.devices > 1 else None,
        job.replicated.value if job.replicated and job.shards > 1 else None,
        job.choice.entry.name,
        job.choice.reason,
        found.forward_seconds,
        found.backward_seconds * seen.backward,
        forward_bytes,
        backward_bytes * seen.backward,
        found.peak_bytes if seen.backward else found.forward.peak_bytes,
        seen.backward,
        seen.repeats,
        tuple(filter(None, (job.choice.warning, exposed, *note.placement.gathers))),
    )


def _estimate(note: CallRecord, problem: Problem) -> Estimate:
    topology, whole = note.placement.topology, note.placement.replicated
    seconds = None
    if note.job.chip.is_gpu and isinstance(note.job.kernel, XlaKernel):
        seconds = functools.partial(_xla_seconds, note.job, topology)
    if whole is not None:
        passes = (
            replicated.simulate(whole, problem, note.job.shards, topology, backward, seconds)
            for backward in (False, True)
        )
        return Estimate(note.plans.schedule, *passes)
    if problem.devices == 1:
        topology = replace(topology, group_size=1, groups=None)
    return evaluate(note.plans.schedule, problem, topology, kernel_seconds=seconds)


def _xla_seconds(
    job: Job, topology: Topology, tile: Tile, problem: Problem, backward: bool
) -> float:
    """The time of the XLA kernel's loop over a tile, on a GPU."""
    assert isinstance(job.kernel, XlaKernel)
    queries, keys = (sum(map(problem.size, tile.pieces(side))) for side in Side)
    heads, key_heads = (
        max(problem.batch * count // tile.pieces(side)[0].cut.slices, 1)
        for side, count in zip(Side, (problem.heads, problem.kv_heads), strict=True)
    )
    sizes = problem.head_dim, problem.value_dim, problem.itemsize
    positions = functools.partial(tokens.static_positions, job, tile)
    config = replace(job.config, static_positions=positions, query_offset=job.query_offset)
    loop = job.kernel.gpu_loop(TileShape(1, queries, keys, heads, key_heads, *sizes), config)
    rates = Rates(topology.forward_flops, topology.memory_rate, topology.launch_seconds)
    return loop.seconds(rates, backward)
