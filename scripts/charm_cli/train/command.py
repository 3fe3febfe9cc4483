"""``charm-jax train``"""

import typer

from charm_cli._base import flags
from charm_cli.runtime import devices, startup
from charm_cli.train.options import TrainOptions


@flags.grouped
def train(options: TrainOptions) -> None:
    """Train or fine-tune the GPT. With no flags, a small one on Python's own documentation."""
    where = startup.DeviceFlags(
        options.mesh, options.coordinator, options.processes, options.process_id, options.slurm
    )
    timeout = options.peer_timeout or devices.PEER_TIMEOUT
    with startup.started(where, absent_gpu=options.gpu, peer_timeout=timeout) as mesh:
        from charm_cli.train.run import run

        status = run(options, mesh)
    raise typer.Exit(status)
