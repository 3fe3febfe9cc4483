"""The two entry points."""

from dataclasses import replace
from typing import Any

import jax
from jax import Array, lax
from jax.typing import ArrayLike

from charm_jax import layouts
from charm_jax._base import compat, performance
from charm_jax._base.checks import flag
from charm_jax._base.overlap import AxisName
from charm_jax.attention import arguments, gathers, global_arrays
from charm_jax.attention.arguments import Call
from charm_jax.attention.per_shard import Setting, attend_shards
from charm_jax.cluster import meshes
from charm_jax.cluster.chips import Chip
from charm_jax.cluster.meshes import AnyMesh, Axes
from charm_jax.cluster.topology import Placement, Topology, checked_topology
from charm_jax.kernels import table
from charm_jax.schedules import Schedule


def dot_product_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    scale: ArrayLike | None = None,
    is_causal: bool = False,
    query_seq_lengths: ArrayLike | None = None,
    key_value_seq_lengths: ArrayLike | None = None,
    local_window_size: int | tuple[int, int] | None = None,
    implementation: str | None = None,
    return_residual: bool = False,
    segment_ids: ArrayLike | tuple[ArrayLike, ArrayLike] | None = None,
    query_offset: ArrayLike = 0,
    logits_soft_cap: float | None = None,
    alibi_slopes: ArrayLike | None = None,
    sinks: ArrayLike | None = None,
    dropout_rate: float = 0.0,
    dropout_rng: Array | None = None,
    mesh: AnyMesh | None = None,
    axis_name: AxisName | None = None,
    batch_axis_name: AxisName | None = None,
    head_axis_name: AxisName | None = None,
    schedule: str | Schedule = "auto",
    layout: str = "contiguous",
    topology: Topology | None = None,
) -> Any:
    """``jax.nn.dot_product_attention`` over a sequence that is sharded across devices.

    Args:
      query: ``[B, T, N, H]``, global, sharded or not. The batch axis may be left out.
      key: ``[B, S, K, H]``, with K dividing N.
      value: ``[B, S, K, V]``.
      bias: added to the logits; broadcasts to ``[B, N, T, S]``.
      mask: bool, true where a query may see a key; broadcasts to ``[B, N, T, S]``.
      scale: multiplies ``q·k``; ``1 / sqrt(H)`` by default.
      is_causal: a query sees no key at a later position.
      query_seq_lengths: ``[B]``; later queries see nothing.
      key_value_seq_lengths: ``[B]``; later keys are hidden.
      local_window_size: how many keys a query sees to its (left, right), or to both sides.
      implementation: ``"xla"``, ``"pallas"``, ``"pallas_deterministic"`` (the same bits on every
        run), or ``None`` for the fastest that fits.
      return_residual: also give the log-sum-exp, float32 ``[B, T, N]`` and differentiable.
      segment_ids: ``[B, T]``, or a (query, key) pair; tokens attend within their segment.
      query_offset: the position of query 0 among the keys; scalar or ``[B]``, and may be traced.
      logits_soft_cap: ``cap * tanh(logits / cap)``, after the scale and before bias and ALiBi.
      alibi_slopes: ``[N]``; adds ``-slope * |query position - key position|``.
      sinks: ``[N]``; one more logit in each softmax, with no value.
      dropout_rate: the share of weights to drop.
      dropout_rng: a key, which gives one mask under every schedule, layout and mesh.
      mesh: by default that of ``jax.set_mesh``, or of the inputs.
      axis_name: the mesh axes that shard the sequence; ``"seq"`` by default.
      batch_axis_name: those that shard the batch. Explicit ones are inferred; ``()`` is none.
      head_axis_name: those that shard the heads, likewise.
      schedule: a schedule's name, a `Schedule`, or ``"auto"`` for the cheapest.
      layout: the order of the tokens: ``"contiguous"``, ``"zigzag"`` or ``"striped"``.
      topology: which devices share fast links; read from the mesh by default.

    Returns:
      ``[B, T, N, V]`` in the inputs' dtype and layout, and the residual if asked for. A query
      that sees no key gives zeros, a residual of -inf and zero gradients.
    """
    return attend_by_name(dict(locals()))


