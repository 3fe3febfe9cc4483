"""What ``charm-jax doctor`` checks."""

import functools
import threading
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh

from charm_cli._base import output
from charm_cli._base.flags import Shape
from charm_cli._base.output import Row
from charm_cli.baselines import kernels, linear_case
from charm_cli.baselines.attention_case import AttentionCase, check_error
from charm_cli.baselines.decoding_case import DecodingCase
from charm_cli.doctor import nvlink
from charm_cli.runtime import devices, timing, topologies
from charm_cli.runtime.timing import Contender, WrongResult
from charm_jax import (
    Topology,
    dot_product_attention,
    from_layout,
    masks,
    reference,
    schedules,
    to_layout,
)
from charm_jax.attention.one_device import on_one_device
from charm_jax.kernels.pallas.tuning import HEAD_SIZES

Attend = Callable[..., jax.Array]
EMULATED_SHARDS = 8
HUNG = "FAILED: it hangs"


class Check(NamedTuple):
    group: str
    what: str
    attempt: Callable[[], Row]  # Gives figures, or raises.
    skip: str | None = None  # Why it can't run here.
    seconds: float | None = None  # For a check that might never return: when to give it up.

    def run(self) -> Row:
        if self.skip:
            return {"result": f"skipped: {self.skip}"}
        if self.seconds is None:
            return self._outcome()
        found: list[Row] = []
        thread = threading.Thread(target=lambda: found.append(self._outcome()), daemon=True)
        thread.start()
        thread.join(self.seconds)
        return found[0] if found else {"result": HUNG, "seconds_waited": self.seconds}

    def _outcome(self) -> Row:
        try:
            return {"result": "ok", **self.attempt()}
        except WrongResult as error:
            return {"result": f"FAILED: {error}"}
        except Exception as error:  # One fault must not hide the other checks' results.
            return {"result": f"FAILED: {output.in_one_line(error)}"}


def all_checks(mesh: Mesh) -> Iterator[Check]:
    """Every check, the most important first. Nothing compiles until a check runs."""
    alone = Mesh(np.array(jax.local_devices()[:1]).reshape(1, 1, 1), devices.AXES)
    speed = _SpeedChecks(alone)
    yield from (speed.check("main", name) for name in ("pallas", "cudnn"))
    yield from _kernels(alone)
    yield from _schedules(mesh)
    yield from _linear_attention(mesh)
    yield from (speed.check("speed", name) for name in ("xla", "jax.nn"))
    what, attempt = f"collective matmuls, {mesh.size} device(s)", partial(nvlink.accuracy, mesh)
    yield Check("nvlink", what, attempt, nvlink.why_unavailable(mesh), nvlink.SECONDS)


class _SpeedChecks:
    """Checks and times each kernel. Once the Pallas kernel has passed, it is timed beside each."""

    def __init__(self, mesh: Mesh) -> None:
        sizes = (1, 1024, 8, 8, 64) if devices.on_cpu(mesh) else (2, 4096, 16, 16, 128)
        self.shape = Shape(*sizes, devices.usual_dtype(mesh), is_causal=True)
        self.mesh = mesh
        self.main: list[Contender] = []

    @functools.cached_property
    def case(self) -> AttentionCase:
        return AttentionCase(self.shape, self.mesh)

    def check(self, group: str, name: str) -> Check:
        what = f"{name}, {self.shape.dtype}, causal, {self.shape.label()}"
        skip = kernels.why_unavailable(name, self.shape, self.mesh)
        return Check(group, what, partial(self._time, name), skip)

    def _time(self, name: str) -> Row:
        passes = kernels.contenders(name, self.case)
        timing.time_interleaved(self.main + passes, warmup=2, iterations=5)
        row: Row = {"error": passes[0].stats["error"]}
        for each in passes:
            row[f"{each.phase}_ms"] = 1e3 * each.median
            row[f"{each.phase}_TFLOP/s"] = self.case.flops(each.phase) / each.median / 1e12
        for ours, theirs in zip(self.main, passes, strict=False):
            row[f"pallas_{ours.phase}_speedup"] = theirs.median / ours.median
        if name == "pallas":
            self.main = passes
        return row


