"""The kernels in the GPU interpreter, with race detection, against float64."""

import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from pallas.problems import EVERY_FEATURE, Problem, assert_close, reference

from charm_jax.kernels.interface import Cotangent, Gradients, Partial
from charm_jax.kernels.pallas import Blocks, PallasKernel, Tuning

pytestmark = pytest.mark.interpreter


def tuned(rows, columns, stages, **options):
    return Tuning(*[Blocks(rows, columns, stages)] * 3, **options)


def check(problem, tuning=None, arrays=None, architecture="hopper"):
    kernel = PallasKernel(interpret=True, tuning=tuning, architecture=architecture)
    tile, carry, sums, *upstream = arrays or problem.arrays()
    partial, cotangent, gradients = reference(tile, problem.rules, carry, sums, *upstream)
    assert_close(kernel.forward(tile, problem.rules, carry), partial, problem.dtype)
    assert_close(kernel.backward(tile, problem.rules, cotangent, sums), gradients, problem.dtype)


CASES = {
    "unmasked": (Problem(keys=384, head_size=128, dtype="float16"), None),
    "causal, zigzag, with rows that see nothing": (
        Problem(queries=512, keys=256, order="zigzag", offset=-200, right=0, head_size=128),
        None,
    ),
    "grouped heads in one thread block, through one stage": (
        Problem(keys=128, heads=4, key_heads=2, order="striped", right=0, alibi=True, carry=True),
        tuned(128, 64, 1, thread_blocks=1),
    ),
    "grouped heads split in two, three warpgroups": (
        Problem(queries=100, keys=190, heads=4, order="shuffled", left=40, carry=True),
        tuned(192, 64, 2, thread_blocks=2),
    ),
    "every feature": (
        Problem(150, 400, 2, 2, head_size=128, dtype="float16", offset=100, **EVERY_FEATURE),
        None,
    ),
    "head size 192 with values of 128": (
        Problem(keys=192, head_size=192, value_size=128, right=0, offset=64, carry=True),
        None,
    ),
    "head size 256": (Problem(keys=128, head_size=256, dtype="float16", carry=True), None),
    "one query, odd head sizes, a negative scale": (
        Problem(queries=1, keys=77, head_size=40, value_size=72, scale=-0.2),
        None,
    ),
}


@pytest.mark.parametrize(("problem", "tuning"), CASES.values(), ids=CASES)
def test_matches_float64(problem, tuning):
    check(problem, tuning)


AMPERE_CASES = {
    "unmasked, grouped heads in one thread block": (
        Problem(queries=128, keys=64, heads=4, key_heads=2, head_size=128, dtype="float16"),
        tuned(64, 32, 2, thread_blocks=1),
    ),
    "every feature": (Problem(150, 200, 2, 2, offset=-80, **EVERY_FEATURE), None),
}


@pytest.mark.parametrize(("problem", "tuning"), AMPERE_CASES.values(), ids=AMPERE_CASES)
def test_ampere_matches_float64(problem, tuning):
    check(problem, tuning, architecture="ampere")


# The tests below share this problem's compiled kernels.
SHARED = Problem(queries=256, keys=256, right=0, dtype="float16", carry=True)
KERNEL = PallasKernel(interpret=True)


def shifted(tile, offset):
    return tile._replace(queries=tile.queries._replace(positions=tile.queries.positions + offset))


def test_an_empty_tile_leaves_the_carry_exactly():
    tile, carry, sums, d_out, d_lse = SHARED.arrays()
    tile = shifted(tile, -256)
    cotangent = Cotangent(d_out, carry.lse, d_lse)
    jax.tree.map(np.testing.assert_array_equal, KERNEL.forward(tile, SHARED.rules, carry), carry)
    gradients = KERNEL.backward(tile, SHARED.rules, cotangent, sums)
    jax.tree.map(np.testing.assert_array_equal, gradients, sums)


def test_empty_blocks_are_not_computed():
    """A masked block would multiply its zero weights by these NaNs."""
    tile, carry, sums, *upstream = SHARED.arrays()
    partial, cotangent, gradients = reference(tile, SHARED.rules, carry, sums, *upstream)
    late_values, early_queries = tile.value.copy(), tile.query.copy()
    late_values[:, 128:] = early_queries[:, :128] = np.nan
    out = KERNEL.forward(tile._replace(value=late_values), SHARED.rules, carry).out
    np.testing.assert_allclose(out[:, :128], partial.out[:, :128], atol=2e-3)
    d_key = KERNEL.backward(tile._replace(query=early_queries), SHARED.rules, cotangent, sums).key
    np.testing.assert_allclose(d_key[:, 128:], gradients.key[:, 128:], atol=2e-3)


