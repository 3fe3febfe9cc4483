"""Compiles contenders and times them fairly, on one process or many."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils, serialize_executable

from charm_cli import cluster
from charm_jax import compat


class WrongResult(Exception):
    """A contender failed its check, so its time would mean nothing."""


@dataclass
class Contender:
    """``run`` starts the work and gives its arrays. ``facts`` become columns beside its time."""

    name: str
    phase: str
    run: Callable[[], Any]
    facts: dict[str, Any] = field(default_factory=dict)
    flops: float | None = None
    seconds: Sequence[float] = ()
    uplink_bytes: float | None = None  # On the busiest uplink of an emulated cluster.

    @property
    def median(self) -> float:
        return float(np.median(self.seconds))


def compile_for(function: Any, *arguments: Any) -> tuple[Callable[..., Any], dict[str, Any]]:
    """The compiled function, and facts about it."""
    start = time.perf_counter()
    jitted = function if hasattr(function, "lower") else jax.jit(function)
    traced = jitted.trace(*arguments)
    compiled = _compile_once(traced) if cluster.current() else traced.lower().compile()
    facts = {"compile_s": time.perf_counter() - start}
    if memory := compiled.memory_analysis():
        held = memory.argument_size_in_bytes + memory.output_size_in_bytes
        facts["memory_MB"] = (held + memory.temp_size_in_bytes - memory.alias_size_in_bytes) / 1e6
    sync()  # gloo gives up on a rank that is late to a first collective.
    return compiled, facts


def _compile_once(traced: Any) -> Any:
    """The ranks of an emulated cluster share one machine's cores, so the first compiles for all."""
    path = cluster.SCRATCH / "executable"
    if jax.process_index() == 0:
        path.write_bytes(serialize_executable.serialize(traced.lower().compile())[0])
    sync()
    trees = traced.in_tree, jax.tree.structure(traced.out_info)
    return serialize_executable.deserialize_and_load(path.read_bytes(), *trees)


def passes(
    name: str, function: Callable[..., Any], inputs: Sequence[jax.Array], cotangent: jax.Array
) -> tuple[Contender, Contender, Callable[[jax.Array], tuple[Any, ...]]]:
    """The forward and backward passes apart, and a way to get (output, *gradients) from them."""
    forward, forward_facts = compile_for(lambda *x: jax.vjp(function, *x), *inputs)
    out, saved = forward(*inputs)
    backward, backward_facts = compile_for(lambda back, d_out: back(d_out), saved, cotangent)
    return (
        Contender(name, "forward", lambda: forward(*inputs), forward_facts),
        Contender(name, "backward", lambda: backward(saved, cotangent), backward_facts),
        lambda d_out: (out, *backward(saved, d_out)),
    )


def race(contenders: Sequence[Contender], warmup: int, iterations: int) -> None:
    """Takes turns, so that drift falls on all alike. A time is the slowest process's."""
    emulated = cluster.current()
    samples = np.zeros((len(contenders), warmup + iterations, 3))
    for turn in range(warmup + iterations):
        for index, contender in enumerate(contenders):
            before = cluster.slow_bytes() if emulated else (0, 0)
            sync()
            with jax.profiler.StepTraceAnnotation(
                f"{contender.name} {contender.phase}", step_num=turn
            ):
                start = time.perf_counter()
                jax.block_until_ready(contender.run())
                seconds = time.perf_counter() - start
            sync()
            after = cluster.slow_bytes() if emulated else (0, 0)
            samples[index, turn] = seconds, *np.subtract(after, before)

    everyone = gather(samples[:, warmup:])
    for index, contender in enumerate(contenders):
        contender.seconds = everyone[:, index, :, 0].max(0).tolist()
        if emulated:
            sharing = emulated.per_node if emulated.shared_uplink else 1
            # TCP sends some frames twice when a rank is slow to answer, which only adds bytes.
            by_rank = everyone[:, index, :, 1:].min(1)
            contender.uplink_bytes = float(by_rank.reshape(-1, sharing, 2).sum(1).max())


def seconds_of(function: Any, *arguments: Any, iterations: int = 3) -> float:
    compiled, _ = compile_for(function, *arguments)
    contender = Contender("", "", lambda: compiled(*arguments))
    race([contender], 1, iterations)
    return contender.median


def sync() -> None:
    if jax.process_count() > 1:
        compat.wait_for_processes()


def gather(x: np.ndarray) -> np.ndarray:
    """Every process's array, stacked."""
    return np.asarray(multihost_utils.process_allgather(x)) if jax.process_count() > 1 else x[None]
