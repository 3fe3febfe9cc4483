"""``charm-jax train``"""

import inspect
import math
import os
import traceback
from typing import Any, NoReturn

import typer

from charm_cli._base.output import Mistake, say
from charm_cli.runtime import devices, session
from charm_cli.train.options import PEER_TIMEOUT, Options


def train(**flags: Any) -> None:
    """Train or fine-tune the GPT. With no flags, a small one on Python's own documentation."""
    options = Options(**flags)
    sizes = devices.parse_mesh(options.mesh)
    import jax

    # JAX's own handler would swallow a SIGTERM that comes before the first step.
    jax.config.update("jax_enable_preemption_service", False)
    if options.gpu is not None:  # The CUDA plugin then loads without a driver, and takes no GPU.
        jax.config.update("jax_platforms", "cpu")
    devices.start(
        math.prod(sizes.values()) if sizes else None,
        options.coordinator,
        options.processes,
        options.process_id,
        options.slurm,
        heartbeat_timeout_seconds=options.peer_timeout or PEER_TIMEOUT,
    )
    from charm_cli.train.run import run

    several = jax.process_count() > 1
    try:
        with session.only_results_on_stdout():
            status = run(options)
    except BaseException as error:
        if several:
            _abandon(error)
        raise
    raise typer.Exit(status)


def _abandon(error: BaseException) -> NoReturn:
    """An ordinary exit would wait minutes for processes that are dead, or waiting for this one."""
    mistake = isinstance(error, Mistake)
    if not mistake:
        traceback.print_exception(error)
    message = error if mistake else "this process or another failed; the same command resumes"
    say(f"error: {message}")
    os._exit(2 if mistake else 1)


# Typer reads the flags from the signature.
train.__signature__ = inspect.signature(Options)  # type: ignore[attr-defined]
train.__annotations__ = Options.__annotations__
