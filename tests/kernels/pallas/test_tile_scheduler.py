"""The order in which thread blocks start, in a model of an H100 that takes them as it gets free."""

import heapq

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from charm_jax import masks
from charm_jax.kernels.interface import Cotangent, Gradients, KernelConfig, TileArrays, Tokens
from charm_jax.kernels.pallas import PallasKernel, work_lists
from charm_jax.kernels.pallas.launch import Launch
from charm_jax.kernels.pallas.tile_scheduler import TileScheduler

MULTIPROCESSORS = 132


def tile_indices(scheduler, batch):
    return jax.device_get(scheduler.tile_index(np.arange(scheduler.thread_blocks(batch)), batch))


def over_a_perfect_split(launch, lists):
    steps = lists[0, tile_indices(launch.scheduler, launch.batch).rank, work_lists.TOTAL_COUNT]
    free_at = [0] * MULTIPROCESSORS
    for count in steps.tolist():
        heapq.heapreplace(free_at, free_at[0] + count)
    return max(free_at) / (steps.sum() / MULTIPROCESSORS)


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize(("batch", "length"), [(1, 4096), (2, 4096), (1, 8192)])
def test_causal_grouped_heads_fill_the_gpu_to_the_end(monkeypatch, batch, length, deterministic):
    launches = []

    def record(launch, inputs, carry):
        launches.append((launch, inputs.work_list))
        return {name: jnp.zeros((batch, *x.shape), x.dtype) for name, x in launch.results.items()}

    def backward():
        query, key = (jnp.zeros((batch, length, n, 128), jnp.bfloat16) for n in (32, 8))
        tokens, lse = Tokens(jnp.arange(length)[None]), jnp.zeros((batch, 32, length))
        tile, config = (
            TileArrays(query, key, key, tokens, tokens),
            KernelConfig(1.0, masks.causal().rule, in_order=True),
        )
        kernel = PallasKernel(deterministic=deterministic)
        return kernel.backward(tile, config, Cotangent(query, lse, lse), Gradients())

    monkeypatch.setattr(Launch, "__call__", record)
    jax.eval_shape(backward)
    ratios = {launch.name: over_a_perfect_split(launch, lists) for launch, lists in launches}
    print(ratios)
    assert len(ratios) == 1 + deterministic and max(ratios.values()) <= 1.05


@pytest.mark.parametrize(("batch", "heads", "row_blocks"), [(3, 7, 40), (1, 12, 128), (5, 1, 1)])
def test_every_place_is_taken_once(batch, heads, row_blocks):
    found = zip(*tile_indices(TileScheduler(heads, row_blocks, 2**23), batch), strict=True)
    assert sorted(found) == list(np.ndindex(batch, heads, row_blocks))


def test_long_sequences_go_a_few_heads_at_a_time_for_the_cache():
    first_wave = tile_indices(TileScheduler(32, 256, 2**23), 2).head[:MULTIPROCESSORS]
    assert set(first_wave.tolist()) == {0, 1}
