"""The compiled kernels, under ptxrun or on a GPU, against the float64 reference."""

from dataclasses import replace

import gpus
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gpus import SEEDS
from tile_problems import EVERY_FEATURE, Problem, assert_close, check, solve

from charm_jax.kernels.interface import Cotangent, Gradients, Partial, merge
from charm_jax.kernels.pallas import Blocks, Tuning
from charm_jax.kernels.pallas.tuning import default


def tuned(rows, columns, stages, **options):
    return Tuning(*[Blocks(rows, columns, stages)] * 3, **options)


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
        Problem(100, 300, 2, 2, head_size=128, dtype="float16", offset=100, **EVERY_FEATURE),
        None,
    ),
    "every operation of a mask": (
        Problem(keys=128, offset=20, valid=True, mask="every operation"),
        None,
    ),
    "spans, with no comparison for validity to ride on": (
        Problem(250, 256, order="zigzag", alibi=True, mask="spans"),
        None,
    ),
    "a soft cap of 50": (Problem(keys=128, soft_cap=50.0, dtype="float16"), None),
    "logits near a soft cap of 50": (Problem(keys=128, soft_cap=50.0, scale=1.0), None),
    "a soft cap far above the logits": (Problem(keys=128, soft_cap=1e6, dtype="float16"), None),
    "one backward kernel, with grouped heads and every mask": (
        Problem(200, 256, 2, 2, head_size=128, left=90, right=5, segments=True, valid=True),
        replace(default(128), thread_blocks=1),
    ),
    "one backward kernel, with heads of 64 and dropout": (
        Problem(queries=384, keys=128, heads=2, right=0, dropout_rate=0.25, carry=True),
        None,
    ),
    "keys of 128 with values of 64": (Problem(head_size=128, value_size=64, alibi=True), None),
    "keys of 64 with values of 128": (Problem(keys=128, value_size=128), None),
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


@pytest.mark.parametrize(
    ("problem", "tuning"),
    [
        pytest.param(*case, id=name, marks=[pytest.mark.every_jax] * (name == "every feature"))
        for name, case in CASES.items()
    ],
)
def test_hopper_matches_float64(gpu, problem, tuning):
    for gpu.seed in SEEDS:
        check(gpus.kernel(gpu, tuning=tuning), problem)


@pytest.mark.parametrize("head_size", [64, 128])
def test_the_deterministic_backward_gives_the_same_bits_on_every_run(gpu, head_size):
    problem = Problem(queries=128, keys=512, head_size=head_size, right=0, offset=384)
    tile, _, sums, *upstream = problem.arrays()
    _, cotangent, expected = solve(tile, problem.config, None, sums, *upstream)
    kernel, runs = gpus.kernel(gpu, deterministic=True), []
    for gpu.seed in SEEDS:
        runs.append(jax.device_get(kernel.backward(tile, problem.config, cotangent, sums)))
        jax.tree.map(np.testing.assert_array_equal, runs[0], runs[-1])
    assert_close(runs[0], expected, problem.dtype)


AMPERE_CASES = {
    "unmasked, grouped heads in one thread block": (
        "a100",
        Problem(queries=64, keys=64, heads=4, key_heads=2, head_size=128, dtype="float16"),
        tuned(64, 32, 2, thread_blocks=1),
    ),
    "every feature": ("a100", Problem(150, 200, 2, 2, offset=-80, **EVERY_FEATURE), None),
    "head size 256 in Ada's shared memory": (
        "ada",
        Problem(queries=64, keys=96, head_size=256, right=0, offset=32, carry=True),
        None,
    ),
}


@pytest.mark.parametrize(
    ("gpu", "problem", "tuning"), AMPERE_CASES.values(), ids=AMPERE_CASES, indirect=["gpu"]
)
def test_ampere_matches_float64(gpu, problem, tuning):
    for gpu.seed in SEEDS:
        check(gpus.kernel(gpu, tuning=tuning), problem)


# The tests below share this problem's PTX.
SHARED = Problem(queries=256, keys=256, right=0, dtype="float16", carry=True)


@pytest.fixture
def kernel(gpu):
    return gpus.kernel(gpu)


def shifted(tile, offset):
    return tile._replace(queries=tile.queries._replace(positions=tile.queries.positions + offset))


def test_an_empty_tile_leaves_the_carry_exactly(kernel):
    tile, carry, sums, d_out, d_lse = SHARED.arrays()
    tile = shifted(tile, -256)
    cotangent = Cotangent(d_out, carry.lse, d_lse)
    jax.tree.map(np.testing.assert_array_equal, kernel.forward(tile, SHARED.config, carry), carry)
    gradients = kernel.backward(tile, SHARED.config, cotangent, sums)
    jax.tree.map(np.testing.assert_array_equal, gradients, sums)


