"""``charm-jax bench kernel``"""

import functools
import importlib.util
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from charm_cli import devices, flags, timing
from charm_cli.attention_case import TOLERANCES, Case
from charm_cli.bench_report import Report
from charm_cli.flags import Shape, Shapes
from charm_cli.output import Mistake, mistakes
from charm_cli.timing import Contender, WrongResult
from charm_jax import dot_product_attention, positions, reference
from charm_jax.arguments import window
from charm_jax.kernels import table
from charm_jax.kernels.interface import Cotangent, Gradients, Rules, Tile, Tokens
from charm_jax.planner.estimate import describe

CONTENDERS = ("cudnn", "jax.nn", "torch", "xla", "pallas")
MOST_SCORE_BYTES = 2**32  # jax.nn holds several whole score matrices.


def sweep(shapes: Shapes, mesh: Mesh, **changes: Any) -> list[Shape]:
    if shapes.layout != "contiguous":
        raise Mistake(f"--layout {shapes.layout} orders shards, and this is one device; drop it")
    defaults: dict[str, Any] = {"batch": [1], "length": [4096], "heads": [8], "head_dim": [64]}
    if not devices.on_cpu(mesh):
        defaults = {"batch": [2], "length": [4096, 8192, 16384], "heads": [16], "head_dim": [128]}
    found = list(shapes.sweep(**defaults | changes, dtype=devices.usual_dtype(mesh)))
    with mistakes():
        for shape in found:
            describe(1, **shape._asdict())
    return found


def run(report: Report, mesh: Mesh, shapes: Shapes, wanted: str | None, shards: int | None) -> None:
    names = flags.choices("--contenders", wanted, CONTENDERS) if wanted else CONTENDERS
    for shape in sweep(shapes, mesh):
        reasons = {name: why_not(name, shape, mesh) for name in names}
        for name in filter(reasons.get, names):
            if wanted:
                raise Mistake(f"--contenders {name} can't run: {reasons[name]}; leave it out")
            if (note := f"{name} is left out: {reasons[name]}.") not in report.notes:
                report.notes.append(note)
        if shards and shape.length % (2 * shards):
            raise Mistake(f"--shards {shards} needs a length that {2 * shards} divides")
        case = Case(shape, mesh)
        entered = [c for name in names if not reasons[name] for c in contenders(name, case)]
        report.race(shape.label(), entered)
        if shards:
            report.race(f"{shape.label()}, share of {shards}", _share_of_a_plan(case, shards))


def why_not(name: str, shape: Shape, mesh: Mesh) -> str | None:
    chip = devices.chip(mesh)
    if name == "torch":
        if not devices.on_cpu(mesh) or shape.local_window_size:
            return "it is timed only on CPU, and without a window"
        return None if importlib.util.find_spec("torch") else "it is not installed"
    if name == "jax.nn" and 4 * shape.batch * shape.heads * shape.length**2 > MOST_SCORE_BYTES:
        return "it would need too much memory for its scores"
    if name in table.NAMES:
        return table.refusal(name, chip, table.sample_tile(shape.dtype, shape.head_dim))
    if name == "cudnn":
        if chip.platform != "cuda" or (chip.capability or (0, 0)) < (8, 0):
            return f"it needs a GPU of NVIDIA's, Ampere or later, not {chip}"
        if shape.dtype == "float32":
            return "it needs bfloat16 or float16"
    return None


def contenders(name: str, case: Case) -> list[Contender]:
    if name == "torch":
        return _torch(case)
    if name in ("xla", "pallas"):
        attend: Any = functools.partial(dot_product_attention, implementation=name, mesh=case.mesh)
    else:
        backend = "cudnn" if name == "cudnn" else "xla"
        attend = functools.partial(jax.nn.dot_product_attention, implementation=backend)
    # A GPU's default of TF32 would fail the check in float32.
    precision = "highest" if case.shape.dtype == "float32" else None
    with mistakes(), jax.default_matmul_precision(precision):
        return case.contenders(name, functools.partial(attend, **case.options))


def _torch(case: Case) -> list[Contender]:
    import torch

    def tensor(x: jax.Array) -> Any:
        heads_first = np.asarray(x, np.float32).swapaxes(1, 2).copy()
        return torch.from_numpy(heads_first).to(getattr(torch, case.shape.dtype))

    inputs, d_out = [tensor(x).requires_grad_() for x in case.inputs], tensor(case.cotangent)
    query, key, value = inputs

    def attend() -> Any:
        causal, grouped = case.shape.is_causal, case.shape.heads != case.shape.kv_heads
        return torch.nn.functional.scaled_dot_product_attention(
            query, key, value, is_causal=causal, enable_gqa=grouped
        )

    out = attend()
    gradients = functools.partial(torch.autograd.grad, out, inputs, retain_graph=True)
    results = (out, *gradients(tensor(case.sparse_cotangent)))
    return case.checked(
        [
            Contender("torch", "forward", attend),
            Contender("torch", "backward", lambda: gradients(d_out)),
        ],
        [jnp.asarray(x.detach().float().numpy().swapaxes(1, 2)) for x in results],
    )


def _share_of_a_plan(case: Case, shards: int) -> list[Contender]:
    """One zigzag shard's queries against all the keys: in one call, and a shard at a time."""
    shape, (query, key, value) = case.shape, case.inputs
    rules = Rules(shape.head_dim**-0.5, *window(shape.is_causal, shape.local_window_size))
    where = jnp.asarray(positions(shape.length, "zigzag", shards))[None]
    tokens = shape.length // shards
    query, d_out, rows = query[:, :tokens], case.cotangent[:, :tokens], Tokens(where[:, :tokens])

    def tiles(count: int) -> list[Tile]:
        parts = zip(*(jnp.split(x, count, 1) for x in (key, value, where)), strict=True)
        return [Tile(query, k, v, rows, Tokens(columns)) for k, v, columns in parts]

    kernel = table.choose(None, devices.chip(case.mesh), tiles(1)[0], rules).row.kernel

    def forward(tiles: list[Tile]) -> Any:
        return functools.reduce(lambda total, tile: kernel.forward(tile, rules, total), tiles, None)  # type: ignore[arg-type, return-value]

    def backward(tiles: list[Tile], cotangent: Cotangent) -> Any:
        sums = [Gradients()]
        for tile in tiles:
            sums.append(kernel.backward(tile, rules, cotangent, Gradients(sums[-1].query)))
        return sums[-1].query, [each[1:3] for each in sums[1:]]

    out, lse = forward(tiles(1))
    cotangent = Cotangent(d_out, lse, (d_out * out).sum(-1).swapaxes(1, 2))
    entered = []
    expected: dict[str, np.ndarray] = {}
    for name, count in (("one call", 1), (f"{shards} tiles", shards)):
        for function, arguments in (
            (forward, [tiles(count)]),
            (backward, [tiles(count), cotangent]),
        ):
            compiled, facts = timing.compile_for(function, *arguments)
            run, phase = functools.partial(compiled, *arguments), function.__name__
            found = np.asarray(run()[0], np.float64)
            if reference.error(found, expected.setdefault(phase, found)) > TOLERANCES[shape.dtype]:
                raise WrongResult(f"{name} and one call disagree {phase}")
            entered.append(Contender(name, phase, run, facts))
    return entered
