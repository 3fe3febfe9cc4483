"""`PallasKernel(interpret=True)` gives the same numbers, with no compiler."""

import pytest
from tile_problems import Problem, check

from charm_jax.kernels.pallas import PallasKernel
from charm_jax.kernels.pallas.kernel import DecodingKernel

pytestmark = [pytest.mark.interpreter, pytest.mark.slow]


@pytest.mark.parametrize("architecture", ["hopper", "ampere"])
def test_matches_float64(architecture):
    problem = Problem(queries=100, keys=128, heads=2, right=0, offset=28, carry=True)
    check(PallasKernel(interpret=True, architecture=architecture), problem)


def test_decoding_matches_float64():
    problem = Problem(queries=1, keys=200, heads=2, right=0, offset=150)
    check(DecodingKernel(interpret=True), problem)
