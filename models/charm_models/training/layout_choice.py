"""Picks the tokens' layout and attention's schedule for a corpus. Neither changes the loss."""

import dataclasses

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
    """
    lengths, candidates = None, [dataclasses.replace(parallel, layout=layout or "zigzag")]
    if loop.corpus.packed:
        lengths = loop.corpus.sample_lengths(loop.length)
    if lengths is not None and parallel.size("seq") > 1:
        longest = max(each.file.longest for each in (loop.corpus, loop.held_out) if each)
        window = longest - 1 if longest < loop.length else None
        natural = dataclasses.replace(parallel, layout="contiguous", packed_window=window)
        if layout is None:
            candidates = [natural] * (window is not None) + [
                dataclasses.replace(parallel, layout="snake")
            ]
        elif layout == "contiguous":
            candidates = [natural]
    costs = [(candidate, _estimate(config, candidate, loop, lengths)) for candidate in candidates]
    candidate, cost = min(costs, key=lambda pair: pair[1].seconds)
    if len(set(config.windows)) > 1:  # Each kind of layer then picks its own.
        return candidate, cost
    return dataclasses.replace(candidate, schedule=cost.schedule), cost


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
