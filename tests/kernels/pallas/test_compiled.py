"""The kernels lowered for CUDA and compiled for H100."""

import itertools
import math
import re
from dataclasses import replace

import h100
import jax
import pytest
import sass
from tile_problems import EVERY_FEATURE, Problem, both_passes

from charm_jax._base.compat import JAX_VERSION, varying_axes
from charm_jax.kernels.interface import Gradients
from charm_jax.kernels.pallas import Blocks, PallasKernel, Tuning, tuning
from charm_jax.kernels.pallas.kernel import DecodingKernel

# Enough key heads that the kernel for dK and dV visits two query heads and adds in place.
CAUSAL = Problem(queries=512, keys=512, heads=128, key_heads=64, right=0, carry=True)
SPILLS_ON_OLD_JAX = pytest.mark.xfail(
    JAX_VERSION < (0, 11), reason="on jax 0.10.2 it spills 8 bytes, as the manual says", strict=True
)
SMALL = Problem(heads=2, **EVERY_FEATURE)


def for_cuda(function, *arguments):
    return jax.jit(function).trace(*arguments).lower(lowering_platforms=("cuda",)).as_text()


def on_h100(problem, kernel=None, select=lambda results: results):
    sharding = jax.NamedSharding(h100.mesh(1, 1), jax.P())
    run, arguments = both_passes(kernel or PallasKernel(), problem, sharding)
    return sass.compile(
        jax.jit(lambda *x: select(run(*x)), donate_argnums=(1, 3)).lower(*arguments)
    )


@pytest.mark.every_jax
@pytest.mark.parametrize("head_size", [128, 256])
def test_lowers(head_size):
    run, arguments = both_passes(PallasKernel(), replace(CAUSAL, head_size=head_size))
    assert for_cuda(run, *arguments).count("@mosaic_gpu") == (2 if head_size <= 128 else 4)


@pytest.mark.every_jax
@pytest.mark.parametrize("check_vma", [True, False])
def test_every_feature_lowers_in_shard_map(check_vma):
    run, (tile, *rest) = both_passes(PallasKernel(), SMALL)
    mesh = jax.make_mesh((2,), ("seq",), axis_types=(jax.sharding.AxisType.Auto,))

    def shard(tile, *rest):
        positions = tile.keys.positions + jax.lax.axis_index("seq")
        results = run(tile._replace(keys=tile.keys._replace(positions=positions)), *rest)
        for result in jax.tree.leaves(results):
            assert varying_axes(result) == ({"seq"} if check_vma else set())
        return results

    mapped = jax.shard_map(
        shard, mesh=mesh, in_specs=jax.P(), out_specs=jax.P("seq"), check_vma=check_vma
    )
    assert for_cuda(mapped, tile, *rest).count("@mosaic_gpu") == 3


@pytest.mark.every_jax
@pytest.mark.slow
def test_lowers_under_nested_vmap_with_64_bit_types():
    run, arguments = both_passes(PallasKernel(), SMALL)
    stacked = jax.tree.map(lambda x: x.update(shape=(2, 3, *x.shape)), arguments)
    with jax.enable_x64(True):
        text = for_cuda(jax.vmap(jax.vmap(run)), *stacked)
    assert text.count("@mosaic_gpu") == 3
    assert "stablehlo.while" not in text


@pytest.mark.every_jax
def test_repeated_tiles_lower_once():
    _, (tile, carry, *_) = both_passes(PallasKernel(), CAUSAL)

    def thrice(tile, carry):
        for _ in range(3):
            carry = PallasKernel().forward(tile, CAUSAL.config, carry)
        return carry

    assert for_cuda(thrice, tile, carry).count("@mosaic_gpu") == 1


@pytest.mark.h100
@pytest.mark.parametrize(
    "features",
    [  # With the old ptxas, the causal kernels are compiled among the tuner's candidates.
        pytest.param({}, id="causal"),
        pytest.param(EVERY_FEATURE, id="every feature", marks=pytest.mark.old_ptxas),
    ],
)
@pytest.mark.parametrize("head_size", tuning.HEAD_SIZES)
def test_compiles_without_spills_or_serialised_wgmma(head_size, features):
    problem = replace(CAUSAL, head_size=head_size, **features)
    _, kernels = on_h100(problem, PallasKernel(deterministic=True))
    sass.assert_at_full_speed(kernels)
    assert len(kernels) >= 3
    for kernel in kernels:
        assert kernel.count("UTMALDG"), "no TMA"
        # A warpgroup waits for ever if `setmaxnreg` asks for registers that the block lacks.
        assert kernel.registers == 168 or not kernel.count("USETMAXREG")
    [forward] = (kernel for kernel in kernels if kernel.name == "charm_forward")
    weights = tuning.default(head_size).forward.columns // 2  # a thread's share of a block
    in_each_loop = forward.overlapped("MUFU.EX2")
    assert len(in_each_loop) == 2
    assert min(in_each_loop) >= weights, "the softmax does not run under the second product"


