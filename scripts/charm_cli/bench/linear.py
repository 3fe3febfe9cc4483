"""``charm-jax bench linear``: the gated delta rule's kernels, on one device or sharded."""

from jax.sharding import Mesh

from charm_cli._base import flags
from charm_cli._base.errors import UsageError, usage_errors
from charm_cli._base.flags import Shape, ShapeFlags
from charm_cli.baselines.attention_case import TOLERANCES
from charm_cli.baselines.linear_case import CONTENDERS, LinearCase, why_unavailable
from charm_cli.bench.report import Report
from charm_cli.runtime import devices, limits
from charm_jax import positions


def run(report: Report, mesh: Mesh, shapes: ShapeFlags, wanted: str | None) -> None:
    names = flags.choices("--contenders", wanted, CONTENDERS) if wanted else CONTENDERS
    tokens, heads = (512, 4) if devices.on_cpu(mesh) else (8192, 32)
    defaults = {"batch": [mesh.shape["data"]], "length": [tokens * mesh.shape["seq"]]}
    defaults |= {"heads": [heads], "head_dim": [128]}
    if not shapes.heads:
        defaults["kv_heads"] = [heads // 2]
    chosen = list(shapes.sweep(devices.usual_dtype(mesh), **defaults))
    for shape in chosen:  # Every mistake shows before anything is measured.
        _check(shape, mesh)
        for name in names:
            if reason := why_unavailable(name, shape, mesh):
                if wanted:
                    raise UsageError(f"--contenders {name} can't run: {reason}; leave it out")
                report.note(f"{name} is left out: {reason}.")
    for shape in chosen:
        case = LinearCase(shape, mesh)
        available = [name for name in names if not why_unavailable(name, shape, mesh)]
        with usage_errors():
            contenders = [each for name in available for each in case.contenders(name)]
        report.benchmark(shape.label(), contenders)


def _check(shape: Shape, mesh: Mesh) -> None:
    flags.choice("--dtype", shape.dtype, [name for name in TOLERANCES if name != "float64"])
    if shape.heads % shape.kv_heads:
        raise UsageError(f"--kv-heads {shape.kv_heads} must divide --heads {shape.heads}")
    limits.check_memory(shape.label(), shape.least_bytes(), mesh)
    with usage_errors():
        positions(shape.length, shape.layout, mesh.shape["seq"])