def shard_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    scale: ArrayLike | None = None,
    is_causal: bool = False,
    query_seq_lengths: ArrayLike | None = None,
    key_value_seq_lengths: ArrayLike | None = None,
    local_window_size: int | tuple[int, int] | None = None,
    implementation: str | None = None,
    return_residual: bool = False,
    segment_ids: ArrayLike | tuple[ArrayLike, ArrayLike] | None = None,
    query_offset: ArrayLike = 0,
    logits_soft_cap: float | None = None,
    alibi_slopes: ArrayLike | None = None,
    sinks: ArrayLike | None = None,
    dropout_rate: float = 0.0,
    dropout_rng: Array | None = None,
    mesh: AnyMesh | None = None,
    axis_name: AxisName | None = None,
    batch_axis_name: AxisName | None = None,
    head_axis_name: AxisName | None = None,
    schedule: str | Schedule = "auto",
    layout: str = "contiguous",
    topology: Topology | None = None,
    replicated_queries: bool | None = None,
) -> Any:
    """`dot_product_attention` on local shards, inside the caller's ``shard_map``.

    Arrays hold this device's batch, tokens and heads. Lengths, windows and offsets count global
    positions, and the key axis of ``bias`` and ``mask`` spans all the shards.

    Args:
      mesh: only read for its topology.
      batch_axis_name: with ``head_axis_name``, tells dropout each shard's global coordinates.
      replicated_queries: every device has all the queries, as in decoding, and gets the whole
        output. ``bias`` and ``mask`` then span this device's keys alone. By default it is read
        from the arrays' types, which ``check_vma=False`` erases.
    """
    given = dict(locals())
    axes = meshes.bound_axes(axis_name, batch_axis_name, head_axis_name)
    shards = lax.axis_size(axes.seq) if axes.seq else 1
    if replicated_queries is None:
        replicated_queries = meshes.varies(key, axes.seq) and not meshes.varies(query, axes.seq)
    decoding = flag("replicated_queries", replicated_queries) and bool(axes.seq)
    call = arguments.check(given, key_shards=1 if decoding else shards)
    operands, context, options, _ = call

    unnamed = compat.varying_axes(operands.query) - {name for names in axes for name in names}
    wide = sorted(name for name in unnamed if lax.axis_size(name) > 1)
    if context.seeds is not None and wide and batch_axis_name is None and head_axis_name is None:
        raise ValueError(
            f"dropout would repeat its mask along {tuple(wide)};"
            " pass batch_axis_name and head_axis_name"
        )
    queries = operands.query.shape[1] * (1 if decoding else shards)
    keys = operands.key.shape[1] * shards
    mesh = meshes.find(mesh, [])
    chip = meshes.chip_of(mesh, operands[:3])
    setting = _setting(mesh, chip, axes, shards, topology, decoding, layout, queries, keys)
    _check_device(call, chip)
    return _result(attend_shards(operands, context, options, setting), call)


def attend_by_name(given: dict[str, Any]) -> Any:
    """`dot_product_attention`, with all its arguments by name and perhaps Flax's own."""
    call = arguments.check(given)
    operands, context, options, _ = call
    names = {name: given[name] for name in ("axis_name", "batch_axis_name", "head_axis_name")}
    mesh = meshes.find(given["mesh"], [given[name] for name in ("query", "key", "value")])
    if mesh is None:
        for argument, name in names.items():
            if name:
                raise ValueError(
                    f"{argument} is {name!r} and there is no mesh; pass mesh=, or use jax.set_mesh"
                )
        axes, shards = Axes((), (), ()), 1
    else:
        axes = meshes.resolve_axes(mesh, operands[:3], *names.values())
        shards = meshes.size(mesh, axes.seq)
        global_arrays.check_divisible(operands, mesh, axes)

    queries, keys = operands.query.shape[1], operands.key.shape[1]
    decoding = global_arrays.is_decoding(queries, keys, shards)
    chip = meshes.chip_of(mesh, operands[:3])
    setting = _setting(
        mesh, chip, axes, shards, given["topology"], decoding, options.layout, queries, keys
    )
    _check_device(call, chip)
    if mesh is None:
        return _result(attend_shards(operands, context, options, setting), call)
    if mesh.size > 1:
        all_named = given["batch_axis_name"] is not None and given["head_axis_name"] is not None
        setting = _with_gathers(call, setting, mesh, all_named)
    return _result(global_arrays.attend_global(operands, context, options, setting, mesh), call)


def _with_gathers(call: Call, setting: Setting, mesh: AnyMesh, all_named: bool) -> Setting:
    found: dict[str, str] = {}
    for cause, message in gathers.find(call, setting, mesh, all_named):
        found.setdefault(cause, message)
        if setting.chip.is_gpu and call.options.implementation != "xla":
            performance.warn(message, cause)
    return replace(setting, gathers=tuple(found.values()))


def _setting(
    mesh: AnyMesh | None,
    chip: Chip,
    axes: Axes,
    shards: int,
    topology: Topology | None,
    decoding: bool,
    layout: str,
    queries: int,
    keys: int,
) -> Setting:
    if not (decoding and queries == 1):  # One query has only one order.
        layouts.check_layout(layout, queries, shards, "query length")
    layouts.check_layout(layout, keys, shards, "key length")
    if topology is None:
        topology = meshes.topology_of(mesh, chip, axes.seq, shards)
    Placement(checked_topology(topology), shards)
    return Setting(axes, topology, chip, decoding)


def _check_device(call: Call, chip: Chip) -> None:
    """A traced call may yet be lowered for another platform, so only an eager one is refused."""
    name = call.options.implementation
    eager = not isinstance(call.operands.query, jax.core.Tracer)
    if eager and isinstance(name, str) and (reason := table.refusal(name, chip)):
        raise ValueError(f'implementation="{name}" can\'t serve: {reason}; use "xla" or None')


def _result(outputs: tuple[Array, Array | None], call: Call) -> Any:
    if call.unbatched:
        outputs = jax.tree.map(lambda x: x[0], outputs)
    return outputs if call.options.return_residual else outputs[0]
