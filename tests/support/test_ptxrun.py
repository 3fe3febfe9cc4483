"""ptxrun gives the right numbers for kernels that work on GPUs, and finds each planted fault."""

import functools

import jax
import jax.numpy as jnp
import known_kernels as known
import numpy as np
import ptxrun
import pytest

from charm_jax import reference

pytestmark = pytest.mark.ptxrun
SEEDS = range(3)

GRADIENTS = functools.partial(known.jax_attention, 64, gradients=True)
RIGHT = {
    "JAX's matmul": (lambda: known.jax_matmul(64, np.float16), {}),
    "JAX's matmul, bfloat16, swizzle 64": (lambda: known.jax_matmul(32, jnp.bfloat16), {}),
    "JAX's transposed ragged dot": (known.jax_ragged_dot, {}),
    "JAX's causal attention": (lambda: known.jax_attention(128, causal=True), {}),
    "JAX's attention gradients": (GRADIENTS, {"fence_reads": False}),
    "arithmetic": (known.arithmetic, {}),
    "pipeline": (known.pipeline, {}),
    "mma": (known.ampere, {"chip": "a100"}),
}


@pytest.mark.parametrize(("make", "options"), RIGHT.values(), ids=RIGHT)
def test_a_right_kernel_gives_its_numbers(make, options):
    with ptxrun.on_cpu(**options) as gpu:
        function, arguments, expected = make()
        run, limit = jax.jit(function), max(1e-3, jnp.finfo(arguments[0].dtype).eps)
        for gpu.seed in SEEDS:
            found = jax.tree.leaves(run(*arguments))
            for x, y in zip(found, jax.tree.leaves(expected), strict=True):
                assert reference.error(x, np.asarray(y, np.float64)) < limit
        assert gpu.launches >= len(SEEDS)


def faults(make, chip="h100"):
    """The kinds of fault that the seeds end in, with None for a seed that ends in none."""
    kinds = set()
    with ptxrun.on_cpu(chip) as gpu:
        function, arguments, _ = make()
        run = jax.jit(function)
        for gpu.seed in SEEDS:
            jax.block_until_ready(run(*arguments))
            fault, gpu.error = gpu.error, None
            kinds.add(getattr(fault, "kind", fault))
    return kinds


PLANTED = {
    "no wait for a load": "race|phase",
    "no wait for a free slot": "race|phase",
    "slot released early": "race",
    "sums read early": "in flight",
    "too few arrivals": "race|phase|deadlock",
    "too many arrivals": "deadlock",
    "too many registers": "deadlock",
    "global store out of bounds": "bounds",
    "shared store out of bounds": "bounds",
    "no proxy fence": "proxy",
    "no wait for a store": "race",
    "thread blocks collide": "race",
}


@pytest.mark.parametrize(("fault", "kinds"), PLANTED.items(), ids=PLANTED)
def test_a_planted_fault_is_found_on_every_seed(fault, kinds):
    assert faults(lambda: known.pipeline(fault)) <= set(kinds.split("|"))


def test_a_missing_wait_for_cp_async_is_a_race():
    assert faults(lambda: known.ampere("no wait for cp.async"), "a100") == {"race"}


def test_tma_needs_a_fence_to_overwrite_what_was_read():
    """JAX's kernel for dK and dV has none after it reads the log-sum-exp."""
    assert faults(GRADIENTS) == {"proxy"}


def test_a_fault_gives_nan_and_is_raised_on_leaving():
    function, arguments, _ = known.pipeline("slot released early")
    with pytest.raises(ptxrun.Fault, match="race"), ptxrun.on_cpu():
        out = np.asarray(jax.jit(function)(*arguments))
    assert np.isnan(out).all()


def test_tanh_has_the_error_that_ptx_allows():
    half = np.append(np.geomspace(1e-6, 8, 509), [0, 30, np.inf]).astype(np.float32)
    x = np.concatenate([half, -half])
    with ptxrun.on_cpu() as gpu:
        found = np.asarray(known.elementwise(jnp.tanh, x))
        gpu.seed += 1
        np.testing.assert_array_equal(known.elementwise(jnp.tanh, x[::-1].copy()), found[::-1])
    np.testing.assert_array_equal(found[512:], -found[:512])
    np.testing.assert_array_equal(found[509:512], [0, 1, 1])
    assert found.max() == 1
    errors = (found[:509] / np.tanh(np.float64(half[:509])) - 1) * 2**11
    assert -1.001 < errors.min() < -0.9
    assert 0.9 < errors.max() < 1.001
