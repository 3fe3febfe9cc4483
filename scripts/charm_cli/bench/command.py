"""The flags of ``charm-jax bench`` and its subcommands."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from charm_cli._base import documents, flags
from charm_cli._base.errors import UsageError
from charm_cli._base.output import Json
from charm_cli.runtime import startup
from charm_cli.runtime.limits import MOST_TURNS
from charm_cli.runtime.startup import DeviceFlags
from charm_cli.runtime.topologies import TopologyFlag

if TYPE_CHECKING:
    from jax.sharding import Mesh

    from cais_jax.matmuls.modes.table import Mode
    from charm_cli.bench.report import Report

app = typer.Typer(help="Time checked, compiled contenders side by side.")
Modes = Annotated[str | None, typer.Option("--tensor-mode", help="Modes, as barrier,overlap.")]
Dtype = Annotated[str | None, typer.Option(help="Default: bfloat16 on GPU, float32 on CPU.")]


@dataclass(frozen=True)
class TimingFlags:
    """The flags that say how long to time, and how to report."""

    warmup: Annotated[
        int | None, typer.Option(min=0, max=MOST_TURNS, help="Untimed turns. Default: 2.")
    ] = None
    iterations: Annotated[
        int | None, typer.Option(min=1, max=MOST_TURNS, help="Timed turns. Default: 10.")
    ] = None
    as_json: Json = False
    plot: flags.Plot = None
    profile: Annotated[Path | None, typer.Option(help="A folder for an XProf trace.")] = None

    def __post_init__(self) -> None:
        flags.check_plot(self.plot)
        if self.profile is not None and self.profile.is_file():
            raise UsageError(f"--profile {self.profile} is a file; name a folder")

    def report(self, mesh: "Mesh", warmup: int = 2, iterations: int = 10) -> "Report":
        from charm_cli.bench.report import Report

        turns = warmup if self.warmup is None else self.warmup, self.iterations or iterations
        return Report(startup.hardware(mesh), *turns, self.as_json, self.plot, self.profile)


@app.command()
@flags.grouped
def attention(
    context: typer.Context,
    shapes: flags.ShapeFlags,
    where: DeviceFlags,
    timing_flags: TimingFlags,
    schedules: flags.Schedules = None,
    document_lengths: documents.DocumentLengths = None,
    topology: TopologyFlag = None,
    implementation: Annotated[
        str | None, typer.Option(help="xla, pallas or pallas_deterministic.")
    ] = None,
    preset: Annotated[str | None, typer.Option(help="'paper': its shapes and turns.")] = None,
) -> None:
    """Sharded attention, by schedule. Speedups are over the first."""
    if preset not in (None, "paper"):
        raise UsageError(f"--preset {preset} is unknown; the only one is paper")
    if preset and (shapes != flags.ShapeFlags() or document_lengths is not None):
        raise UsageError("--preset paper sets the shapes; drop the preset or the shape's flags")
    with startup.started(where, context.obj) as mesh:
        from charm_cli.bench.attention import paper_shapes, run, sweep

        chosen = paper_shapes(mesh) if preset else sweep(shapes, mesh)
        names = flags.names(schedules or ("ring,tasp,charm,auto" if preset else "ring,charm,auto"))
        lengths = documents.read(document_lengths)
        with timing_flags.report(mesh, *((20, 100) if preset else ())) as report:
            run(report, mesh, chosen, names, topology, implementation, lengths)


@app.command()
@flags.grouped
def kernel(
    shapes: flags.ShapeFlags,
    timing_flags: TimingFlags,
    contenders: Annotated[
        str | None,
        typer.Option(
            help="Of jax.nn, cudnn, torch, xla, pallas, pallas_deterministic and cudnn_tiles."
            " Default: all that run, but the last."
        ),
    ] = None,
    shards: Annotated[
        int | None, typer.Option(min=2, help="Also time one device's share of such a plan.")
    ] = None,
    decode: Annotated[
        bool, typer.Option("--decode", help="Time one query against a cache of --length.")
    ] = False,
    tune: Annotated[
        bool,
        typer.Option("--tune", help="Time the block sizes, and keep the fastest for later runs."),
    ] = False,
) -> None:
    """The tile kernels on one device, beside cuDNN, jax.nn and PyTorch.

    On a GPU, with no shape given: causal attention with and without grouped heads, and decoding.
    """
    from charm_cli.bench.kernel import run
    from charm_cli.bench.tune import run as run_tuning

    if tune and (contenders or shards or decode):
        raise UsageError(
            "--tune times only the Pallas kernel; drop --contenders, --shards and --decode"
        )
    with startup.started(DeviceFlags(mesh="seq=1")) as mesh, timing_flags.report(mesh) as report:
        if tune:
            run_tuning(report, mesh, shapes)
        else:
            run(report, mesh, shapes, contenders, shards, decode)


@app.command()
@flags.grouped
def linear(
    context: typer.Context,
    where: DeviceFlags,
    timing_flags: TimingFlags,
    batch: Annotated[str | None, typer.Option(help="One size, or several as 1,2,4.")] = None,
    length: Annotated[str | None, typer.Option(help="Tokens in the whole sequence.")] = None,
    heads: Annotated[str | None, typer.Option(help="Value heads.")] = None,
    kv_heads: Annotated[
        str | None, typer.Option(help="Query and key heads. Default: --heads.")
    ] = None,
    head_dim: Annotated[str | None, typer.Option(help="The size of a head.")] = None,
    dtype: Dtype = None,
    layout: Annotated[str, typer.Option(help="contiguous, zigzag, striped or snake.")] = (
        "contiguous"
    ),
    contenders: Annotated[
        str | None, typer.Option(help="Of torch, xla and pallas. Default: all that run.")
    ] = None,
) -> None:
    """Linear attention (the gated delta rule), by kernel. Speedups are over the first.

    On GPUs, with no shape given: Qwen3.5's heads, and 8,192 tokens a device.
    """
    shapes = flags.ShapeFlags(batch, length, heads, kv_heads, head_dim, dtype, layout=layout)
    with startup.started(where, context.obj) as mesh:
        from charm_cli.bench.linear import run

        with timing_flags.report(mesh) as report:
            run(report, mesh, shapes, contenders)


@app.command()
@flags.grouped
def matmul(
    context: typer.Context,
    where: DeviceFlags,
    timing_flags: TimingFlags,
    tokens: Annotated[str, typer.Option(help="Rows of the whole input, as 1024,4096.")] = "1024",
    width: Annotated[str, typer.Option(help="The model's width.")] = "512",
    hidden: Annotated[str, typer.Option(help="The width that the devices share.")] = "2048",
    dtype: Dtype = None,
    modes: Modes = None,
) -> None:
    """The collective matmuls, by mode, beside XLA's own. Every device is on tensor by default."""
    given = {"--tokens": tokens, "--width": width, "--hidden": hidden}
    sizes = [flags.numbers(*item) for item in given.items()]
    with startup.started(where, context.obj, axis="tensor") as mesh:
        from charm_cli.bench.matmul import run

        with timing_flags.report(mesh) as report:
            run(report, mesh, sizes, _modes(modes) if modes else None, dtype)


