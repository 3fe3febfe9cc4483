"""The kernel for few queries, under ptxrun or on a GPU, against the float64 reference."""

import gpus
import jax
import numpy as np
import pytest
from gpus import SEEDS
from tile_problems import EVERY_FEATURE, Problem, assert_close, check, solve

from charm_jax.kernels.pallas.kernel import DecodingKernel


def kernel_for(gpu):
    return DecodingKernel(architecture=gpus.ARCHITECTURES[gpu.chip])


CASES = {
    "grouped heads, keys split in two": (
        "h100",
        Problem(queries=1, keys=1100, heads=4, key_heads=2, head_size=128, dtype="float16"),
    ),
    "every feature": ("h100", Problem(5, 300, 2, 4, 2, offset=200, **EVERY_FEATURE)),
    "two blocks of rows, striped, odd sizes": (
        "h100",
        Problem(20, 1030, heads=4, head_size=40, value_size=136, order="striped", right=4000),
    ),
    "sinks and a window": ("h100", Problem(2, 600, offset=590, mask="sinks and a window")),
    "every feature on Ampere": ("a100", Problem(3, 200, 2, 4, 2, offset=150, **EVERY_FEATURE)),
}


@pytest.mark.parametrize(("gpu", "problem"), CASES.values(), ids=CASES, indirect=["gpu"])
def test_matches_float64(gpu, problem):
    tile, carry, sums, *upstream = problem.arrays()
    expected, _, _ = solve(tile, problem.config, carry, sums, *upstream)
    for gpu.seed in SEEDS:
        assert_close(kernel_for(gpu).forward(tile, problem.config, carry), expected, problem.dtype)


@pytest.mark.parametrize(
    ("gpu", "size"), [("h100", 128), ("a100", 64), ("ada", 192)], indirect=["gpu"]
)
def test_what_no_query_sees_may_hold_anything(gpu, size):
    problem = Problem(2, 300, heads=2, head_size=size, left=100, right=0, offset=170)
    tile, _, sums, *upstream = problem.arrays()
    partial, cotangent, gradients = solve(tile, problem.config, None, sums, *upstream)
    for unseen, fault in ((slice(70), np.inf), (slice(172, None), np.nan)):
        tile.key[:, unseen] = tile.value[:, unseen] = fault
    kernel = kernel_for(gpu)
    assert_close(kernel.forward(tile, problem.config, None), partial, problem.dtype)
    if gpu.chip == "h100":
        found = kernel.backward(tile, problem.config, cotangent, sums)
        assert_close(found, gradients, problem.dtype)
    tile.value[0, 171, 0, 3] = np.nan
    assert np.isnan(kernel.forward(tile, problem.config, None).out[0, 1, :, 3]).all()


@pytest.mark.every_jax
def test_a_query_that_sees_nothing(gpu):
    check(kernel_for(gpu), Problem(2, 128, right=0, offset=-1))


@pytest.mark.ptxrun
def test_blocks_past_the_end_are_not_read_and_heads_share_their_products(gpu):
    problem = Problem(queries=1, keys=2048, heads=8, right=0)
    tile = problem.arrays()[0]

    def issued(opcode, position):
        """By warps, in one more run."""
        at = tile._replace(queries=tile.queries._replace(positions=np.int32([[position]])))
        jax.block_until_ready(kernel_for(gpu).forward(at, problem.config, None))
        [kernel] = gpu.kernels.values()
        counts, kernel.issued = kernel.issued, np.zeros_like(kernel.issued)
        instructions = kernel.code.program.instructions
        return sum(n for n, x in zip(counts, instructions, strict=True) if opcode in x.opcode)

    # Past one block for each of the four thread blocks, the copies grow with the blocks in use.
    four, five, sixteen = (issued("cp.async.bulk.tensor", 128 * n - 100) for n in (4, 5, 16))
    assert sixteen - four == 12 * (five - four) > 0
    warps, products = 4, 64 // 16 + 128 // 16
    assert issued("wgmma.mma_async", 639) == 5 * warps * products