def test_empty_blocks_are_not_computed(kernel):
    """A masked block would multiply its zero weights by these NaNs."""
    tile, carry, sums, *upstream = SHARED.arrays()
    partial, cotangent, gradients = solve(tile, SHARED.config, carry, sums, *upstream)
    late_values, early_queries = tile.value.copy(), tile.query.copy()
    late_values[:, 128:] = early_queries[:, :128] = np.nan
    out = kernel.forward(tile._replace(value=late_values), SHARED.config, carry).out
    np.testing.assert_allclose(out[:, :128], partial.out[:, :128], atol=2e-3)
    d_key = kernel.backward(tile._replace(query=early_queries), SHARED.config, cotangent, sums).key
    np.testing.assert_allclose(d_key[:, 128:], gradients.key[:, 128:], atol=2e-3)


def test_float16_weights_survive_a_heavy_carry(kernel):
    """After ten million keys, a new key's weight is below float16's smallest subnormal."""
    tile, carry, sums, *upstream = SHARED.arrays()
    carry = Partial(np.zeros_like(carry.out), np.full_like(carry.lse, np.log(1e7)))
    expected, _, _ = solve(tile, SHARED.config, carry, sums, *upstream)
    assert_close(kernel.forward(tile, SHARED.config, carry), expected, SHARED.dtype)


def test_a_carry_far_below_or_above_does_not_overflow(kernel):
    tile, carry, *rest = SHARED.arrays()
    lse = np.where(np.arange(256) % 2, 100, -100).astype(np.float32).reshape(carry.lse.shape)
    check(kernel, SHARED, (tile, carry._replace(lse=lse), *rest))


@pytest.mark.parametrize("soft_cap", [None, 50.0])
def test_a_fault_stays_in_its_segment(kernel, soft_cap):
    problem = Problem(queries=128, keys=128, segments=True, dtype="float16", soft_cap=soft_cap)
    tile, _, sums, d_out, d_lse = problem.arrays()
    partial, _, gradients = solve(tile, problem.config, None, sums, d_out, d_lse)
    clean = tile.keys.data[0][0] != tile.keys.data[0][0, 70]
    for name in ("query", "key", "value", "d_out"):
        for fault in (np.nan,) if soft_cap else (np.nan, np.inf):  # A cap makes inf finite.
            arrays = {"d_out": d_out, **tile._asdict()}
            arrays[name] = arrays[name].copy()
            arrays[name][0, 70, 0, 5] = fault
            upstream, faulty = arrays.pop("d_out"), tile._replace(**arrays)
            out, lse, _ = kernel.forward(faulty, problem.config, None)
            delta = (out * upstream).sum(-1).swapaxes(1, 2) - d_lse
            got = kernel.backward(faulty, problem.config, Cotangent(upstream, lse, delta), sums)
            for x, y in zip((out, *got[:3]), (partial.out, *gradients[:3]), strict=True):
                np.testing.assert_allclose(x[:, clean], y[:, clean], atol=3e-3, equal_nan=False)
            assert np.isfinite(out).all() == (name == "d_out")
            assert not np.isfinite(got.query).all()
            assert not np.isfinite(got.key).all()


@pytest.mark.parametrize("batch", [1, 2])
def test_under_vmap_with_some_operands_shared(kernel, batch):
    problem = Problem(keys=128, batch=batch, right=0, carry=True)
    tile, carry, sums, *upstream = problem.arrays()
    offsets, keys = np.array([0, -60], np.int32), np.stack([tile.key, -tile.key])

    def of(offset, key):
        return shifted(tile, offset)._replace(key=key)

    def run(offset, key, cotangent):
        return (
            kernel.forward(of(offset, key), problem.config, carry),
            kernel.backward(of(offset, key), problem.config, cotangent, sums),
        )

    each = [
        solve(of(offset, key), problem.config, carry, sums, *upstream)
        for offset, key in zip(offsets, keys, strict=True)
    ]
    partials, cotangents, gradients = jax.tree.map(lambda *xs: np.stack(xs), *each)
    actual = jax.jit(jax.vmap(run, axis_name="seq"))(offsets, keys, cotangents)
    assert_close(actual[0], partials, problem.dtype)
    assert_close(actual[1], gradients, problem.dtype)


def test_some_sums_may_be_missing(kernel):
    problem = Problem(keys=128, carry=True)
    tile, carry, sums, *upstream = problem.arrays()
    check(kernel, problem, (tile, carry, Gradients(query=jnp.asarray(sums.query)), *upstream))