def test_float16_weights_survive_a_heavy_carry():
    """After ten million keys, a new key's weight is below float16's smallest subnormal."""
    tile, carry, sums, *upstream = SHARED.arrays()
    carry = Partial(np.zeros_like(carry.out), np.full_like(carry.lse, np.log(1e7)))
    expected, _, _ = reference(tile, SHARED.rules, carry, sums, *upstream)
    assert_close(KERNEL.forward(tile, SHARED.rules, carry), expected, SHARED.dtype)


def test_a_carry_far_below_or_above_does_not_overflow():
    tile, carry, *rest = SHARED.arrays()
    lse = np.where(np.arange(256) % 2, 100, -100).astype(np.float32).reshape(carry.lse.shape)
    check(SHARED, arrays=(tile, carry._replace(lse=lse), *rest))


def test_a_fault_stays_in_its_segment():
    problem = Problem(queries=128, keys=128, segments=True, dtype="float16")
    tile, _, sums, d_out, d_lse = problem.arrays()
    partial, _, gradients = reference(tile, problem.rules, None, sums, d_out, d_lse)
    clean = tile.keys.segments[0] != tile.keys.segments[0, 70]
    for name in ("query", "key", "value", "d_out"):
        for fault in (np.nan, np.inf):
            arrays = {"d_out": d_out, **tile._asdict()}
            arrays[name] = arrays[name].copy()
            arrays[name][0, 70, 0, 5] = fault
            upstream, faulty = arrays.pop("d_out"), tile._replace(**arrays)
            out, lse = KERNEL.forward(faulty, problem.rules, None)
            delta = (out * upstream).sum(-1).swapaxes(1, 2) - d_lse
            got = KERNEL.backward(faulty, problem.rules, Cotangent(upstream, lse, delta), sums)
            for x, y in zip((out, *got[:3]), (partial.out, *gradients[:3]), strict=True):
                np.testing.assert_allclose(x[:, clean], y[:, clean], atol=3e-3, equal_nan=False)
            assert np.isfinite(out).all() == (name == "d_out")
            assert not np.isfinite(got.query).all()
            assert not np.isfinite(got.key).all()


@pytest.mark.parametrize("batch", [1, 2])
def test_under_vmap_with_some_operands_shared(batch):
    problem = Problem(keys=128, batch=batch, right=0, carry=True)
    tile, carry, sums, *upstream = problem.arrays()
    offsets, keys = np.array([0, -60], np.int32), np.stack([tile.key, -tile.key])

    def of(offset, key):
        return shifted(tile, offset)._replace(key=key)

    def run(offset, key, cotangent):
        return (
            KERNEL.forward(of(offset, key), problem.rules, carry),
            KERNEL.backward(of(offset, key), problem.rules, cotangent, sums),
        )

    each = [
        reference(of(offset, key), problem.rules, carry, sums, *upstream)
        for offset, key in zip(offsets, keys, strict=True)
    ]
    partials, cotangents, gradients = jax.tree.map(lambda *xs: np.stack(xs), *each)
    actual = jax.jit(jax.vmap(run, axis_name="seq"))(offsets, keys, cotangents)
    assert_close(actual[0], partials, problem.dtype)
    assert_close(actual[1], gradients, problem.dtype)


def test_some_sums_may_be_missing():
    problem = Problem(keys=128, carry=True)
    tile, carry, sums, *upstream = problem.arrays()
    check(problem, arrays=(tile, carry, Gradients(query=jnp.asarray(sums.query)), *upstream))


RACE = """
import os
from pallas.problems import Problem
from charm_jax.kernels.pallas import PallasKernel
from charm_jax.kernels.pallas.hopper import pipeline

pipeline.Ring.wait = pipeline.Ring.view  # reads a slot without waiting for its copies
problem = Problem(keys=128, right=0)
try:
    PallasKernel(interpret=True).forward(problem.arrays()[0], problem.rules, None).out.tolist()
except Exception as error:
    print(error, flush=True)
os._exit(0)
"""


def test_a_race_is_an_error():
    """In a process of its own, since a failure leaves the interpreter unusable."""
    tests = Path(__file__).parents[1]
    run = subprocess.run([sys.executable, "-c", RACE], cwd=tests, capture_output=True, timeout=300)
    assert b"RACE DETECTED" in run.stdout, run.stderr
