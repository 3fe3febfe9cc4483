"""`explain`, which shows what a program's attention calls do, and `compile_for`, which compiles a
program for GPUs that are not here."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import jax
from jax.sharding import AxisType, Mesh

from charm_jax._base import marker
from charm_jax.attention.per_shard import CallRecord
from charm_jax.cluster import absent_gpus
from charm_jax.planner import replicated
from charm_jax.planner.choose import Estimate, evaluate
from charm_jax.planner.problem import Problem
from charm_jax.schedules import Schedule

Shape = tuple[int, int, int, int]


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
        shapes = (self.query_shape, self.key_shape, self.value_shape)
        passes = [("forward", self.forward_seconds, self.forward_bytes)]
        passes += [("backward", self.backward_seconds, self.backward_bytes)] * self.differentiated
        unscheduled = {
            None: "none: one shard",
            "query": "none: the keys stay put, and only queries and partial results travel",
            "key": "none: every device has all the keys",
        }
        lines = [
            ("on a device", "{}: query {}, key {}, value {}".format(self.dtype, *shapes)),
            ("schedule", self.schedule or unscheduled[self.replicated]),
            ("kernel", f"{self.kernel}: {self.reason}"),
            *((name, f"{1e3 * s:.3g} ms, {sent / 1e6:,.1f} MB sent") for name, s, sent in passes),
            ("memory", f"{self.peak_bytes / 1e6:,.1f} MB"),
            *(("slow", warning) for warning in self.warnings),
        ]
        times = f", {self.repeats} times" * (self.repeats > 1)
        title = f"attention on {self.shards} x {self.device}{times} (figures are modelled)"
        return "\n".join([title, *(f"  {name:<12} {text}" for name, text in lines)])


class Explanation(tuple[Record, ...]):
    """The records of `explain`: a tuple that prints as a report."""

    def __repr__(self) -> str:
        return "\n\n".join(map(str, self)) or "no attention call"


def explain(fn: Callable[..., object], /, *args: object, **kwargs: object) -> Explanation:
    """Traces ``fn`` as ``jax.jit`` would, and gives a printable record for each attention call.

    Nothing is compiled or run, so arguments may be ``jax.ShapeDtypeStruct``s.
    """
    if not callable(fn):
        raise ValueError(f"fn is a {type(fn).__name__}; give a function, and then its arguments")
    # A function that is jitted already knows its static arguments.
    jitted = fn if isinstance(fn, type(jax.jit(abs))) else jax.jit(fn)
    calls: list[marker.Sighting] = []
    for seen in marker.sightings(jitted.trace(*args, **kwargs).jaxpr):
        # A backward pass belongs to the latest such call that has none yet.
        waiting = [
            i for i, call in enumerate(calls) if not call.backward and call.note == seen.note
        ]
        if seen.backward and waiting:
            calls[waiting[-1]] = calls[waiting[-1]]._replace(backward=True)
        else:
            calls.append(seen)
    return Explanation(map(_record, calls))


def _record(seen: marker.Sighting) -> Record:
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
    if whole is not None:
        passes = (
            replicated.simulate(whole, problem, note.job.shards, topology, backward)
            for backward in (False, True)
        )
        return Estimate(note.plans.schedule, *passes)
    if problem.devices == 1:
        topology = replace(topology, group_size=1, groups=None)
    return evaluate(note.plans.schedule, problem, topology)


@contextlib.contextmanager
def compile_for(
    gpu: str,
    /,
    *,
    devices_per_node: int | None = None,
    axis_types: AxisType | tuple[AxisType, ...] = AxisType.Auto,
    **axes: int,
) -> Iterator[Mesh]:
    """Gives a mesh of GPUs that need not exist, and sets it as ``jax.set_mesh`` does.

    Inside, ``jax.jit(step).lower(*shapes).compile()`` and `explain` work, and nothing can run.
    It needs ``ptxas`` and JAX's CUDA plugin, of jaxlib's own version.

    Args:
      gpu: ``"a100"``, ``"l20"`` (Ada), ``"h100"``, ``"h200"``, ``"b200"`` or ``"gb200"``. A process
        can compile kernels for only one generation.
      devices_per_node: those that share fast links: by default 8, but 4 for ``"l20"`` and 72 for
        ``"gb200"``. Neighbours on the last axis share a node.
      axis_types: one for all the axes, or one for each.
      **axes: each axis's size, in order, as in ``data=2, seq=16``.
    """
    mesh = absent_gpus.mesh(gpu, axes, devices_per_node, axis_types)
    with jax.set_mesh(mesh), absent_gpus.kernels_lowered_for(mesh):
        try:
            yield mesh
        except AttributeError as error:  # What JAX meets when it runs a program that has no device.
            if "Executable' object has no attribute" not in str(error):
                raise
            raise RuntimeError(
                "nothing can run inside compile_for, whose GPUs don't exist; make arrays before"
                " it, or use jax.eval_shape and jax.ShapeDtypeStruct"
            ) from error
        except jax.errors.JaxRuntimeError as error:
            if not absent_gpus.is_another_generations(error):
                raise
            raise RuntimeError(
                f"a kernel can't be assembled for {gpu}: Mosaic GPU keeps to the generation that a"
                " process first compiled for, so compile for each in a process of its own"
            ) from error
