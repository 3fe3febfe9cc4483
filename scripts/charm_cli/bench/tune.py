"""``charm-jax bench kernel --tune``: finds and saves the Pallas kernels' fastest block sizes."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import replace

from jax.errors import JaxRuntimeError
from jax.sharding import Mesh

from charm_cli._base.errors import UsageError
from charm_cli._base.flags import ShapeFlags
from charm_cli.baselines.attention_case import AttentionCase
from charm_cli.bench.kernel import sweep
from charm_cli.bench.report import Report
from charm_cli.runtime import devices
from charm_cli.runtime.timing import WrongResult
from charm_jax import dot_product_attention
from charm_jax.kernels import table
from charm_jax.kernels.pallas import PallasKernel, Tuning, tuning, tuning_files


def run(report: Report, mesh: Mesh, shapes: ShapeFlags) -> None:
    family = table.family(devices.chip(mesh))
    if family is None:
        raise UsageError(f"--tune times the Pallas kernel; run it on {table.SERVED}")
    if reason := table.refusal("pallas", devices.chip(mesh)):
        raise UsageError(f"--tune times the Pallas kernel, and {reason}")
    found = sweep(shapes, mesh, length=[8192], head_dim=list(tuning.HEAD_SIZES))
    if len({tuning.padded_head_size(shape.head_dim) for shape in found}) < len(found):
        raise UsageError("--tune keeps one entry for each head size; give the other sizes once")
    for shape in found:
        seconds = functools.partial(_seconds, report, AttentionCase(shape, mesh), family)
        # Saved first as it stands, so that a file that can't be written costs no timing.
        tuning.save(tuning.default(shape.head_dim, family), shape.head_dim, family)
        tuning.save(fastest(shape.head_dim, family, seconds), shape.head_dim, family)
    report.notes.append(f"The fastest blocks are now in {tuning_files.user_file()}.")


def fastest(
    head_size: int, family: str, seconds: Callable[[str, list[Tuning]], Mapping[Tuning, float]]
) -> Tuning:
    """Times each kernel's candidate blocks with ``seconds``, and combines the winners.

    The kernels run one after another, so each can be tuned alone.
    """
    best = tuning.default(head_size, family)
    for kernel, options in tuning.candidates(head_size, family).items():
        if times := seconds(kernel, options):
            best = replace(best, **{kernel: getattr(min(times, key=times.__getitem__), kernel)})
    return best


def _seconds(
    report: Report, case: AttentionCase, family: str, kernel: str, options: list[Tuning]
) -> dict[Tuning, float]:
    contenders = {}
    for option in options:
        blocks = getattr(option, kernel)
        name = f"{blocks.rows} x {blocks.columns}, {blocks.stages} stages"
        apart = kernel.endswith("gradient")  # Such kernels run only where dQ has its own.
        candidate = PallasKernel(tuning=option, architecture=family, deterministic=apart)
        attend = functools.partial(
            dot_product_attention,
            **case.options,
            mesh=case.mesh,
            implementation=candidate,
        )
        try:
            contenders[option] = case.contenders(name, attend)[kernel != "forward"]
        except (WrongResult, ValueError, JaxRuntimeError) as error:
            report.notes.append(f"{kernel} {name} is left out: {str(error).splitlines()[0]}")
    report.benchmark(f"{case.shape.label()}, {kernel}", list(contenders.values()))
    return {option: contender.median for option, contender in contenders.items()}