def _kernels(mesh: Mesh) -> Iterator[Check]:
    def shape(dtype: str = "bfloat16", size: int = 128) -> Shape:
        return Shape(1, 640, 4, 2, size, dtype, is_causal=True)

    def check(name: str, what: str, attempt: Callable[[Attend], Row]) -> Check:
        attend = partial(dot_product_attention, implementation=name, mesh=mesh)
        skip = kernels.why_unavailable(name, shape(), mesh)
        return Check("kernel", f"{name}, {what}", partial(attempt, attend), skip)

    def plain(name: str, dtype: str, size: int) -> Check:
        case = partial(AttentionCase, shape(dtype, size), mesh)
        return check(name, f"{dtype}, heads of {size}", partial(_accuracy, case))

    usual = "xla" if kernels.why_unavailable("pallas", shape(), mesh) else "pallas"
    yield check(usual, "bfloat16, decoding", partial(_decoding, mesh))
    yield check(usual, "bfloat16, a padding mask", _padding_mask)
    yield check(usual, "float16, a soft cap of 50", _soft_cap)
    twice = partial(_accuracy, partial(AttentionCase, shape(), mesh), same_bits=True)
    yield check("pallas_deterministic", "bfloat16, the same bits twice", twice)
    if usual == "pallas":
        yield from (plain("pallas", "bfloat16", size) for size in HEAD_SIZES)
        if not kernels.why_unavailable("pallas", shape(size=512), mesh):
            yield plain("pallas", "bfloat16", 512)
        yield plain("pallas", "float16", 128)
        yield check("pallas", "bfloat16, features", _features)
        yield check("pallas", "bfloat16, a mask from functions", _mask_from_functions)
    yield from (plain("cudnn", dtype, 128) for dtype in ("bfloat16", "float16"))
    yield check("cudnn", "bfloat16, the tiles of charm on 4 shards", _cudnn_tiles)
    yield from (plain("xla", dtype, 64) for dtype in ("float32", "bfloat16"))
    yield check("xla", "bfloat16, features", _features)


def _within_tolerance(error: float, dtype: str) -> Row:
    check_error("it", error, dtype)
    return {"error": error}


def _both_passes(attend: Attend, d_out: jax.Array, *inputs: jax.Array) -> tuple[jax.Array, ...]:
    out, back = jax.vjp(attend, *inputs)
    return out, *back(d_out)


def _accuracy(case: Callable[[], AttentionCase], attend: Attend, same_bits: bool = False) -> Row:
    built = case()
    arguments = built.sparse_cotangent, *built.inputs
    both = partial(_both_passes, partial(attend, **built.options))
    compiled, _ = timing.compile_timed(both, *arguments)
    results = compiled(*arguments)
    row = _within_tolerance(built.error(*results), built.shape.dtype)
    if same_bits and not all(map(np.array_equal, results, compiled(*arguments))):
        raise WrongResult("two runs differ")
    return row


def _decoding(mesh: Mesh, attend: Attend) -> Row:
    """One query, grouped heads, a traced position in each row, and NaN past it."""
    slots = 1024 if devices.on_cpu(mesh) else 16384
    case = DecodingCase(Shape(4, slots, 8, 2, 128, "bfloat16"), mesh, ragged=True)
    step = case.contender(
        "it", lambda q, k, v, at: attend(q, k, v, is_causal=True, query_offset=at)
    )
    return {"error": step.stats["error"]}


def _with_options(
    attend: Attend,
    options: dict[str, Any],  # Keywords that the reference shares with `attend`.
    shape: Shape,
    spread: float = 1.0,
    dropout_scale: float | np.ndarray = 1.0,
) -> Row:
    """Checks ``attend`` with ``options``. ``spread`` is the logits' standard deviation."""
    rng = np.random.default_rng(0)
    query, key, value, d_out = (
        rng.standard_normal((shape.batch, shape.length, n, shape.head_dim)).astype(shape.dtype)
        for n in (shape.heads, shape.kv_heads, shape.kv_heads, shape.heads)
    )
    inputs = (spread * query).astype(shape.dtype), key, value
    expected = reference.attention(*inputs, d_out, **options, dropout_scale=dropout_scale)
    results = jax.jit(partial(_both_passes, partial(attend, **options)))(d_out, *inputs)
    found = zip(results, ("out", "query", "key", "value"), strict=True)
    return _within_tolerance(
        max(reference.error(x, expected[name]) for x, name in found), shape.dtype
    )


def _padding_mask(attend: Attend) -> Row:
    """One row is padded on the left, and one on the right."""
    slots = np.arange(384)
    mask = np.stack([slots >= 150, slots < 201])[:, None, None]
    return _with_options(attend, {"mask": mask}, Shape(2, 384, 4, 2, 128, "bfloat16"))


def _soft_cap(attend: Attend) -> Row:
    """The cap magnifies an approximate tanh's error, and float16's tolerance shows it."""
    options = {"is_causal": True, "logits_soft_cap": 50.0}
    return _with_options(attend, options, Shape(1, 384, 4, 2, 128, "float16"), spread=4.0)


