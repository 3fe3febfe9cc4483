"""``charm-jax bench kernel``: the attention kernels on one device, beside their baselines."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from charm_cli._base import flags, output
from charm_cli._base.errors import UsageError, usage_errors
from charm_cli._base.flags import Shape, ShapeFlags
from charm_cli.baselines import kernels
from charm_cli.baselines.attention_case import TOLERANCES, AttentionCase
from charm_cli.baselines.decoding_case import DecodingCase, memory_copy
from charm_cli.bench.report import Report, Result
from charm_cli.runtime import devices, limits, timing
from charm_cli.runtime.timing import Contender, WrongResult
from charm_jax import masks, positions, reference
from charm_jax._base.options import window
from charm_jax.kernels import table
from charm_jax.kernels.interface import (
    Cotangent,
    Gradients,
    KernelConfig,
    Partial,
    TileArrays,
    Tokens,
)
from charm_jax.planner.estimate import checked_problem

BASELINES = ("cudnn", "jax.nn", "torch")
CONTENDERS = (*BASELINES, "xla", "pallas")  # By default.


class Problem(NamedTuple):
    label: str
    shape: Shape
    decoding: bool = False  # One query a row, against a full cache of the shape's length.


def sweep(
    shapes: ShapeFlags, mesh: Mesh, decoding: bool = False, **changes: list[int]
) -> list[Shape]:
    if shapes.layout != "contiguous":
        raise UsageError(f"--layout {shapes.layout} orders shards, and this is one device; drop it")
    defaults = {"batch": [1], "length": [4096], "heads": [8], "head_dim": [64]}
    if not devices.on_cpu(mesh):
        defaults = {"batch": [2], "length": [4096, 8192, 16384], "heads": [16], "head_dim": [128]}
    found = list(shapes.sweep(devices.usual_dtype(mesh), **defaults | changes))
    with usage_errors():
        for shape in found:
            limits.check_memory(shape.label(), shape.least_bytes(decoding), mesh)
            checked_problem(1, **shape._asdict())
    return found


def run(
    report: Report,
    mesh: Mesh,
    shapes: ShapeFlags,
    wanted: str | None,
    shards: int | None,
    decode: bool,
) -> None:
    known = tuple(dict.fromkeys((*CONTENDERS, *table.NAMES, "cudnn_tiles")))
    names = flags.choices("--contenders", wanted, known) if wanted else CONTENDERS
    problems = _problems(shapes, mesh, shards, decode)
    for problem in problems:  # Every mistake shows before anything is measured.
        for name in names:
            if reason := kernels.why_unavailable(name, problem.shape, mesh, problem.decoding):
                if wanted and all(
                    kernels.why_unavailable(name, r.shape, mesh, r.decoding) for r in problems
                ):
                    raise UsageError(f"--contenders {name} can't run: {reason}; leave it out")
                report.note(f"{name} is left out: {reason}.")
        if shards and problem.shape.length % (2 * shards):
            raise UsageError(f"--shards {shards} needs a length that {2 * shards} divides")
    for label, shape, decoding in problems:
        available = [
            name for name in names if not kernels.why_unavailable(name, shape, mesh, decoding)
        ]
        with _noting_failures(report, label, "the benchmark"):
            if decoding:
                _benchmark_decoding(report, label, DecodingCase(shape, mesh), mesh, available)
            else:
                _benchmark_passes(report, label, AttentionCase(shape, mesh), available, shards)


def _problems(shapes: ShapeFlags, mesh: Mesh, shards: int | None, decode: bool) -> list[Problem]:
    """What to time: the flags' shapes, or on a GPU with none given, the standard suite."""

    def decoding() -> list[Problem]:
        batch, slots = (2, 4096) if devices.on_cpu(mesh) else (16, 32768)
        sizes = {"batch": [batch], "length": [slots], "head_dim": [128]}
        grouped = {} if shapes.heads else {"heads": [32], "kv_heads": [8]}
        found = sweep(shapes, mesh, True, **sizes, **grouped)
        return [Problem(f"decoding, {shape.label()}", shape, True) for shape in found]

    if decode:
        if shapes.window or shards:
            raise UsageError("--decode reads one device's whole cache; drop --window and --shards")
        return decoding()
    if devices.on_cpu(mesh) or shards or shapes != ShapeFlags(dtype=shapes.dtype):
        return [Problem(shape.label(), shape) for shape in sweep(shapes, mesh)]
    causal = dataclasses.replace(shapes, causal=True)
    found = sweep(causal, mesh) + sweep(causal, mesh, heads=[32], kv_heads=[8])
    return [Problem(f"causal, {shape.label()}", shape) for shape in found] + decoding()


