"""What ``charm-jax doctor`` checks."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from charm_cli import bench_kernel, devices, session, timing
from charm_cli.attention_case import TOLERANCES, Case
from charm_cli.flags import Shape
from charm_cli.timing import Contender
from charm_jax import Topology, dot_product_attention, reference, schedules
from charm_jax.kernels.pallas.tuning import HEAD_SIZES
from charm_jax.one_device import on_one_device

Row = dict[str, Any]
EMULATED_SHARDS = 8


def run(mesh: Mesh) -> Iterator[Row]:
    alone = Mesh(np.array(jax.local_devices()[:1]).reshape(1, 1, 1), devices.AXES)
    yield from _kernels(alone)
    yield from _schedules(mesh)
    yield from _speed(alone)


def _row(check: str, what: str, attempt: Callable[[], Row]) -> Row:
    row = {"check": check, "what": what, "result": "ok"}
    try:
        return row | attempt()
    except Exception as error:  # One fault must not hide the other checks' results.
        reason = (str(error).strip() or "no message").splitlines()[0][:200]
        return row | {"result": f"FAILED: {type(error).__name__}: {reason}"}


def _verdict(error: float, dtype: str) -> Row:
    if error <= TOLERANCES[dtype]:
        return {"error": error}
    return {"result": f"FAILED: off by {error:.2g}, where {TOLERANCES[dtype]:g} is allowed"}


def _accuracy(case: Callable[[], Case], attend: Callable[..., Any]) -> Row:
    built = case()

    def results(d_out: jax.Array, *inputs: jax.Array) -> tuple[jax.Array, ...]:
        out, back = jax.vjp(functools.partial(attend, **built.options), *inputs)
        return out, *back(d_out)

    arguments = built.sparse_cotangent, *built.inputs
    compiled, _ = timing.compile_for(results, *arguments)
    return _verdict(built.error(*compiled(*arguments)), built.shape.dtype)


def _kernels(mesh: Mesh) -> Iterator[Row]:
    variants = [("xla", "float32", 64), ("xla", "bfloat16", 64), ("pallas", "float16", 128)]
    variants += [("pallas", "bfloat16", size) for size in HEAD_SIZES]
    for name, dtype, size in variants:
        shape = Shape(1, 640, 4, 2, size, dtype, is_causal=True)
        if reason := bench_kernel.why_not(name, shape, mesh):
            yield {"check": "kernel", "what": name, "result": f"skipped: {reason}"}
            return
        attend = functools.partial(dot_product_attention, implementation=name, mesh=mesh)
        accuracy = functools.partial(_accuracy, functools.partial(Case, shape, mesh), attend)
        yield _row("kernel", f"{name}, {dtype}, heads of {size}", accuracy)
        if (dtype, size) == ("bfloat16", 64):
            yield _row("kernel", f"{name}, {dtype}, features", functools.partial(_features, attend))


def _features(attend: Callable[..., Any]) -> Row:
    """All that the Pallas kernel does natively, at once."""
    rng, length = np.random.default_rng(0), 300
    *inputs, d_out = (
        rng.standard_normal((2, length, n, 64)).astype("bfloat16") for n in (4, 2, 2, 4)
    )
    options: dict[str, Any] = {
        "local_window_size": (200, 20),
        "segment_ids": np.sort(rng.integers(0, 2, (2, length))),
        "key_value_seq_lengths": np.array([length, 250]),
        "logits_soft_cap": 4.0,
        "alibi_slopes": np.array([0.1, 0.01, 0.001, 0], "float32"),
        "sinks": np.arange(4, dtype="float32"),
    }
    dropout: dict[str, Any] = {"dropout_rate": 0.25, "dropout_rng": jax.random.key(0)}
    # With flat logits and the identity for values, the output is the dropout mask.
    identity = np.broadcast_to(np.eye(length, dtype="float32")[:, None], (2, length, 2, length))
    flat = (np.zeros((2, length, n, 1), "float32") for n in (4, 2))
    kept = np.asarray(attend(*flat, identity, **dropout, implementation="xla")).swapaxes(1, 2) > 0
    query, key, value = inputs
    expected = reference.attention(query, key, value, d_out, **options, dropout_scale=kept / 0.75)
    out, back = jax.vjp(functools.partial(attend, **options, **dropout), *inputs)
    found = zip((out, *back(d_out)), ("out", "query", "key", "value"), strict=True)
    return _verdict(max(reference.error(x, expected[name]) for x, name in found), "bfloat16")


def _schedules(mesh: Mesh) -> Iterator[Row]:
    """With one device on the sequence, it computes all the tiles of an 8-way plan itself."""
    data, shards, tensor = mesh.shape.values()
    attend: Any = functools.partial(
        dot_product_attention,
        mesh=mesh,
        batch_axis_name="data",
        head_axis_name="tensor",
        topology=session.groups_of(mesh),
    )
    if mesh.size == 1:
        shards = EMULATED_SHARDS
        attend = functools.partial(on_one_device, shards=shards, topology=Topology(shards // 2))
    length = shards * (8 if devices.on_cpu(mesh) else 256)
    dtype = devices.usual_dtype(mesh)
    shape = Shape(2 * data, length, 8 * tensor, 4 * tensor, 64, dtype, True, None, "zigzag")
    case = functools.cache(lambda: Case(shape, mesh, shards))
    where = f"{shards} shards{' on one device' * (mesh.size == 1)}"
    for name in schedules.NAMED:
        scheduled = functools.partial(attend, schedule=name, layout="zigzag")
        yield _row("schedule", f"{name}, {where}", functools.partial(_accuracy, case, scheduled))


def _speed(mesh: Mesh) -> Iterator[Row]:
    sizes = (1024, 8, 8, 64) if devices.on_cpu(mesh) else (4096, 16, 16, 128)
    shape = Shape(1, *sizes, devices.usual_dtype(mesh), is_causal=True)
    case = functools.cache(lambda: Case(shape, mesh))
    rows: dict[str, Row] = {}
    entered: list[Contender] = []

    def enter(name: str) -> Row:
        entered.extend(bench_kernel.contenders(name, case()))
        return {"error": entered[-1].facts["error"]}

    for name in ("cudnn", "jax.nn", "xla", "pallas"):
        what = f"{name}, causal, {shape.label()}"
        if reason := bench_kernel.why_not(name, shape, mesh):
            rows[name] = {"check": "speed", "what": name, "result": f"skipped: {reason}"}
        else:
            rows[name] = _row("speed", what, functools.partial(enter, name))
    timing.race(entered, warmup=2, iterations=5)
    for contender in entered:
        rows[contender.name][f"{contender.phase}_ms"] = 1e3 * contender.median
    yield from rows.values()
