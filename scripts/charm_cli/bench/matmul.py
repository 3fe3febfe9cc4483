"""``charm-jax bench matmul``: the collective matmuls in each mode, beside plain XLA."""

import functools
import itertools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array, P, lax
from jax.sharding import Mesh, NamedSharding

import cais_jax
from cais_jax.matmuls.modes.table import Mode
from cais_jax.matmuls.nvlink import support
from charm_cli._base.errors import UsageError, usage_errors
from charm_cli.baselines.attention_case import TOLERANCES
from charm_cli.bench.report import Report
from charm_cli.runtime import devices, limits, timing
from charm_cli.runtime.timing import WrongResult
from charm_jax._base.options import checked_dtype

OTHERS = ("data", "seq")
ROWS, COLUMNS = P((*OTHERS, "tensor")), P(OTHERS, "tensor")
# Each operator's options, and the specs of its input, weight and result.
OPERATORS: dict[str, tuple[dict[str, int], P, P, P]] = {
    "all_gather_matmul": ({"gather_axis": 0}, ROWS, P(None, "tensor"), COLUMNS),
    "matmul_reduce_scatter": ({"scatter_axis": 0}, COLUMNS, P("tensor"), ROWS),
    "matmul_all_reduce": ({}, COLUMNS, P("tensor"), P(OTHERS)),
}
# What a user writes without this library.
PLAIN: dict[str, Callable[[Array, Array], Array]] = {
    "all_gather_matmul": lambda x, w: lax.all_gather(x, "tensor", tiled=True) @ w,
    "matmul_reduce_scatter": lambda x, w: lax.psum_scatter(x @ w, "tensor", tiled=True),
    "matmul_all_reduce": lambda x, w: lax.psum(x @ w, "tensor"),
}
# XLA's own decomposition into permutes and tiles, which it has for GPUs, and not for an all-reduce.
WINDOWED = "xla-windowed"
WINDOWED_OPTIONS = {
    "xla_gpu_threshold_for_windowed_einsum_mib": 0,
    "xla_gpu_multi_streamed_windowed_einsum": True,
}


def run(
    report: Report,
    mesh: Mesh,
    sizes: Sequence[list[int]],
    modes: Sequence[Mode] | None,
    dtype: str | None,
) -> None:
    with usage_errors():
        dtype = checked_dtype("--dtype", dtype or devices.usual_dtype(mesh)).name
    modes = modes or _usual_modes(report, mesh, dtype)
    shapes = list(itertools.product(*sizes))
    for tokens, width, hidden in shapes:
        elements = tokens * width + width * hidden + tokens * hidden
        limits.check_memory(f"{tokens} x {width} x {hidden}", limits.HALF * elements, mesh)
        if tokens % mesh.size or hidden % mesh.shape["tensor"]:
            raise UsageError(
                f"--tokens {tokens} and --hidden {hidden} must be multiples of {mesh.size} and"
                f" {mesh.shape['tensor']}, to divide over the mesh"
            )
    for (tokens, width, hidden), name in itertools.product(shapes, OPERATORS):
        inner, outer = (width, hidden) if name == "all_gather_matmul" else (hidden, width)
        contenders = _contenders(report, mesh, name, (tokens, inner, outer), modes, dtype)
        report.benchmark(f"{name} {tokens} x {inner} x {outer}", contenders)


def _usual_modes(report: Report, mesh: Mesh, dtype: str) -> list[Mode]:
    refused = support.mesh_refusal(mesh, mesh.shape["tensor"])
    if refused is None and dtype in support.OPERAND_DTYPES:
        return ["barrier", "overlap", "auto", "nvlink"]
    report.note(f"nvlink is left out: {refused or 'it needs a --dtype of 16 bits'}.")
    return ["barrier", "overlap", "auto"]


def partitioned(mesh: Mesh, name: str) -> Callable[[Array, Array], Array]:
    """``x @ w`` for XLA to partition, with the batch axis without which its decomposition fails."""
    _, x_spec, w_spec, y_spec = OPERATORS[name]

    def batched(x: Array, spec: P) -> Array:
        spec = P(OTHERS, "tensor") if spec == ROWS else P(OTHERS, None, "tensor")
        return lax.with_sharding_constraint(x, NamedSharding(mesh, spec))

    def matmul(x: Array, w: Array) -> Array:
        x = batched(x.reshape(mesh.size // mesh.shape["tensor"], -1, x.shape[1]), x_spec)
        y = x @ lax.with_sharding_constraint(w, NamedSharding(mesh, w_spec))
        return lax.collapse(batched(y, y_spec), 0, 2)

    return matmul


def _functions(
    report: Report, mesh: Mesh, name: str, modes: Sequence[Mode], dtype: str
) -> dict[str, Callable[[Array, Array], Array]]:
    """Plain XLA comes first, so that speedups are over it. All send partial sums in ``dtype``."""
    options, x_spec, w_spec, y_spec = OPERATORS[name]
    mapped = functools.partial(
        jax.shard_map, mesh=mesh, in_specs=(x_spec, w_spec), out_specs=y_spec
    )
    operator = functools.partial(
        getattr(cais_jax, name), axis_name="tensor", partial_dtype=dtype, **options
    )
    functions = {"xla": mapped(PLAIN[name])}
    if mesh.devices.flat[0].platform != "gpu":
        report.note(f"{WINDOWED}, XLA's own decomposition, runs only on GPUs.")
    elif name != "matmul_all_reduce":
        functions[WINDOWED] = partitioned(mesh, name)
    return functions | {mode: mapped(functools.partial(operator, mode=mode)) for mode in modes}


def _contenders(
    report: Report,
    mesh: Mesh,
    name: str,
    sizes: tuple[int, int, int],
    modes: Sequence[Mode],
    dtype: str,
) -> list[timing.Contender]:
    (tokens, inner, outer), (_, *specs) = sizes, OPERATORS[name]

    def draw() -> list[Array]:
        shapes = (tokens, inner), (inner, outer), (tokens, outer)
        return [
            jax.random.normal(jax.random.key(i), shape, dtype) for i, shape in enumerate(shapes)
        ]

    x, w, d_out = jax.jit(draw, out_shardings=[NamedSharding(mesh, spec) for spec in specs])()
    contenders = []
    for label, function in _functions(report, mesh, name, modes, dtype).items():
        options = WINDOWED_OPTIONS if label == WINDOWED else None
        precision = jax.default_matmul_precision("highest" if dtype == "float32" else None)
        try:
            with usage_errors(), precision:
                forward, backward, results = timing.passes(label, function, (x, w), d_out, options)
        except jax.errors.JaxRuntimeError as failure:
            if label != WINDOWED:
                raise
            report.note(f"{label} failed on {name}: {str(failure).splitlines()[0]}")
            continue
        error = float(_error(x, w, d_out, results(d_out)))
        if not error <= TOLERANCES[dtype]:
            raise WrongResult(f"{name} by {label} is off x @ w by {error:.2g}")
        for contender, matmuls in ((forward, 1), (backward, 2)):
            contender.flops, contender.stats["error"] = 2 * matmuls * tokens * inner * outer, error
        contenders += [forward, backward]
    return contenders


@jax.jit
def _error(x: Array, w: Array, d_out: Array, found: Sequence[Array]) -> Array:
    product = functools.partial(jnp.matmul, precision="highest", preferred_element_type=jnp.float32)
    expected = product(x, w), product(d_out, w.T), product(x.T, d_out)
    pairs = zip(found, expected, strict=True)
    return jnp.stack([jnp.abs(a - b).max() / jnp.abs(b).max() for a, b in pairs]).max()
