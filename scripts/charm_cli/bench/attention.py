"""``charm-jax bench attention``: sharded attention by schedule, beside its modelled time."""

import functools
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from jax.sharding import Mesh

from charm_cli._base.errors import UsageError, usage_errors
from charm_cli._base.flags import Shape, ShapeFlags
from charm_cli.baselines.attention_case import AttentionCase
from charm_cli.bench.report import Report
from charm_cli.runtime import devices, limits, topologies
from charm_jax import Estimate, Topology, dot_product_attention, estimate
from charm_jax.planner.documents import checked_mix
from charm_jax.planner.estimate import chosen_for_segments

# (batch, length) by GPU count, from Tables 9 to 12 of CHARM+; all have 12 heads of 192.
PAPER_SHAPES = {
    16: [(1, 215040), (2, 107520), (4, 53760), (2, 26880), (16, 26880), (16, 13440), (8, 3360),
         (128, 3360)],
    32: [(2, 126976), (4, 63488), (2, 31744), (16, 31744), (8, 3968), (128, 3968)],
}  # fmt: skip


def paper_shapes(mesh: Mesh) -> list[Shape]:
    if mesh.size not in PAPER_SHAPES or mesh.shape["seq"] != mesh.size:
        raise UsageError(
            f"--preset paper needs 16 or 32 devices, all on seq, and has {mesh.shape['seq']} there;"
            " give the shape's flags instead"
        )
    return [Shape(*sizes, 12, 12, 192, "bfloat16") for sizes in PAPER_SHAPES[mesh.size]]


def sweep(shapes: ShapeFlags, mesh: Mesh) -> list[Shape]:
    """The shapes that the flags ask for, with defaults that suit the mesh."""
    tokens = 32 if devices.on_cpu(mesh) else 4096
    defaults = {"batch": [2 * mesh.shape["data"]], "heads": [16], "head_dim": [128]}
    length = [tokens * mesh.shape["seq"]]
    return list(shapes.sweep(devices.usual_dtype(mesh), **defaults, length=length))


def run(
    report: Report,
    mesh: Mesh,
    shapes: Sequence[Shape],
    names: Sequence[str],
    topology_flag: str | None,
    implementation: str | None,
    lengths: np.ndarray | None = None,
) -> None:
    kernel = devices.kernel(implementation, mesh)
    groups = (topologies.groups_of if topology_flag is None else topologies.bare_groups_of)(mesh)
    for shape in shapes:  # Every mistake shows before anything is measured.
        limits.check_memory(shape.label(), shape.least_bytes(), mesh)
        for name in names:
            _estimate(name, groups, shape, mesh, None)
    topology = topologies.of_mesh(topology_flag, mesh)
    # Default and preset rates describe GPUs.
    from_file = topology_flag is not None and Path(topology_flag).is_file()
    modelled = not devices.on_cpu(mesh) or from_file or topologies.is_measured(topology_flag)
    if topologies.is_measured(topology_flag):
        report.notes.append(f"Measured: {topology}")
    for shape in shapes:
        documents = None
        if lengths is not None:
            sizes = shape.batch, shape.length
            documents = [np.diff(edges) for edges in checked_mix(lengths, *sizes).packed(*sizes)]
        case, contenders = AttentionCase(shape, mesh, documents=documents), []
        for name in names:
            attend = functools.partial(
                dot_product_attention,
                **case.options,
                segment_ids=case.segments,
                mesh=mesh,
                batch_axis_name="data",
                head_axis_name="tensor",
                schedule=name,
                layout=shape.layout,
                topology=topology,
                implementation=kernel,
            )
            model = _estimate(name, topology, shape, mesh, documents)
            with usage_errors():
                pair = case.contenders(
                    f"auto = {model.schedule}" if name == "auto" else name, attend
                )
            for contender in pair if modelled else ():
                contender.stats["modelled_ms"] = 1e3 * getattr(model, contender.phase).seconds
            contenders += pair
        report.benchmark(shape.label() + ", packed" * bool(documents), contenders)


def _estimate(
    name: str, topology: Topology, shape: Shape, mesh: Mesh, documents: list[np.ndarray] | None
) -> Estimate:
    """The cost model's estimate. With documents, it is that of the slowest data shard."""
    data, seq, tensor = mesh.shape.values()
    if shape.batch % data or shape.heads % tensor:
        raise UsageError(
            f"--batch {shape.batch} and --heads {shape.heads} must divide over data={data} and"
            f" tensor={tensor}; use multiples"
        )
    local = shape._replace(
        batch=shape.batch // data,
        heads=shape.heads // tensor,
        kv_heads=max(shape.kv_heads // tensor, 1),
    )
    with usage_errors():
        call = {"devices": seq, **local._asdict()}
        if documents is None:
            return estimate(name, topology, **call)
        schedule = chosen_for_segments(topology, **call) if name == "auto" else name
        parts = np.reshape(np.arange(shape.batch), (data, -1))
        each = (np.concatenate([documents[row] for row in rows]) for rows in parts)
        found = (estimate(schedule, topology, **call, document_lengths=x) for x in each)
        return max(found, key=lambda cost: cost.seconds)
