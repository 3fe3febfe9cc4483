"""The kernels that Blackwell GPUs get: compiled, and under ptxrun or on a GPU against float64."""

import os
import random
import subprocess
import sys
from dataclasses import replace

import drawn_masks
import gpus
import jax
import numpy as np
import pytest
from gpus import SEEDS, assert_no_spills
from tile_problems import EVERY_FEATURE, Problem, assert_close, both_passes, check, solve

from charm_jax.kernels.interface import Cotangent, Partial, merge
from charm_jax.kernels.pallas import Blocks, PallasKernel, tuning
from charm_jax.kernels.pallas.kernel import DecodingKernel

DRAWS = int(os.environ.get("CHARM_DRAWS", "2"))
on_b200 = pytest.mark.parametrize("gpu", ["b200"], indirect=True)
UNCAPPED = EVERY_FEATURE | {"soft_cap": None}

# Each ring of buffers goes round in one of these at least.
CASES = {
    "unmasked": (Problem(256, 384, head_size=128, dtype="float16"), {}),
    "causal, zigzag, with rows that see nothing": (
        Problem(512, 640, order="zigzag", offset=-300, right=0, carry=True),
        {},
    ),
    "all but a soft cap, grouped heads in one thread block": (
        Problem(150, 300, 2, 2, head_size=128, dtype="float16", offset=100, **UNCAPPED),
        {"tuning": replace(tuning.default(128, "blackwell"), thread_blocks=1)},
    ),
    "every feature, which takes two gradient kernels": (
        Problem(200, 300, heads=2, head_size=128, order="shuffled", scale=-0.2, **EVERY_FEATURE),
        {},
    ),
    "keys of 192 with values of 128": (
        Problem(200, 192, head_size=192, value_size=128, right=0, offset=64),
        {},
    ),
    "head size 256, with thread blocks that take no step": (
        Problem(256, 256, head_size=256, right=0, offset=-128, carry=True),
        {},
    ),
}


@on_b200
@pytest.mark.parametrize(
    ("problem", "options"),
    [  # The first takes the one gradient kernel for heads of 128, which the lowering tests don't.
        pytest.param(*case, id=name, marks=[pytest.mark.every_jax] * (name == "unmasked"))
        for name, case in CASES.items()
    ],
)
def test_matches_float64_and_spills_nothing(gpu, problem, options):
    for gpu.seed in SEEDS:
        check(gpus.kernel(gpu, **options), problem)
    assert_no_spills(gpu)


