"""The compiled Hopper kernel against the float64 recurrence, and what a call costs on 16 H100."""

import os
import random
from dataclasses import replace

import gpus
import h100
import jax
import linear_budget
import linear_cases
import numpy as np
import pytest
import sass
from linear_cases import Case

KERNEL = Case(0, dtype="bfloat16", sizes=(128, 128), implementation="pallas")
# The tests of this case share its compilation.
PACKED = replace(KERNEL, tokens=280, shards=2, layout="zigzag", documents=3)


def runnable(case):
    """With too few GPUs, `vmap` stands in for the mesh."""
    return replace(case, how="vmap_axis") if case.shards > jax.device_count() else case


def drawn(seed):
    pick = random.Random(seed).choice
    shards = pick([2, 3])
    return replace(
        KERNEL,
        tokens=2 * shards * pick([33, 64, 70]),
        shards=shards,
        layout=pick(["contiguous", "zigzag", "striped"]),
        how=("vmap_axis", "explicit", "shard_map")[seed % 3],
        documents=pick([0, 5]),
        states=pick([True, False]),
        batch=pick([1, 2]),
        heads=pick([(1, 1), (2, 2), (1, 3)]),
        seed=seed,
    )


@pytest.mark.parametrize("seed", range(int(os.environ.get("CHARM_DRAWS", 2)) // 2))
def test_drawn_cases(gpu, seed):
    gpu.seed = seed
    linear_cases.check(runnable(drawn(seed)))


def test_packed_documents_with_every_decay_and_a_nan(gpu):
    case = runnable(PACKED)
    linear_cases.check(case)
    for gpu.seed, log_decay in enumerate([0, -50, -np.inf], 1):
        given = linear_cases.arrays(case)
        given["log_decay"][:] = log_decay
        linear_cases.check(case, given)
    linear_cases.check_that_nan_stays_in_its_document(case, ["key", "d_out"])
    gpus.assert_no_spills(gpu)


@pytest.mark.every_jax
def test_a_thousand_equal_keys(gpu):
    case = replace(KERNEL, tokens=1024, heads=(1, 1))
    for beta, same_values in ((1e-4, False), (1, True), (1.99, False)):
        linear_cases.check_repeated_token(case, beta, same_values)


@pytest.mark.h100
@pytest.mark.old_ptxas
def test_the_budget_of_qwens_call_on_16_gpus():
    function, arrays = linear_budget.program(h100.mesh(2, 8), **linear_budget.CASES["zigzag"])
    compiled, kernels = sass.compile(function.lower(*arrays))
    sass.assert_at_full_speed(kernels)
    assert len(linear_budget.launches(compiled)) <= 150
    assert linear_budget.bytes_outside_kernels(compiled) <= 3e9
    order = h100.order(compiled)
    assert (h100.hidden(order), h100.exposed(order)) == (4, 0), order
