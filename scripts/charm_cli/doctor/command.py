"""The flags of ``charm-jax doctor``, and the loop that runs and prints its checks."""

import functools
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from charm_cli._base import flags, output
from charm_cli._base.output import Json
from charm_cli.runtime import cuda, startup, topologies
from charm_cli.runtime.startup import DeviceFlags

if TYPE_CHECKING:
    from jax.sharding import Mesh

GROUPS = ("main", "kernel", "schedule", "linear", "speed", "nvlink")
METHOD = "Errors are the worst of the output and the gradients, relative to float64."


@flags.grouped
def doctor(
    context: typer.Context,
    where: DeviceFlags,
    only: Annotated[
        str | None, typer.Option(help=f"Some of the checks, of {','.join(GROUPS)}.")
    ] = None,
    save_topology: Annotated[
        Path | None, typer.Option(help="Also measure the mesh, and write its topology here.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Check every kernel and schedule on the devices at hand. Exits with 1 if one fails."""
    flags.check_output("--save-topology", save_topology)
    groups = GROUPS if only is None else flags.choices("--only", only, GROUPS)
    try:
        with startup.started(where, context.obj, strict_cuda=True) as mesh:
            failed = _run_checks(mesh, groups, save_topology, as_json)
    except cuda.StartFailure as failure:  # Checks on the CPU would say nothing of the GPUs.
        failed, result = True, f"FAILED: {failure}"
        print(output.harmless(result), file=sys.stderr if as_json else sys.stdout)
        if as_json:
            row = {"check": "start", "what": "CUDA", "result": result}
            output.print_json({"hardware": "none", "rows": [row]})
    raise typer.Exit(failed)


def _run_checks(
    mesh: "Mesh", groups: Sequence[str], save_topology: Path | None, as_json: bool
) -> bool:
    """Prints each check as it runs, and tells whether any failed."""
    import jax

    from charm_cli.doctor.checks import HUNG, Check, all_checks

    checks = [check for check in all_checks(mesh) if check.group in groups]
    if save_topology is not None:
        measure = functools.partial(_save_topology, mesh, save_topology)
        checks.append(Check("topology", str(save_topology), measure))
    checks.sort(key=lambda check: check.seconds is not None)  # No check could follow a hang.

    def say(text: str, end: str = "\n") -> None:
        if jax.process_index() == 0:
            print(text, end=end, file=sys.stderr if as_json else sys.stdout, flush=True)

    say(f"{startup.hardware(mesh)}\n{METHOD}\n")
    rows, width = [], max(len(check.what) for check in checks)
    for check in checks:
        # The name comes first, so that a hang or a crash shows where it happened.
        say(f"{check.group:<8}  {output.harmless(check.what):<{width}}  ", end="")
        found = check.run()
        say(_in_words(found))
        rows.append({"check": check.group, "what": check.what, **found})
    failed = sum(str(row["result"]).startswith("FAILED") for row in rows)
    say(f"\n{failed} of {len(rows)} checks FAILED" if failed else "\nNo check failed.")
    if skipped := sum(check.skip is not None for check in checks):
        say(f"{skipped} of {len(rows)} were skipped.")
    if as_json:
        output.print_json({"hardware": startup.hardware(mesh), "rows": rows})
    if any(row["result"] == HUNG for row in rows):  # An orderly exit would wait for the kernel.
        sys.stdout.flush()
        os._exit(1)
    return bool(failed)


def _save_topology(mesh: "Mesh", path: Path) -> output.Row:
    import jax

    topology = topologies.of_mesh("measure", mesh)
    if jax.process_index() == 0:
        topology.save(path)
    return {}


def _in_words(found: output.Row) -> str:
    figures = (f"{k.replace('_', ' ')} {output.cell(v)}" for k, v in found.items() if k != "result")
    return ", ".join([str(found["result"]), *figures])
