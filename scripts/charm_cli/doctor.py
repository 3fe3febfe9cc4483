"""``charm-jax doctor``"""

from pathlib import Path
from typing import Annotated

import typer

from charm_cli import flags, output, session
from charm_cli.output import Json, mistakes
from charm_cli.session import Where


@flags.grouped
def doctor(
    context: typer.Context,
    where: Where,
    save_topology: Annotated[
        Path | None, typer.Option(help="Also measure the mesh, and write its topology here.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Check every kernel and schedule on the devices at hand. Exits with 1 if one fails."""
    flags.check_output("--save-topology", save_topology)
    with session.started(where, context) as mesh:
        import jax

        from charm_cli import doctor_checks

        if save_topology is not None:
            topology = session.find_topology("measure", mesh)
            if jax.process_index() == 0:
                with mistakes():
                    topology.save(save_topology)
        rows = list(doctor_checks.run(mesh))
        if as_json:
            output.print_json({"hardware": session.hardware(mesh), "rows": rows})
        else:
            method = "Errors are the worst of output, dQ, dK and dV, relative to float64."
            output.print_table(rows, session.hardware(mesh), method)
    raise typer.Exit(any(row["result"].startswith("FAILED") for row in rows))
