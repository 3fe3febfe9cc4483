"""ptxrun gives the right numbers for kernels that work on GPUs, and finds each planted fault."""

import functools
from dataclasses import replace

import blackwell_kernels as blackwell
import gpus
import jax
import jax.numpy as jnp
import known_kernels as known
import numpy as np
import ptxrun
import pytest

from charm_jax import reference
from charm_jax._base.compat import JAX_VERSION

pytestmark = pytest.mark.ptxrun
SEEDS = range(3)

GRADIENTS = functools.partial(known.jax_attention, 64, gradients=True)
B200, NATIVE = {"chip": "b200"}, "TCGEN05_TMEM_NATIVE"
UNAWAITED = {**B200, "await_stores": False}
BLACKWELL_MATMUL = functools.partial(blackwell.jax_matmul, 128, 64, np.float16)
RIGHT = {
    "JAX's matmul": (lambda: known.jax_matmul(64, np.float16), {}),
    "JAX's matmul, bfloat16, swizzle 64": (lambda: known.jax_matmul(32, jnp.bfloat16), {}),
    "JAX's transposed ragged dot": (known.jax_ragged_dot, {}),
    "JAX's causal attention": (lambda: known.jax_attention(128, causal=True), {}),
    "JAX's attention gradients": (GRADIENTS, {"fence_reads": False}),
    "arithmetic": (known.arithmetic, {}),
    "pipeline": (known.pipeline, {}),
    "mma": (known.ampere, {"chip": "a100"}),
    "JAX's Blackwell matmul": (BLACKWELL_MATMUL, UNAWAITED),
    "JAX's Blackwell matmul, bfloat16, swizzle 64": (
        lambda: blackwell.jax_matmul(64, 32, jnp.bfloat16),
        UNAWAITED,
    ),
    "an indexed branch, and pairs of float32": (blackwell.branches, B200),
    "tcgen05, stored by fragments": (lambda: blackwell.chain("", ("TCGEN05", NATIVE)), B200),
    "tcgen05, stored by rows": (lambda: blackwell.chain("", (NATIVE, "TCGEN05")), B200),
}


@pytest.mark.parametrize(("make", "options"), RIGHT.values(), ids=RIGHT)
def test_a_right_kernel_gives_its_numbers(make, options):
    gpus.skip_if_jax_is_too_old(gpus.ARCHITECTURES[options.get("chip", "h100")])
    if options is UNAWAITED and JAX_VERSION < (0, 11):
        pytest.skip("there a warp's idle lanes can miss a phase of the matmul's mbarrier")
    with ptxrun.on_cpu(**options) as gpu:
        function, arguments, expected = make()
        run, limit = jax.jit(function), max(1e-3, jnp.finfo(arguments[0].dtype).eps)
        for gpu.seed in SEEDS:
            found = jax.tree.leaves(run(*arguments))
            for x, y in zip(found, jax.tree.leaves(expected), strict=True):
                assert reference.error(x, np.asarray(y, np.float64)) < limit
        assert gpu.launches >= len(SEEDS)


def faults(make, chip="h100", **demands):
    """The kinds of fault that the seeds end in, with None for a seed that ends in none."""
    kinds = set()
    with ptxrun.on_cpu(chip, **demands) as gpu:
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


@pytest.mark.every_jax
@pytest.mark.parametrize(("fault", "kinds"), PLANTED.items(), ids=PLANTED)
def test_a_planted_fault_is_found_on_every_seed(fault, kinds):
    assert faults(lambda: known.pipeline(fault)) <= set(kinds.split("|"))


PLANTED_IN_TCGEN05 = {
    "no wait for a load": "race",
    "operand overwritten": "race",
    "adds to nothing": "uninitialised",
    "scores read early": "race|uninitialised",
    "stores not awaited": "race",
    "no wait for the stores": "race|uninitialised",
    "no fences": "race",
    "operand stored again": "race",
    "products of two shapes": "race",
    "no commit": "deadlock",
    "exit before a commit": "race",
    "load not awaited": "race",
    "columns out of bounds": "bounds",
}


@pytest.mark.parametrize(("fault", "kinds"), PLANTED_IN_TCGEN05.items(), ids=PLANTED_IN_TCGEN05)
def test_a_fault_planted_in_tcgen05_is_found_on_every_seed(fault, kinds):
    assert faults(lambda: blackwell.chain(fault), "b200") <= set(kinds.split("|"))


@pytest.mark.parametrize(
    ("opcode", "kind"),
    [
        ("tcgen05.fence::after", "fence"),
        ("tcgen05.fence::before", "race"),
        ("tcgen05.wait::ld", "race"),
        ("tcgen05.dealloc", "bounds"),
    ],
)
def test_jaxs_blackwell_matmul_fails_without_an_instruction(opcode, kind, monkeypatch):
    parse = ptxrun.kernel.parse

    def without(path):
        program = parse(path)
        kept = [
            replace(x, opcode="bar.warp.sync") if x.opcode.startswith(opcode) else x
            for x in program.instructions
        ]
        return replace(program, instructions=kept)

    monkeypatch.setattr(ptxrun.kernel, "parse", without)
    # Some faults need a thread block to take a third tile, and so use an accumulator again.
    assert faults(BLACKWELL_MATMUL, **UNAWAITED) - {None} == {kind}


def test_a_missing_wait_for_cp_async_is_a_race():
    gpus.skip_if_jax_is_too_old("ampere")
    assert faults(lambda: known.ampere("no wait for cp.async"), "a100") == {"race"}


def test_tma_needs_a_fence_to_overwrite_what_was_read():
    """JAX's kernel for dK and dV has none after it reads the log-sum-exp."""
    assert faults(GRADIENTS) == {"proxy"}


def test_a_thread_block_must_await_its_stores():
    """JAX's Blackwell matmul leaves its last one running."""
    assert faults(BLACKWELL_MATMUL, **B200) == {"race"}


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
