"""``charm-jax export``"""

import math
from pathlib import Path
from typing import Annotated

import typer

from charm_cli._base import flags
from charm_cli._base.errors import UsageError
from charm_cli._base.output import say
from charm_cli.runtime import models, startup


@flags.grouped
def export(
    source: models.ModelSource,
    output: Annotated[Path | None, typer.Option(help="A new or empty folder.")] = None,
    dtype: Annotated[str, typer.Option(help="Of the weights: float32 or bfloat16.")] = "float32",
    max_file_gb: Annotated[float, typer.Option(help="The most in one file of weights.")] = 5.0,
    adapter_only: Annotated[
        bool, typer.Option("--adapter-only", help="Write only the LoRA adapter, for PEFT.")
    ] = False,
) -> None:
    """Write a checkpoint as a folder that transformers loads, and any LoRA adapter for PEFT."""
    if output is None:
        raise UsageError("give --output: a new or empty folder")
    if not 1e-9 <= max_file_gb < math.inf:
        raise UsageError(f"--max-file-gb {max_file_gb} is no size; give one such as 5")

    from charm_models.hf.export import Export
    from charm_models.parallel.parallelism import Parallelism
    from charm_models.training import pretrained

    target = Export(output, dtype, round(max_file_gb * 1e9), adapter_only)
    with startup.started(startup.DeviceFlags(None), cpu_devices=1) as mesh, models.loading():
        source.load_config()  # Its mistakes come before the tokenizer's.
        tokenizer = source.load_tokenizer()
        pretrained.export_files(source.name, target, tokenizer, Parallelism(mesh), source.base)
    say(f"exported to {output}")
