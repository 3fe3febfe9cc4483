"""The flags of ``charm-jax plan``, and its table of schedules."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from charm_cli._base import documents, flags, output
from charm_cli._base.errors import UsageError, usage_errors
from charm_cli._base.output import Json
from charm_cli.runtime import topologies

if TYPE_CHECKING:
    import numpy as np

    from charm_jax import Estimate, Topology
    from charm_jax.schedules import ScheduleLike

DEFAULTS = {"batch": [1], "length": [65536], "heads": [12], "head_dim": [192]}
MOST_RANKED = 2048  # Devices. The time to play all the schedules grows with their square.


@flags.grouped
def plan(
    shapes: flags.ShapeFlags,
    devices: Annotated[int, typer.Option(help="Devices that share the sequence.")] = 16,
    topology: Annotated[str, typer.Option(help="A preset, a TOML file or a group size.")] = "h100",
    schedules: flags.Schedules = None,
    document_lengths: documents.DocumentLengths = None,
    memory_limit: Annotated[float | None, typer.Option(help="Bytes a device, as 4e9.")] = None,
    plot: flags.Plot = None,
    trace: Annotated[Path | None, typer.Option(help="Write a trace for Perfetto.")] = None,
    as_json: Json = False,
) -> None:
    """Rank the schedules for a shape and a cluster, by a model: no cluster is needed."""
    from charm_cli.plan import timeline
    from charm_jax.cluster.topology import MOST_DEVICES

    flags.check_plot(plot)
    flags.check_output("--trace", trace)
    if schedules is None and MOST_RANKED < devices <= MOST_DEVICES:
        raise UsageError(
            f"--devices {devices}: ranking every schedule takes minutes above {MOST_RANKED:,};"
            " name a few, as in --schedule ring,charm"
        )
    sweep = list(shapes.sweep("bfloat16", **DEFAULTS))
    if len(sweep) > 1 and (plot or trace):
        raise UsageError("--plot and --trace show one shape; give each size once")
    cluster = topologies.from_flag(topology, max(devices, 1))
    lengths = documents.read(document_lengths)
    packed = {} if lengths is None else {"document_lengths": document_lengths}
    reports = []
    for shape in sweep:
        with usage_errors():
            ranked = _rank(schedules, cluster, memory_limit, devices, shape, lengths)
            title = f"{shape.label()}{', packed' * bool(packed)}, {devices} devices"
            title += f" in groups of {cluster.group_size} (modelled)"
            if plot:
                timeline.draw(ranked, title, plot)
            if trace:
                timeline.write_trace(ranked, trace)
        rows = _rows(ranked, memory_limit)
        call = {"devices": devices, **shape._asdict(), **packed}
        reports.append({"figures": "modelled", **call, "rows": rows})
        if not as_json:
            output.print_table(
                rows, title, "Uplink bytes are the busiest uplink's, for both passes."
            )
    if as_json:
        output.print_json(reports if len(reports) > 1 else reports[0])


def _rank(
    wanted: str | None,
    topology: "Topology",
    memory_limit: float | None,
    devices: int,
    shape: flags.Shape,
    lengths: "np.ndarray | None",
) -> dict[str, "Estimate"]:
    """The estimate of each schedule under its label, fastest first."""
    from charm_jax import estimate
    from charm_jax.planner.estimate import chosen_for_segments
    from charm_jax.schedules import NAMED

    found, call = {}, {"devices": devices, **shape._asdict()}

    def model(name: "ScheduleLike", limit: float | None = None) -> "Estimate":
        return estimate(name, topology, **call, document_lengths=lengths, memory_limit=limit)

    for name in ["auto", *NAMED] if wanted is None else flags.names(wanted):
        if name != "auto":
            found[name] = model(name)
            continue
        best = auto = model(name, memory_limit)
        if lengths is not None:  # A call can't see its documents, so its choice may be another.
            auto = model(chosen_for_segments(topology, memory_limit, **call))
        found[f"auto = {auto.schedule}"] = auto
        if best.seconds < auto.seconds:
            found[f"best = {best.schedule}"] = best
    return dict(sorted(found.items(), key=lambda item: item[1].seconds))


def _rows(ranked: dict[str, "Estimate"], memory_limit: float | None) -> list[output.Row]:
    fastest = min(found.seconds for found in ranked.values())
    return [
        {
            "schedule": name,
            "relative_time": found.seconds / fastest,
            "forward_ms": 1e3 * found.forward_seconds,
            "backward_ms": 1e3 * found.backward_seconds,
            "exposed_ms": 1e3 * (found.forward.exposed_seconds + found.backward.exposed_seconds),
            "uplink_MB": (found.forward.uplink_bytes + found.backward.uplink_bytes) / 1e6,
            "inside_MB": (found.forward.inside_bytes + found.backward.inside_bytes) / 1e6,
            "memory_MB": found.peak_bytes / 1e6,
            **({} if memory_limit is None else {"fits": found.peak_bytes <= memory_limit}),
        }
        for name, found in ranked.items()
    ]
