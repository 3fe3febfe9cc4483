"""`fuse`: traces a function, and runs it again with its chains replaced."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

import jax
from jax import Array
from jax.extend import core
from jax.typing import DTypeLike

from cais_jax.graph import chains, row_ops
from cais_jax.graph.chains import Chain, FuseOptions
from cais_jax.graph.program import Node, Program, equations_within
from cais_jax.graph.report import COLLECTIVES, Finding, Report, of_chain, of_collective
from cais_jax.matmuls import arguments
from cais_jax.matmuls.modes.table import Mode
from cais_jax.switch.settings import Switch
from charm_jax._base.compat import equations
from charm_jax._base.compat.equations import AnyJaxpr

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

# Control flow whose bodies are fused too, with the parameters that hold the bodies' jaxprs.
BODIES = {
    "scan": ("jaxpr",),
    "remat2": ("jaxpr",),
    "checkpoint": ("jaxpr",),
    "cond": ("branches",),
    "while": ("cond_jaxpr", "body_jaxpr"),
}


def fuse(
    fn: Callable[Arguments, Result],
    *,
    mode: Mode = "overlap",
    switch: Switch | None = None,
    tiles: int | None = None,
    partial_dtype: DTypeLike | None = None,
    report: Callable[[Report], object] | None = None,
) -> Callable[Arguments, Result]:
    """``fn``, with its matmuls fused with the ``psum_scatter`` and ``all_gather`` beside them.

    A chain is a matmul, ``lax.psum_scatter``, any row-wise operations, ``lax.all_gather`` and the
    matmuls that read it, or either collective with its matmuls alone. Each runs as the dataflow
    optimiser's pipeline, in both passes, and everything else runs as written. Call the result
    inside ``jax.shard_map``.

    Args:
        fn: It is traced, as under ``jax.jit``, but its arguments may be anything.
        mode, switch: As in `all_gather_matmul`.
        tiles: As in `matmul_norm_matmul`, for chains that have both collectives.
        partial_dtype: The dtype in which partial sums are sent, in both passes. By default the one
            in which ``fn`` sends them.
        report: Called each time that ``fn`` is traced, with a printable tuple that says what was
            fused, and why the other collectives were not. Try ``report=print``.
    """
    for name, value in {"fn": fn, "report": print if report is None else report}.items():
        if not callable(value):
            raise ValueError(f"{name} is {value!r}; give a function")
    arguments.tile_count(tiles, mode, 0)
    switch, dtype = arguments.switch_for(mode, switch), arguments.float_dtype(partial_dtype)
    settings = FuseOptions(mode, switch, tiles, dtype)

    @functools.wraps(fn, updated=())
    def fused(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        if not jax.sharding.get_abstract_mesh().manual_axes:
            raise ValueError(
                "a fused function was called outside jax.shard_map; write"
                " jax.shard_map(cais_jax.fuse(fn), ...)"
            )
        # As constants, arguments need not be arrays, and Python values stay what they are.
        jaxpr, shapes = jax.make_jaxpr(lambda: fn(*args, **kwargs), return_shape=True)()
        findings: list[Finding] = []
        results = _run(jaxpr, settings, findings)
        if report is not None:
            report(Report(findings))
        return jax.tree.unflatten(jax.tree.structure(shapes), map(_as_array, results))

    return fused


def _run(
    jaxpr: AnyJaxpr, settings: FuseOptions, findings: list[Finding], *inputs: Any
) -> list[Any]:
    """Evaluates ``jaxpr`` with its chains fused, and appends what it did to ``findings``."""
    program = Program(jaxpr, _worth_inlining)
    steps, left = chains.find(program)
    values = program.constants | dict(zip(program.inputs, inputs, strict=True))
    for step in steps:
        if isinstance(step, Chain):
            findings.append(of_chain(step, step.tiles(settings)))
            chains.run(program, step, settings, values)
            continue
        node = step
        if node.name in COLLECTIVES:
            reason = left.get(node, "its result is typed as invariant; drop to=")
            findings.append(of_collective(node.equation, reason))
        changes = _fused_bodies(node, settings, findings)
        results = equations.bind(node.equation, [values[x] for x in node.inputs], **changes)
        values.update(zip(node.outputs, results, strict=True))
    return [values[x] for x in program.outputs]


def _fused_bodies(node: Node, settings: FuseOptions, findings: list[Finding]) -> dict[str, Any]:
    """New parameters for a loop, ``cond`` or ``checkpoint``, with its body fused."""
    inside = [each for body in core.jaxprs_in_params(node.params) for each in _collectives(body)]
    if not inside or node.name not in BODIES:
        reason = f"it is inside a {node.name.removesuffix('_call')}, which is left as written"
        findings += (of_collective(equation, reason) for equation in inside)
        return {}

    def rewrite(body: AnyJaxpr | Sequence[AnyJaxpr]) -> AnyJaxpr:
        if isinstance(body, Sequence):
            return tuple(map(rewrite, body))
        return equations.retraced(body, functools.partial(_run, body, settings, findings))

    return {name: rewrite(node.params[name]) for name in BODIES[node.name]}


def _collectives(jaxpr: AnyJaxpr) -> list[core.JaxprEqn]:
    return [each for each in equations_within(jaxpr) if each.primitive.name in COLLECTIVES]


def _worth_inlining(jaxpr: AnyJaxpr) -> bool:
    names = {equation.primitive.name for equation in equations_within(jaxpr)}
    return row_ops.may_be_row_wise(jaxpr) or not names.isdisjoint(("dot_general", *COLLECTIVES))


def _as_array(x: Any) -> Array:
    """Converts a result that is a literal of the jaxpr, and so a plain scalar."""
    return x if isinstance(x, Array) else jax.numpy.asarray(x)