def tensor_work(kernel):
    """Multiply-adds in a step of the unmasked loop, for each pair of tokens in its block."""
    loop = kernel.loops()[-1]
    shapes = re.findall(r"HGMMA\.(\d+)x(\d+)x(\d+)", " ".join(loop))
    pairs = 128 * (sum(x.startswith("MUFU.EX2") for x in loop) // 32 * 32)  # less the rows' own
    return sum(math.prod(map(int, shape)) for shape in shapes) / pairs


@pytest.mark.h100
@pytest.mark.parametrize("head_size", [pytest.param(64, marks=SPILLS_ON_OLD_JAX), 128])
@pytest.mark.every_jax
def test_the_backward_is_five_products_to_the_forwards_two(head_size):
    _, kernels = on_h100(replace(CAUSAL, head_size=head_size))
    sass.assert_at_full_speed(kernels)
    forward, backward = sorted(kernels, key=lambda kernel: kernel.name)
    assert (tensor_work(forward), tensor_work(backward)) == (2 * head_size, 5 * head_size)
    assert backward.count("UTMAREDG"), "dQ is not added by TMA"
    for loop in backward.loops():
        waits = "".join(re.findall(r"gsb0, 0x(\d)|$", x)[0] or "e" * ("EX2" in x) for x in loop)
        assert not re.search("(^|0)e", waits), "an exponential has no product to run under"


EVERY_MASK = {"left": 150, "segments": True, "valid": True}


@pytest.mark.h100
@pytest.mark.parametrize(
    ("head_size", "extra"),
    [
        *itertools.product([64, 128], [{}, {"soft_cap": 50.0}, {"alibi": True}]),
        (64, {"dropout_rate": 0.1}),
    ],
    ids=str,
)
@pytest.mark.old_ptxas
def test_the_one_kernel_backward_spills_nothing_where_it_is_the_default(head_size, extra):
    problem = replace(CAUSAL, head_size=head_size, **EVERY_MASK, **extra)
    _, kernels = on_h100(problem, select=lambda results: results[1])
    assert [kernel.name for kernel in kernels] == ["charm_query_key_value_gradient"]
    sass.assert_at_full_speed(kernels)


@pytest.mark.h100
@pytest.mark.parametrize("head_size", tuning.HEAD_SIZES)
@pytest.mark.old_ptxas
def test_merging_rounding_and_decoding_spill_nothing(head_size):
    problem = replace(CAUSAL, head_size=head_size)
    sharding = jax.NamedSharding(h100.mesh(1, 1), jax.P())
    few = replace(problem, queries=4, **EVERY_FEATURE)
    kernel, names = PallasKernel(), frozenset(("query", "key", "value"))

    def run(tile, partial, cotangent, sums, small):
        arrival = partial._replace(out=tile.query)
        return (
            kernel.forward(tile, problem.config, partial, arrival, last=True),
            kernel.backward(tile, problem.config, cotangent, sums, Gradients(*tile[:3]), names),
            DecodingKernel().forward(small, few.config, None),
        )

    arguments = *both_passes(kernel, problem, sharding)[1], both_passes(kernel, few, sharding)[1][0]
    sass.assert_at_full_speed(sass.compile(jax.jit(run).lower(*arguments))[1])


@pytest.mark.h100
def test_carries_are_updated_in_place():
    problem = replace(CAUSAL, head_size=128, right=None, dtype="float16")
    compiled, kernels = on_h100(problem)
    sass.assert_at_full_speed(kernels)
    entry = compiled.as_text().split("\nENTRY ")[1]
    producers = re.findall(r"= \(?f\d+\[1,512,\d+,128\][^=]*? ([\w-]+)\(", entry)
    assert set(producers) == {"parameter", "custom-call", "get-tuple-element", "tuple"}
    assert compiled.memory_analysis().temp_size_in_bytes < 2**20


@pytest.mark.h100
@pytest.mark.filterwarnings("ignore:Some donated buffers")
def test_spills_are_noticed_each_time():
    greedy = PallasKernel(tuning=Tuning(*[Blocks(192, 128, 1)] * 3))
    for _ in range(2):
        _, kernels = on_h100(CAUSAL, greedy, select=lambda results: results[1].query)
        with pytest.raises(AssertionError, match="spill"):
            sass.assert_at_full_speed(kernels)
