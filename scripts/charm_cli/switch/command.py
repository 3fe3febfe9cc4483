"""``charm-jax switch``: the CAIS simulator."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import typer
from typer.models import OptionInfo

from charm_cli._base import flags
from charm_cli._base.errors import UsageError, usage_errors
from charm_cli._base.output import Json


def _option(
    text: str, *names: str, metavar: str | None = None, panel: str | None = None
) -> OptionInfo:
    return typer.Option(
        *names, help=text, show_default=False, metavar=metavar, rich_help_panel=panel
    )


def _dimension(text: str) -> OptionInfo:
    return _option(text, panel="Any model, by changing the workload")


@dataclass(frozen=True)
class Scenario:
    """The settings that have flags of their own."""

    workload: Annotated[
        str | None, _option("llama-7b (the default), mega-gpt-4b or mega-gpt-8b.")
    ] = None
    system: Annotated[
        str | None, _option("cais (the default), several such as cais,tp-nvls,overlap, or all.")
    ] = None
    phase: Annotated[
        str | None, _option("training (the default), prefill, decode, or L1 to L4.")
    ] = None
    gpus: Annotated[int | None, _option("2 to 72; by default 8.")] = None
    hardware: Annotated[str | None, _option("paper (the default: as it states) or h100.")] = None
    link_rate: Annotated[float | None, _option("GB/s each way; by default the hardware's.")] = None
    entries: Annotated[int | None, _option("Lines in a port's table; by default 320.")] = None
    seed: Annotated[int | None, _option("Seeds the thread blocks' timing.")] = None
    hidden: Annotated[int | None, _dimension("The model's width.")] = None
    ffn: Annotated[int | None, _dimension("The FFN's width.")] = None
    heads: Annotated[int | None, _dimension("Query heads.")] = None
    length: Annotated[int | None, _dimension("Tokens in a sequence.")] = None
    batch: Annotated[int | None, _dimension("Sequences in a step.")] = None
    layers: Annotated[int | None, _dimension("By default 1.")] = None


@flags.grouped
def switch(
    scenario: Scenario,
    settings: Annotated[
        list[str] | None,
        _option(
            "Any field of Workload, Hardware or Switch, or tiles, packet_bytes or budget, as in "
            "--set coordinated=false. Repeatable.",
            "--set",
            metavar="NAME=VALUE",
        ),
    ] = None,
    sweep: Annotated[
        list[str] | None,
        _option(
            "Runs each value of an option or field, as in --sweep entries=64,320. Repeatable.",
            metavar="NAME=A,B",
        ),
    ] = None,
    plot: Annotated[Path | None, _option("Draws the times to this PNG, SVG or PDF.")] = None,
    trace: Annotated[Path | None, _option("Writes one run's timeline for Perfetto.")] = None,
    paper: Annotated[bool, _option("Reruns the CAIS paper's evaluation.", "--paper")] = False,
    study: Annotated[
        str | None, _option("With --paper, only these, as in speedups,scaling.")
    ] = None,
    out: Annotated[
        Path | None, _option("With --paper, the folder for plots; by default cais-paper.")
    ] = None,
    calibrate_on: Annotated[
        str | None,
        _option("With --paper, the system that sets the link rate: sp-nvls (default) or tp-nvls."),
    ] = None,
    workers: Annotated[
        int | None, _option("With --paper, the processes; by default one for each core, up to 8.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Simulate tensor parallelism with and without a switch that merges (CAIS)."""
    given = {name: value for name, value in vars(scenario).items() if value is not None}
    if paper:
        others = {"set": settings or None, "sweep": sweep or None, "plot": plot, "trace": trace}
        _refuse(given | others, "does not apply to --paper; drop one")
        from charm_cli.switch import paper as evaluation

        with usage_errors():
            evaluation.run(study, calibrate_on, workers, out or Path("cais-paper"), as_json)
    else:
        only = {"study": study, "out": out, "calibrate_on": calibrate_on, "workers": workers}
        _refuse(only, "needs --paper; add it")
        flags.check_plot(plot)
        flags.check_output("--trace", trace)
        from charm_cli.switch import runs

        with usage_errors():
            runs.run(given, [*(settings or ()), *(sweep or ())], plot, trace, as_json)


def _refuse(options: Mapping[str, object], reason: str) -> None:
    for name, value in options.items():
        if value is not None:
            raise UsageError(f"{flags.flag_name(name)} {reason}")
