"""Heads of more than 256, under ptxrun or on a GPU, against the float64 reference.

`CHARM_DRAWS=8` runs every size on both chips.
"""

import os
from dataclasses import replace

import gpus
import h100
import jax
import numpy as np
import pytest
import sass
from gpus import SEEDS
from tile_problems import EVERY_FEATURE, Problem, assert_close, both_passes, check, solve

from charm_jax.kernels.pallas import PallasKernel, tuning
from charm_jax.kernels.pallas.kernel import DecodingKernel

DRAWS = int(os.environ.get("CHARM_DRAWS", "2"))
CHIPS = ["h100", "b200"]
# The first two have thread blocks that take no step, and others that take several.
CASES = {
    "576/512": Problem(70, 200, 1, 2, 1, 576, 512, "float16", offset=20, **EVERY_FEATURE),
    "512": Problem(256, 128, head_size=512, right=0, offset=-128, carry=True),
    "320": Problem(128, 128, heads=4, key_heads=2, head_size=320, carry=True, alibi=True),
    "64/448": Problem(100, 100, head_size=64, value_size=448),
    "520/72": Problem(100, 100, head_size=520, value_size=72, right=0),
}


@pytest.mark.parametrize(
    ("gpu", "sizes"),
    [(chip, sizes) for chip in CHIPS for sizes in CASES]
    if DRAWS > 2
    else list(zip(CHIPS, CASES, strict=False)),
    indirect=["gpu"],
)
def test_matches_float64_and_spills_nothing(gpu, sizes):
    """A key head's query heads share a thread block."""
    blocks = replace(tuning.default(512, gpus.ARCHITECTURES[gpu.chip]), thread_blocks=1)
    for gpu.seed in range(DRAWS // 4 + 1):
        check(gpus.kernel(gpu, tuning=blocks), CASES[sizes])
    gpus.assert_no_spills(gpu)


@pytest.mark.parametrize(
    ("gpu", "sizes"),
    [(chip, sizes) for chip in CHIPS for sizes in ((320, 320), (512, 512), (576, 512))]
    if DRAWS > 2
    else [("h100", (320, 320)), ("b200", (576, 512))],
    indirect=["gpu"],
    ids=str,
)
def test_decoding_ignores_what_no_query_sees(gpu, sizes):
    """The keys are split in two, and their number is no multiple of a block."""
    problem = Problem(2, 1032, 1, 4, 1, *sizes, left=250, right=0, offset=1028, carry=True)
    tile, carry, sums, *upstream = problem.arrays()
    expected, _, _ = solve(tile, problem.config, carry, sums, *upstream)
    for unseen, fault in ((slice(778), np.inf), (slice(1030, None), np.nan)):
        tile.key[:, unseen] = tile.value[:, unseen] = fault
    kernel = DecodingKernel(architecture=gpus.ARCHITECTURES[gpu.chip])
    for gpu.seed in SEEDS:
        assert_close(kernel.forward(tile, problem.config, carry), expected, problem.dtype)
    gpus.assert_no_spills(gpu)


@pytest.mark.h100
@pytest.mark.slow
@pytest.mark.old_ptxas
def test_the_old_ptxas_leaves_their_products_alone():
    sharding = jax.NamedSharding(h100.mesh(1, 1), jax.P())
    problem = Problem(256, 256, head_size=512, right=0, carry=True)
    run, arguments = both_passes(PallasKernel(), problem, sharding)
    _, kernels = sass.compile(jax.jit(run).lower(*arguments))
    assert len(kernels) == 4
    sass.assert_at_full_speed(kernels)


@pytest.mark.parametrize("architecture", ["hopper", "blackwell"])
def test_blocks_for_narrower_heads_are_refused(architecture):
    kernel = PallasKernel(architecture=architecture, tuning=tuning.default(128, architecture))
    run, arguments = both_passes(kernel, Problem(head_size=512))
    with pytest.raises(ValueError, match=r"heads of over 256; start from tuning\.default"):
        jax.eval_shape(run, *arguments)
