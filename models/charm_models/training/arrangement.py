"""Picks the tokens' layout and attention's schedule for a corpus. Neither changes the loss."""

import dataclasses

import numpy as np

import charm_jax
from charm_jax.layouts import Layout
from charm_models.model.config import ModelConfig
from charm_models.parallel.parallelism import Parallelism
from charm_models.parallel.tensor import local_size
from charm_models.training.loop import Loop


def arrange(
    config: ModelConfig, parallel: Parallelism, loop: Loop, layout: Layout | None = None
) -> tuple[Parallelism, charm_jax.Estimate]:
    """The options to train with, and the modelled cost of the widest attention call under them.

    One long document takes zigzag. Packed ones take snake, or where that is modelled to be faster,
    natural order with a window of the longest, in which distant shards never meet.
    """
    lengths, ways = None, [dataclasses.replace(parallel, layout=layout or "zigzag")]
    if loop.corpus.packed:
        lengths = loop.corpus.sample_lengths(loop.length)
    if lengths is not None and parallel.size("seq") > 1:
        longest = max(each.file.longest for each in (loop.corpus, loop.held_out) if each)
        window = longest - 1 if longest < loop.length else None
        natural = dataclasses.replace(parallel, layout="contiguous", packed_window=window)
        if layout is None:
            ways = [natural] * (window is not None) + [
                dataclasses.replace(parallel, layout="snake")
            ]
        elif layout == "contiguous":
            ways = [natural]
    costs = [(way, _estimate(config, way, loop, lengths)) for way in ways]
    way, cost = min(costs, key=lambda pair: pair[1].seconds)
    if len(set(config.windows)) > 1:  # Each kind of layer then picks its own.
        return way, cost
    return dataclasses.replace(way, schedule=cost.schedule), cost


def _estimate(
    config: ModelConfig, parallel: Parallelism, loop: Loop, lengths: np.ndarray | None
) -> charm_jax.Estimate:
    widest = max(window or loop.length for window in config.windows) - 1
    lefts = [n for n in (parallel.packed_window, widest) if n is not None and n < loop.length - 1]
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
        local_window_size=(min(lefts), 0) if lefts else None,
        layout=parallel.layout,
        document_lengths=lengths,
    )
