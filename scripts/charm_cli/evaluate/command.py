"""``charm-jax evaluate``"""

import dataclasses
from pathlib import Path
from typing import Annotated

import typer

from charm_cli._base import flags
from charm_cli._base.errors import UsageError
from charm_cli._base.output import Json
from charm_cli.runtime import corpora, devices, models, startup
from charm_cli.runtime.limits import MOST_SIZE

LENGTH = 2048


@dataclasses.dataclass(frozen=True)
class EvaluateOptions:
    # fmt: off
    data: Annotated[list[Path] | None, typer.Option(
        help="As for train; may repeat. Default: Python's manual.")] = None
    field: Annotated[str | None, typer.Option(help=corpora.FIELD)] = None
    format: Annotated[str | None, typer.Option(help=corpora.FORMAT)] = None
    token_dtype: Annotated[str | None, typer.Option(help=corpora.TOKEN_DTYPE)] = None
    cache_dir: Annotated[Path | None, typer.Option(help="Keep tokenized data here.")] = None
    length: Annotated[int | None, typer.Option(min=1, max=MOST_SIZE,
        help=f"Of a sequence. Default: {LENGTH} or the longest chat, up to the model's.")] = None
    batch: Annotated[int | None, typer.Option(min=1, max=MOST_SIZE,
        help="Sequences at a time. Default: one for each data shard.")] = None
    batches: Annotated[int | None, typer.Option(min=1,
        help="Stop after this many. Default: all the data.")] = None
    rotary_base: models.RotaryBase = None
    rotary_scaling: models.RotaryScaling = None
    mesh: devices.MeshFlag = None
    dtype: models.Dtype = None
    json: Json = False
    # fmt: on

    def __post_init__(self) -> None:
        for name in ("field", "format", "token_dtype", "cache_dir"):
            if getattr(self, name) is not None and not self.data:
                raise UsageError(f"{flags.flag_name(name)} does nothing without --data; add that")


@flags.grouped
def evaluate(source: models.ModelSource, options: EvaluateOptions) -> None:
    """Measure a model's loss and perplexity on data: in all, and by position in the sequence."""
    with startup.started(startup.DeviceFlags(options.mesh), cpu_devices=1) as mesh:
        from charm_cli.evaluate.run import run

        run(source, options, mesh)