@contextlib.contextmanager
def _noting_failures(report: Report, label: str, name: str) -> Iterator[None]:
    """Turns an exception into a note in the report, so that the other contenders still run.

    It also makes the command fail, unless it is a baseline that merely could not run.
    """
    try:
        yield
    except Exception as error:
        report.note(f"{name} FAILED at {label}: {output.in_one_line(error)}")
        output.say(report.notes[-1])
        report.faults += isinstance(error, WrongResult) or name not in BASELINES


def _compile_each(
    report: Report, label: str, names: Sequence[str], build: Callable[[str], list[Contender]]
) -> list[Contender]:
    contenders = []
    for name in names:
        with _noting_failures(report, label, name):
            contenders += build(name)
    return contenders


def _benchmark_passes(
    report: Report, label: str, case: AttentionCase, names: Sequence[str], shards: int | None
) -> None:
    _show(
        report.benchmark(
            label, _compile_each(report, label, names, lambda name: kernels.contenders(name, case))
        )
    )
    if shards:
        _show(report.benchmark(f"{label}, share of {shards}", _share_of_a_plan(case, shards)))


def _benchmark_decoding(
    report: Report, label: str, case: DecodingCase, mesh: Mesh, names: Sequence[str]
) -> None:
    def build(name: str) -> list[Contender]:
        attend = kernels.implementation(name, mesh)

        def step(query: jax.Array, key: jax.Array, value: jax.Array, at: jax.Array) -> jax.Array:
            if name in BASELINES:
                return attend(query, key, value, key_value_seq_lengths=at + 1)
            return attend(query, key, value, is_causal=True, query_offset=at)

        with kernels.precision(case.shape):
            return [case.contender(name, step)]

    copy = memory_copy(mesh, 2**26 if devices.on_cpu(mesh) else 2**30)
    *steps, ceiling = report.benchmark(label, [*_compile_each(report, label, names, build), copy])
    for row in steps:
        row.figures["share_of_copy"] = row.figures["GB/s"] / ceiling.figures["GB/s"]
    report.note("Decoding's GB/s count the cache's bytes, and the copy's those read and written.")
    _show([*steps, ceiling])


def _show(rows: Sequence[Result]) -> None:
    """Prints a shape's times at once, so that an interrupted run still gives something."""
    if rows:
        times = (f"{row.contender} {row.phase} {row.figures['ms']:.4g}" for row in rows)
        output.say(f"{rows[0].shape}, in ms: {', '.join(times)}")


def _share_of_a_plan(case: AttentionCase, shards: int) -> list[Contender]:
    """Contenders that show what it costs to cut a device's work into tiles.

    Both attend one zigzag shard's queries to all the keys: one in a single kernel call, and the
    other in one call for each of ``shards`` shards, as a schedule would.
    """
    shape, (query, key, value) = case.shape, case.inputs
    mask = masks.window(*window(shape.is_causal, shape.local_window_size))
    rules = KernelConfig(shape.head_dim**-0.5, mask.rule)
    where = jnp.asarray(positions(shape.length, "zigzag", shards))[None]
    tokens = shape.length // shards
    query, d_out, rows = query[:, :tokens], case.cotangent[:, :tokens], Tokens(where[:, :tokens])

    def tiles(count: int) -> list[TileArrays]:
        parts = zip(*(jnp.split(x, count, 1) for x in (key, value, where)), strict=True)
        return [TileArrays(query, k, v, rows, Tokens(columns)) for k, v, columns in parts]

    kernel = table.choose(None, devices.chip(case.mesh), tiles(1)[0], rules).entry.kernel

    def forward(tiles: list[TileArrays]) -> Partial:
        total = kernel.forward(tiles[0], rules, None)
        for tile in tiles[1:]:
            total = kernel.forward(tile, rules, total)
        return total

    def backward(tiles: list[TileArrays], cotangent: Cotangent) -> tuple[object, ...]:
        sums = [Gradients()]
        for tile in tiles:
            sums.append(kernel.backward(tile, rules, cotangent, Gradients(sums[-1].query)))
        return sums[-1].query, [each[1:3] for each in sums[1:]]

    out, lse, _ = forward(tiles(1))
    cotangent = Cotangent(d_out, lse, (d_out * out).sum(-1).swapaxes(1, 2))
    contenders = []
    expected: dict[str, np.ndarray] = {}
    for name, count in (("one call", 1), (f"{shards} tiles", shards)):
        for function, arguments in (
            (forward, [tiles(count)]),
            (backward, [tiles(count), cotangent]),
        ):
            compiled, stats = timing.compile_timed(function, *arguments)
            run, phase = functools.partial(compiled, *arguments), function.__name__
            found = np.asarray(run()[0], np.float64)
            if reference.error(found, expected.setdefault(phase, found)) > TOLERANCES[shape.dtype]:
                raise WrongResult(f"{name} and one call disagree {phase}")
            contenders.append(Contender(name, phase, run, stats))
    return contenders
