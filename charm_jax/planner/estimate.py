"""`estimate`, the planner's public entry point, and the checks of its arguments."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from charm_jax import layouts, masks, schedules
from charm_jax._base.checks import positive_number, whole_number
from charm_jax._base.options import check_head_groups, checked_dtype, window
from charm_jax.cluster.topology import MOST_DEVICES, Grouping, Topology, checked_topology
from charm_jax.masks.static_mask import static_masks
from charm_jax.planner.choose import Estimate, choose, evaluate
from charm_jax.planner.documents import checked_mix
from charm_jax.planner.problem import Problem

LONGEST = 2**31 - 1  # Positions are int32.


def estimate(
    schedule: schedules.ScheduleLike,
    topology: Topology,
    *,
    devices: int,
    batch: int,
    length: int,
    heads: int,
    head_dim: int,
    kv_heads: int | None = None,
    dtype: DTypeLike = jnp.bfloat16,
    is_causal: bool = False,
    local_window_size: int | tuple[int, int] | None = None,
    layout: layouts.Layout = "contiguous",
    document_lengths: Sequence[int] | np.ndarray | None = None,
    memory_limit: float | None = None,
) -> Estimate:
    """Models self-attention over ``length`` tokens on ``devices`` devices, without any device.

    ``batch`` and ``heads`` are those that one device holds. ``memory_limit`` is in bytes a device:
    ``"auto"`` chooses within it, and any other schedule that exceeds it raises.

    ``document_lengths`` models a call with ``segment_ids``. Lengths that add up to ``length``, or
    to ``batch * length``, are the documents in order. Any others are a sample of a corpus.
    """
    pinned = schedules.parse(schedule)
    problem = checked_problem(
        devices,
        batch,
        length,
        heads,
        head_dim,
        kv_heads,
        dtype,
        is_causal,
        local_window_size,
        layout,
        document_lengths,
    )
    Grouping(checked_topology(topology), problem.devices)
    if pinned and pinned.rebalance:  # As the call pads it, however short.
        problem = problem.padded_to_even()
    if memory_limit is not None:
        memory_limit = positive_number("memory_limit", memory_limit)
    result = evaluate(pinned or choose(problem, topology, memory_limit), problem, topology)
    if memory_limit is not None and result.peak_bytes > memory_limit:
        raise ValueError(
            f"schedule {str(result.schedule)!r} needs {result.peak_bytes:,} bytes a device, over"
            f' memory_limit={memory_limit:,.0f}; raise the limit or use "auto"'
        )
    return result


def chosen_for_segments(
    topology: Topology, memory_limit: float | None = None, **call: Any
) -> schedules.Schedule:
    """What ``"auto"`` runs in a call with ``segment_ids``. ``call`` is as `checked_problem` takes
    it."""
    packed = checked_problem(**call, document_lengths=[call["length"]])
    return choose(replace(packed, documents=None), topology, memory_limit)


def checked_problem(
    devices: int,
    batch: int,
    length: int,
    heads: int,
    head_dim: int,
    kv_heads: int | None,
    dtype: DTypeLike,
    is_causal: bool,
    local_window_size: int | tuple[int, int] | None,
    layout: layouts.Layout,
    document_lengths: Sequence[int] | np.ndarray | None = None,
) -> Problem:
    """Checks the arguments of `estimate`, and gives the `Problem` that they describe."""
    devices = whole_number("devices", devices, most=MOST_DEVICES)
    length = whole_number("length", length, most=LONGEST)
    heads, head_dim = whole_number("heads", heads), whole_number("head_dim", head_dim)
    kv_heads = heads if kv_heads is None else whole_number("kv_heads", kv_heads)
    check_head_groups(heads, kv_heads)
    layouts.check_layout(layout, length, devices)
    tokens = math.ceil(length / devices)
    batch = whole_number("batch", batch)
    mix = None if document_lengths is None else checked_mix(document_lengths, batch, length)
    return Problem(
        devices,
        batch,
        tokens,
        tokens,
        heads,
        kv_heads,
        head_dim,
        head_dim,
        checked_dtype("dtype", dtype).itemsize,
        layout,
        *static_masks(masks.window(*window(is_causal, local_window_size)).rule, offset=0),
        segmented=document_lengths is not None,
        mask_bytes=(0, 0) if document_lengths is None else (4, 4),
        documents=mix,
    )