@app.command()
@flags.grouped
def train(
    context: typer.Context,
    where: DeviceFlags,
    timing_flags: TimingFlags,
    model: Annotated[str, typer.Option(help="A preset of the GPT.")] = "tiny",
    batch: Annotated[str, typer.Option(help="One size, or several as 2,4.")] = "4",
    length: Annotated[str, typer.Option(help="Tokens in a sequence.")] = "512",
    dtype: Dtype = None,
    schedules: flags.Schedules = None,
    modes: Modes = None,
    topology: TopologyFlag = None,
    peak_tflops: Annotated[
        float | None, typer.Option(help="One device's peak, for MFU. Default: the GPU's own.")
    ] = None,
) -> None:
    """Whole training steps of the GPT, by schedule and tensor mode."""
    if peak_tflops is not None and not 0 < peak_tflops < math.inf:
        raise UsageError(f"--peak-tflops is {peak_tflops}; give a positive number")
    sizes = flags.numbers("--batch", batch), flags.numbers("--length", length)
    with startup.started(where, context.obj) as mesh:
        from charm_cli.bench.train import run

        names = flags.names(schedules or ("ring,charm,auto" if mesh.shape["seq"] > 1 else "auto"))
        usual = "barrier,overlap,auto" if mesh.shape["tensor"] > 1 else "overlap"
        chosen = _modes(modes or usual)
        with timing_flags.report(mesh) as report:
            run(report, mesh, model, sizes, names, chosen, topology, dtype, peak_tflops)


def _modes(text: str) -> list["Mode"]:
    from cais_jax.matmuls.modes.table import MODES

    return flags.choices("--tensor-mode", text, MODES)