def _mask_from_functions(attend: Attend) -> Row:
    where = np.arange(640)
    images = (where // 200 + 1) * (where % 200 < 150)
    dilated = masks.from_function(lambda q, k: (q - k) % 3 != 1)
    mask = masks.bidirectional_spans(images) & dilated | masks.prefix_lm(np.array([70]))
    mask &= masks.window(300, None)

    def with_mask(*inputs: jax.Array, mask: object, rule: masks.Mask = mask) -> jax.Array:
        return attend(*inputs, mask=rule)

    return _with_options(
        with_mask, {"mask": mask.to_array(640)}, Shape(1, 640, 4, 2, 128, "bfloat16")
    )


def _cudnn_tiles(_: Attend) -> Row:
    """Partial results of cuDNN are merged, and its backward pass is given the merged residual."""
    keywords: dict[str, Any] = {
        "schedule": "charm",
        "layout": "zigzag",
        "topology": Topology(2),
        "shards": 4,
    }

    def attend(*inputs: jax.Array, is_causal: bool) -> jax.Array:
        dealt = (to_layout(x, "zigzag", 4) for x in inputs)
        out = on_one_device(*dealt, is_causal=is_causal, implementation="cudnn", **keywords)
        return from_layout(out, "zigzag", 4)

    return _with_options(attend, {"is_causal": True}, Shape(1, 1024, 4, 2, 128, "bfloat16"))


def _features(attend: Attend) -> Row:
    """Checks all the features that the Pallas kernel has built in, in one call."""
    length = 300
    options = {
        "local_window_size": (200, 20),
        "segment_ids": np.sort(np.random.default_rng(0).integers(0, 2, (2, length))),
        "key_value_seq_lengths": np.array([length, 250]),
        "logits_soft_cap": 4.0,
        "alibi_slopes": np.array([0.1, 0.01, 0.001, 0], "float32"),
        "sinks": np.arange(4, dtype="float32"),
    }
    attend = partial(attend, dropout_rate=0.25, dropout_rng=jax.random.key(0))
    # With flat logits and the identity for values, the output is the dropout mask.
    identity = np.broadcast_to(np.eye(length, dtype="float32")[:, None], (2, length, 2, length))
    flat = (np.zeros((2, length, n, 1), "float32") for n in (4, 2))
    kept = np.asarray(attend(*flat, identity, implementation="xla")).swapaxes(1, 2) > 0
    shape = Shape(2, length, 4, 2, 64, "bfloat16")
    return _with_options(attend, options, shape, dropout_scale=kept / 0.75)


def _schedules(mesh: Mesh) -> Iterator[Check]:
    """A check for each named schedule. A lone device runs every tile of an 8-way plan itself."""
    data, shards, tensor = mesh.shape.values()
    attend: Attend = partial(
        dot_product_attention,
        mesh=mesh,
        batch_axis_name="data",
        head_axis_name="tensor",
        topology=topologies.bare_groups_of(mesh),
    )
    if mesh.size == 1:
        shards = EMULATED_SHARDS
        attend = partial(on_one_device, shards=shards, topology=Topology(shards // 2))
    length = shards * (8 if devices.on_cpu(mesh) else 256)
    dtype = devices.usual_dtype(mesh)
    shape = Shape(2 * data, length, 8 * tensor, 4 * tensor, 64, dtype, True, None, "zigzag")
    case = functools.cache(lambda: AttentionCase(shape, mesh, shards))
    where = f"{shards} shards{' on one device' * (mesh.size == 1)}"
    for name in schedules.NAMED:
        scheduled = partial(attend, schedule=name, layout="zigzag")
        yield Check("schedule", f"{name}, {where}", partial(_accuracy, case, scheduled))


def _linear_attention(mesh: Mesh) -> Iterator[Check]:
    """Each kernel of the gated delta rule, with the exchange of states between the shards."""
    data, shards, tensor = mesh.shape.values()
    shape = Shape(data, 384 * shards, 4 * tensor, 2 * tensor, 128, "bfloat16", layout="zigzag")
    case = functools.cache(lambda: linear_case.LinearCase(shape, mesh))

    def attempt(name: str) -> Row:
        return {"error": case().contenders(name)[0].stats["error"]}

    for name in ("pallas", "xla"):
        what = f"gated delta rule on {name}, bfloat16, {shards} shard(s)"
        skip = linear_case.why_unavailable(name, shape, mesh)
        yield Check("linear", what, partial(attempt, name), skip)