@on_b200
@pytest.mark.parametrize("seed", range(DRAWS // 2))
def test_drawn_features(gpu, seed):
    pick, size = random.Random(seed), (64, 128, 40, 128, 64, 192, 256)[seed % 7]
    features = {name: x for name, x in EVERY_FEATURE.items() if pick.random() < 0.3}
    problem = Problem(
        *(pick.choice([77, 256, 400]) for _ in range(2)),
        heads=pick.choice([1, 2]),
        head_size=size,
        value_size=pick.choice([size, size, 64, 128]),
        dtype=pick.choice(["bfloat16", "float16"]),
        order=pick.choice(["natural", "zigzag", "striped"]),
        mask=drawn_masks.KINDS[seed % len(drawn_masks.KINDS)],
        **features,
    )
    kernel = gpus.kernel(gpu, deterministic=pick.random() < 0.3)
    for gpu.seed in range(2 * seed, 2 * seed + 2):
        check(kernel, problem)


@on_b200
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_rows_whose_logits_grow_are_rescaled_in_time(gpu, dtype):
    """From block to block, logits grow by nothing in the first warp, and in the last by enough to
    overflow. Between are rows that keep their base for a block or two."""
    problem = Problem(256, 512, dtype=dtype, scale=1.0, carry=True)
    tile, carry, sums, *upstream = problem.arrays()
    tile.query[:] *= 0.1
    tile.query[0, :, 0, 0] = np.where(np.arange(256) < 32, 0, np.geomspace(0.1, 100, 256))
    tile.key[0, :, 0, 0] = np.arange(512) // 128
    expected, _, _ = solve(tile, problem.config, carry, sums, *upstream)
    for gpu.seed in SEEDS:
        out, lse, _ = gpus.kernel(gpu).forward(tile, problem.config, carry)
        assert_close(Partial(out, None), Partial(expected.out, None), dtype)
        np.testing.assert_allclose(lse, expected.lse, rtol=1e-6, atol=2e-5)


@on_b200
@pytest.mark.parametrize("head_size", [128, 192])
def test_arrivals_are_merged_and_last_results_rounded(gpu, head_size):
    """The first queries and the last keys see nothing, so their thread blocks take no step."""
    problem = Problem(512, 384, head_size=head_size, right=0, offset=-256, carry=True)
    problem = replace(problem, dtype="float16")
    tile, carry, sums, *upstream = problem.arrays()
    _, more, addends, *_ = problem.arrays(seed=1)
    more = more._replace(out=more.out.astype(np.float16))
    addends = jax.tree.map(lambda x: x.astype(np.float16), addends)
    earlier, both = jax.device_get(merge(carry, more)), jax.tree.map(np.add, sums, addends)
    partial, cotangent, gradients = solve(tile, problem.config, earlier, both, *upstream)

    kernel, names = gpus.kernel(gpu), frozenset(("query", "key", "value"))
    out, lse, _ = kernel.forward(tile, problem.config, carry, more, last=True)
    found = kernel.backward(tile, problem.config, cotangent, sums, addends, names)
    assert {x.dtype.name for x in (out, *found[:3])} == {"float16"}
    assert_close(Partial(np.float32(out), lse), partial, problem.dtype)
    assert_close(jax.tree.map(np.float32, found), gradients, problem.dtype)
    assert_no_spills(gpu)


@pytest.mark.parametrize(
    ("gpu", "kernel", "queries"),
    [("b200", DecodingKernel, 3), ("rtx50", PallasKernel, 100)],
    indirect=["gpu"],
)
def test_the_mma_kernels_serve_where_tcgen05_does_not(gpu, kernel, queries):
    gpus.skip_if_jax_is_too_old("ampere")
    problem = Problem(queries, 200, heads=2, head_size=128, right=0, offset=90, carry=True)
    tile, carry, sums, *upstream = problem.arrays()
    partial, cotangent, gradients = solve(tile, problem.config, carry, sums, *upstream)
    mma = kernel(architecture="ampere")
    for gpu.seed in SEEDS:
        assert_close(mma.forward(tile, problem.config, carry), partial, problem.dtype)
    if kernel is PallasKernel:
        assert_close(mma.backward(tile, problem.config, cotangent, sums), gradients, problem.dtype)
    assert_no_spills(gpu)


@on_b200
@pytest.mark.ptxrun
def test_both_passes_fail_if_products_do_not_wait_their_turn(gpu, monkeypatch):
    from charm_jax.kernels.pallas.blackwell import warp_specialization

    monkeypatch.setattr(warp_specialization, "wait_to_multiply", lambda barrier: None)
    problem, kernel = Problem(256, 256), gpus.kernel(gpu)
    tile, _, sums, d_out, d_lse = problem.arrays()
    for gpu.seed in SEEDS:
        for run in (
            lambda: kernel.forward(tile, problem.config, None),
            lambda: kernel.backward(tile, problem.config, Cotangent(d_out, d_lse, d_lse), sums),
        ):
            jax.block_until_ready(run())
            fault, gpu.error = gpu.error, None
            assert getattr(fault, "kind", fault) in {"race", "fence", "uninitialised", "phase"}


@pytest.mark.h100
@pytest.mark.parametrize("name", ["loops", "step"])
def test_compiles_to_tcgen05_without_spills(name):
    """`pytest -s` shows the loops' instructions, and the memory of the GPT's step on two GPUs."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-m", "blackwell_gpus", name]
    run = subprocess.run(command, env=environment, capture_output=True, text=True)
    print(run.stdout)
    assert run.returncode == 0, run.stderr[-4000:]


@pytest.mark.parametrize("head_size", [64, pytest.param(128, marks=pytest.mark.every_jax)])
def test_every_feature_lowers(head_size):
    problem = Problem(head_size=head_size, **EVERY_FEATURE)
    run, arguments = both_passes(PallasKernel(architecture="blackwell"), problem)
    lowered = jax.jit(run).trace(*arguments).lower(lowering_platforms=("cuda",))
    assert lowered.as_text().count("@mosaic_gpu") == (2 if head_size == 64 else 3)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"forward": Blocks(64, 128, 2)}, "forward has rows=64, which blackwell can't run"),
        ({"key_gradient": Blocks(256, 64, 2)}, r"key_gradient has rows=256.*one of \(128,\)"),
        ({"decoding": Blocks(64, 64, 2)}, "use decoding=None"),
    ],
)
def test_blocks_that_it_cannot_run_are_refused(changes, message):
    blocks = replace(tuning.default(64, "blackwell"), **changes)
    with pytest.raises(ValueError, match=message):
        PallasKernel(architecture="blackwell", tuning=blocks)


def test_it_neither_decodes_nor_is_interpreted():
    problem = Problem(queries=1)
    with pytest.raises(ValueError, match="can't be interpreted"):
        PallasKernel(architecture="blackwell", interpret=True)
    refused = DecodingKernel(architecture="blackwell").refusal(problem.arrays()[0], problem.config)
    assert 'architecture="ampere"' in refused.reason
