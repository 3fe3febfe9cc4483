"""Picks the tokens' layout and attention's schedule for a corpus. Neither changes the loss."""

import dataclasses

import jax.numpy as jnp
import numpy as np

import charm_jax
from charm_jax.layouts import Layout
from charm_models.model.config import ModelConfig
from charm_models.parallel.parallelism import Parallelism
from charm_models.parallel.tensor import local_size
from charm_models.training.loop import LoopConfig


def choose_layout(
    config: ModelConfig, parallel: Parallelism, loop: LoopConfig, layout: Layout | None = None
) -> tuple[Parallelism, charm_jax.Estimate]:
    """Returns ``parallel`` with a layout and a schedule, and the planner's estimate for them.

    A single long document gets zigzag. Packed documents get snake, or the contiguous layout if the
    planner finds that faster. Contiguous then comes with a sliding window of the longest document,
    so that distant shards exchange nothing. The estimate is for the layer with the widest window.

    Layers of linear attention must reorder a snake, so with them all three layouts compete for
    packed documents, by the time of all the layers.
    """
    softmax, linear = (len(config.layers_of(each)) for each in ("attention", "linear_attention"))
    zigzag = dataclasses.replace(parallel, layout="zigzag")
    lengths, candidates = None, [dataclasses.replace(parallel, layout=layout or "zigzag")]
    if loop.corpus.packed:
        lengths = loop.corpus.sample_lengths(loop.length)
    if lengths is not None and parallel.size("seq") > 1:
        longest = max(each.file.longest for each in (loop.corpus, loop.held_out) if each)
        window = longest - 1 if longest < loop.length else None
        natural = dataclasses.replace(parallel, layout="contiguous", packed_window=window)
        if layout is None:
            candidates = [natural] if window is not None or linear else []
            candidates += [dataclasses.replace(parallel, layout="snake"), *[zigzag] * bool(linear)]
        elif layout == "contiguous":
            candidates = [natural]
    costs = [(candidate, _estimate(config, candidate, loop, lengths)) for candidate in candidates]
    candidate, cost = min(
        costs,
        key=lambda pair: softmax * pair[1].seconds + linear * _reordering(config, pair[0], loop),
    )
    if len(set(config.windows)) > 1:  # Each kind of layer then picks its own.
        return candidate, cost
    return dataclasses.replace(candidate, schedule=cost.schedule), cost


def _reordering(config: ModelConfig, parallel: Parallelism, loop: LoopConfig) -> float:
    """The seconds that a layer of linear attention spends on a layout whose runs are short.

    Its queries, keys, values and result each travel once in the forward pass, once when that is
    recomputed, and once as gradients. A device sends an equal share to every other.
    """
    if parallel.layout in ("contiguous", "zigzag"):
        return 0
    devices, topology = parallel.size("seq"), parallel.topology or charm_jax.Topology(1)
    rows = loop.batch // loop.accumulate // parallel.size("data")
    channels = (
        local_size(config, parallel, "linear_key_heads") * config.linear_qkv_dim
        + local_size(config, parallel, "linear_heads") * config.linear_value_dim
    )
    tokens = rows * parallel.padded_length(loop.length) / devices
    to_each = tokens * channels * jnp.dtype(parallel.dtype).itemsize / devices
    group = min(topology.group_size, devices)
    inside = (group - 1) * to_each / topology.inside_rate
    between = (devices - group) * to_each * topology.devices_per_uplink / topology.between_rate
    return 3 * max(inside, between)


def _estimate(
    config: ModelConfig, parallel: Parallelism, loop: LoopConfig, lengths: np.ndarray | None
) -> charm_jax.Estimate:
    widest = max(window or loop.length for window in config.windows) - 1
    windows_left = [
        n for n in (parallel.packed_window, widest) if n is not None and n < loop.length - 1
    ]
    return charm_jax.estimate(
        parallel.schedule,
        parallel.topology or charm_jax.Topology(1),
        devices=parallel.size("seq"),
        batch=loop.batch // loop.accumulate // parallel.size("data"),
        length=parallel.padded_length(loop.length),
        heads=local_size(config, parallel, "heads"),
        kv_heads=local_size(config, parallel, "kv_heads"),
        head_dim=config.head_dim,
        dtype=parallel.dtype,
        is_causal=True,
        local_window_size=(min(windows_left), 0) if windows_left else None,
        layout=parallel.layout,
        document_lengths=lengths,
    )
