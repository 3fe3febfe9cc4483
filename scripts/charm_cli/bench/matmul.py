"""``charm-jax bench matmul``"""

import functools
import itertools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array, P
from jax.sharding import Mesh, NamedSharding

import cais_jax
from cais_jax.modes import Mode
from charm_cli._base.mistakes import Mistake, mistakes
from charm_cli.bench.report import Report
from charm_cli.contenders.attention_case import TOLERANCES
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


def run(
    report: Report, mesh: Mesh, sizes: Sequence[list[int]], modes: Sequence[Mode], dtype: str | None
) -> None:
    with mistakes():
        dtype = checked_dtype("--dtype", dtype or devices.usual_dtype(mesh)).name
    shapes = list(itertools.product(*sizes))
    for tokens, width, hidden in shapes:
        elements = tokens * width + width * hidden + tokens * hidden
        limits.check_memory(f"{tokens} x {width} x {hidden}", limits.HALF * elements, mesh)
        if tokens % mesh.size or hidden % mesh.shape["tensor"]:
            raise Mistake(
                f"--tokens {tokens} and --hidden {hidden} must be multiples of {mesh.size} and"
                f" {mesh.shape['tensor']}, to divide over the mesh"
            )
    for (tokens, width, hidden), name in itertools.product(shapes, OPERATORS):
        inner, outer = (width, hidden) if name == "all_gather_matmul" else (hidden, width)
        contenders = _contenders(mesh, name, (tokens, inner, outer), modes, dtype)
        report.race(f"{name} {tokens} x {inner} x {outer}", contenders)


def _contenders(
    mesh: Mesh, name: str, sizes: tuple[int, int, int], modes: Sequence[Mode], dtype: str
) -> list[timing.Contender]:
    (tokens, inner, outer), (options, *specs) = sizes, OPERATORS[name]

    def draw() -> list[Array]:
        shapes = (tokens, inner), (inner, outer), (tokens, outer)
        return [
            jax.random.normal(jax.random.key(i), shape, dtype) for i, shape in enumerate(shapes)
        ]

    x, w, d_out = jax.jit(draw, out_shardings=[NamedSharding(mesh, spec) for spec in specs])()
    contenders = []
    for mode in modes:
        operator = functools.partial(
            getattr(cais_jax, name),
            axis_name="tensor",
            mode=mode,
            precision="highest" if dtype == "float32" else None,
            **options,
        )
        mapped = jax.shard_map(operator, mesh=mesh, in_specs=tuple(specs[:2]), out_specs=specs[2])
        with mistakes():
            forward, backward, results = timing.passes(mode, mapped, (x, w), d_out)
        error = float(_error(x, w, d_out, results(d_out)))
        if not error <= TOLERANCES[dtype]:
            raise WrongResult(f"{name} in {mode} mode is off x @ w by {error:.2g}")
        for contender, matmuls in ((forward, 1), (backward, 2)):
            contender.flops, contender.facts["error"] = 2 * matmuls * tokens * inner * outer, error
        contenders += [forward, backward]
    return contenders


@jax.jit
def _error(x: Array, w: Array, d_out: Array, found: Sequence[Array]) -> Array:
    product = functools.partial(jnp.matmul, precision="highest", preferred_element_type=jnp.float32)
    expected = product(x, w), product(d_out, w.T), product(x.T, d_out)
    pairs = zip(found, expected, strict=True)
    return jnp.stack([jnp.abs(a - b).max() / jnp.abs(b).max() for a, b in pairs]).max()