@pytest.mark.parametrize(
    ("gpu", "carried", "last", "deterministic"),
    [
        ("h100", True, False, False),
        ("h100", True, True, False),
        ("h100", False, True, True),
        ("a100", True, True, False),
    ],
    indirect=["gpu"],
)
def test_arrivals_are_merged_and_last_results_rounded(gpu, carried, last, deterministic):
    """The first queries and the last keys see nothing, so their thread blocks take no step."""
    problem = Problem(256, 256, right=0, offset=-128, dtype="float16", carry=True)
    tile, carry, sums, *upstream = problem.arrays()
    _, more, addends, *_ = problem.arrays(seed=1)
    more = more._replace(out=more.out.astype(np.float16))
    addends = jax.tree.map(lambda x: x.astype(np.float16), addends)
    both = jax.tree.map(np.add, sums, addends) if carried else addends
    carry, sums = (carry, sums) if carried else (None, Gradients())
    earlier = jax.device_get(merge(carry, more))
    partial, cotangent, gradients = solve(tile, problem.config, earlier, both, *upstream)

    kernel, dtype = gpus.kernel(gpu, deterministic=deterministic), "float16" if last else "float32"
    names = frozenset(("query", "key", "value") * last)
    out, lse, _ = kernel.forward(tile, problem.config, carry, more, last)
    found = kernel.backward(tile, problem.config, cotangent, sums, addends, names)
    assert {x.dtype.name for x in (out, *found[:3])} == {dtype}
    assert_close(Partial(np.float32(out), lse), partial, problem.dtype)
    assert_close(jax.tree.map(np.float32, found), gradients, problem.dtype)


def test_a_mask_of_keys_hides_them_whatever_they_hold(kernel):
    problem = Problem(batch=2, valid=True, dtype="float16")
    tile, _, sums, *upstream = problem.arrays()
    mask = np.arange(256) >= np.array([[130], [7]])
    hidden = tile._replace(keys=tile.keys._replace(valid=tile.keys.valid & mask))
    partial, cotangent, gradients = solve(hidden, problem.config, None, sums, *upstream)
    tile.key[~mask] = tile.value[~mask] = np.nan
    tile = tile._replace(mask=mask[:, None, None])
    assert_close(kernel.forward(tile, problem.config, None), partial, problem.dtype)
    assert_close(kernel.backward(tile, problem.config, cotangent, sums), gradients, problem.dtype)


@pytest.mark.ptxrun
def test_the_backward_fails_without_its_wait_for_the_other_warpgroup(gpu, kernel, monkeypatch):
    from jax.experimental.pallas import mosaic_gpu as plgpu

    wait = plgpu.barrier_wait
    # The exchange's barrier is the only one that is not picked from several.
    monkeypatch.setattr(plgpu, "barrier_wait", lambda x: hasattr(x, "transforms") and wait(x))
    problem = Problem(queries=256, keys=128, head_size=128)
    tile, _, sums, d_out, d_lse = problem.arrays()
    for gpu.seed in SEEDS:
        found = kernel.backward(tile, problem.config, Cotangent(d_out, d_lse, d_lse), sums)
        jax.block_until_ready(found)
        fault, gpu.error = gpu.error, None
        assert getattr(fault, "kind", fault) in {"race", "uninitialised", "barrier"}


def without_waits_for_loads(monkeypatch):
    from charm_jax.kernels.pallas.smem_pipeline import SmemPipeline

    monkeypatch.setattr(SmemPipeline, "wait", SmemPipeline.view)


def without_waits_for_products(monkeypatch):
    """The wait lets one more wgmma run on, the one whose result is then read."""
    from jax.experimental.pallas import mosaic_gpu as plgpu

    load = plgpu.wgmma_accumulator_load

    def early(accumulator, *, wait_n=0):
        return load(accumulator, wait_n=None if wait_n is None else wait_n + 1)

    monkeypatch.setattr(plgpu, "wgmma_accumulator_load", early)


@pytest.mark.ptxrun
@pytest.mark.parametrize(
    ("plant", "kinds"),
    [
        (without_waits_for_loads, {"race", "uninitialised", "phase"}),
        (without_waits_for_products, {"in flight"}),
    ],
)
def test_a_dropped_wait_fails_both_passes_on_every_seed(gpu, kernel, monkeypatch, plant, kinds):
    plant(monkeypatch)
    problem = Problem(keys=256)
    tile, _, sums, d_out, d_lse = problem.arrays()
    for gpu.seed in SEEDS:
        for run in (
            lambda: kernel.forward(tile, problem.config, None),
            lambda: kernel.backward(tile, problem.config, Cotangent(d_out, d_lse, d_lse), sums),
        ):
            jax.block_until_ready(run())
            fault, gpu.error = gpu.error, None
            assert getattr(fault, "kind", fault) in kinds
