"""Compiles contenders and times them fairly, on one process or many."""

import functools
import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import jax
import numpy as np
from jax.experimental import multihost_utils, serialize_executable
from jax.stages import Compiled, Traced, Wrapped
from jax.tree_util import PyTreeDef

from charm_cli.runtime import cluster
from charm_jax._base import compat

# On an accelerator, a turn is as many calls as fill the shortest turn, within these limits.
SHORTEST_TURN, LONGEST_TURN, MOST_CALLS = 0.01, 0.2, 32


class WrongResult(Exception):
    """A contender failed its check, so its time would mean nothing."""


@dataclass
class Contender:
    """One pass of one implementation, compiled and ready to be timed.

    Attributes:
        phase: Which pass it is, such as ``"forward"``.
        run: Starts the work and returns its arrays, without waiting for them.
        stats: Figures to report beside its time, such as its error and compile time.
        seconds: Its time in each turn, which `time_interleaved` fills in.
    """

    name: str
    phase: str
    run: Callable[[], object]
    stats: dict[str, float] = field(default_factory=dict)
    flops: float | None = None
    peak_rate: float | None = None  # The FLOP/s of all its devices, where MFU is wanted.
    bytes_moved: float | None = None  # To and from the device's memory, where that is the limit.
    seconds: Sequence[float] = ()
    uplink_bytes: float | None = None  # On the busiest uplink of an emulated cluster.

    @property
    def median(self) -> float:
        return float(np.median(self.seconds))


def compile_timed(
    function: Callable[..., object], *arguments: object
) -> tuple[Compiled, dict[str, float]]:
    """Compiles ``function``. Returns it with its compile time and memory."""
    start = time.perf_counter()
    jitted = function if isinstance(function, Wrapped) else jax.jit(function)
    traced = jitted.trace(*arguments)
    compiled = _compile_once(traced) if cluster.current() else traced.lower().compile()
    stats = {"compile_s": time.perf_counter() - start}
    if memory := compiled.memory_analysis():
        held = memory.argument_size_in_bytes + memory.output_size_in_bytes
        stats["memory_MB"] = (held + memory.temp_size_in_bytes - memory.alias_size_in_bytes) / 1e6
    sync()  # gloo gives up on a rank that is late to a first collective.
    return compiled, stats


def _compile_once(traced: Traced) -> Compiled:
    """The ranks of an emulated cluster share one machine's cores, so the first compiles for all."""
    path = cluster.SCRATCH / "executable"
    if jax.process_index() == 0:
        path.write_bytes(serialize_executable.serialize(traced.lower().compile())[0])
    sync()
    trees = traced.in_tree, jax.tree.structure(traced.out_info)
    return serialize_executable.deserialize_and_load(path.read_bytes(), *trees)


def passes(
    name: str,
    function: Callable[..., jax.Array],
    inputs: Sequence[jax.Array],
    cotangent: jax.Array,
    compiler_options: Mapping[str, int] | None = None,
) -> tuple[Contender, Contender, Callable[[jax.Array], tuple[jax.Array, ...]]]:
    """Compiles the forward and backward passes of ``function`` as separate contenders.

    The third result maps a cotangent to ``(output, *gradients)``, for checking them.
    """
    traced: list[tuple[PyTreeDef, list[int]]] = []  # The pullback, and where its leaves are.

    def forward_pass(*inputs: jax.Array) -> list[jax.Array]:
        # A residual that is an input or the output is not returned again: that would be a copy.
        out, back = jax.vjp(function, *inputs)
        leaves, tree = jax.tree.flatten(back)
        arrays = {id(x): x for x in (*inputs, out, *leaves)}
        traced.append((tree, [list(arrays).index(id(leaf)) for leaf in leaves]))
        return list(arrays.values())[len(inputs) :]

    def backward_pass(arrays: list[jax.Array], d_out: jax.Array) -> tuple[jax.Array, ...]:
        tree, places = traced[-1]
        return jax.tree.unflatten(tree, [arrays[i] for i in places])(d_out)

    jit = functools.partial(jax.jit, compiler_options=dict(compiler_options or {}))
    forward, forward_stats = compile_timed(jit(forward_pass), *inputs)
    saved = [*inputs, *forward(*inputs)]
    backward, backward_stats = compile_timed(jit(backward_pass), saved, cotangent)
    return (
        Contender(name, "forward", lambda: forward(*inputs), forward_stats),
        Contender(name, "backward", lambda: backward(saved, cotangent), backward_stats),
        lambda d_out: (saved[len(inputs)], *backward(saved, d_out)),
    )


def time_interleaved(
    contenders: Sequence[Contender], warmup: int, iterations: int, calls: int | None = None
) -> int:
    """Times the contenders in turns, so that any drift in the machine's speed affects all alike.

    In a turn each makes the same number of ``calls``, which is returned. A time is that of one
    call, on the slowest process.
    """
    calls = calls or _calls_a_turn(contenders)
    emulated = cluster.current()
    samples = np.zeros((len(contenders), warmup + iterations, 3))
    for turn in range(warmup + iterations):
        for index, contender in enumerate(contenders):
            before = cluster.slow_bytes() if emulated else (0, 0)
            sync()
            with jax.profiler.StepTraceAnnotation(
                f"{contender.name} {contender.phase}", step_num=turn
            ):
                seconds = _seconds_a_call(contender, calls)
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
    return calls


def _seconds_a_call(contender: Contender, calls: int) -> float:
    """The mean time of ``calls`` calls. They run in order, so it waits only for the last."""
    start = time.perf_counter()
    for _ in range(calls - 1):
        contender.run()
    jax.block_until_ready(contender.run())
    return (time.perf_counter() - start) / calls


def _calls_a_turn(contenders: Sequence[Contender]) -> int:
    """How many calls to enqueue at once, so that the wait for an accelerator is a small part."""
    if jax.default_backend() == "cpu" or not contenders:
        return 1
    own = [min(_seconds_a_call(contender, 1) for _ in range(2)) for contender in contenders]
    seconds = gather(np.array(own)).max(0)
    enough, bearable = math.ceil(SHORTEST_TURN / seconds.min()), int(LONGEST_TURN / seconds.max())
    return max(1, min(enough, bearable, MOST_CALLS))


def seconds_of(
    function: Callable[..., object], *arguments: jax.Array, iterations: int = 3
) -> float:
    compiled, _ = compile_timed(function, *arguments)
    contender = Contender("", "", lambda: compiled(*arguments))
    time_interleaved([contender], 1, iterations, calls=1)
    return contender.median


def sync() -> None:
    if jax.process_count() > 1:
        compat.wait_for_processes()


def gather(x: np.ndarray) -> np.ndarray:
    """Every process's array, stacked."""
    return np.asarray(multihost_utils.process_allgather(x)) if jax.process_count() > 1 else x[None]
