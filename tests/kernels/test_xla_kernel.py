"""The XLA kernel on tiles of many blocks."""

import functools
import math

import cases
import drawn_masks
import h100
import hlo
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.core import jaxprs_in_params

from charm_jax import dot_product_attention, masks, positions
from charm_jax.attention.one_device import on_one_device
from charm_jax.kernels import xla_block
from charm_jax.kernels.interface import KernelConfig, TileArrays, Tokens
from charm_jax.kernels.xla import XlaKernel

FORMS = {
    "cpu": XlaKernel(largest_block=8, smallest_block=4, gpu_elements=1024),
    "gpu": XlaKernel(gpu_elements=1024, skips=False),
}
both_forms = pytest.mark.parametrize("kernel", FORMS.values(), ids=FORMS)
RNG = np.random.default_rng(3)


@pytest.mark.gpu
@both_forms
@pytest.mark.parametrize(
    "features",
    [
        {},
        {"is_causal": True, "bias": RNG.standard_normal((1, 4, 29, 35)).astype(np.float32)},
        {"mask": RNG.random((2, 1, 29, 35)) < 0.5, "bias": np.float32(RNG.random((2, 1, 1, 35)))},
        {
            "local_window_size": (17, 9),
            "segment_ids": tuple(np.sort(RNG.integers(0, 2, (2, n))) for n in (29, 35)),
            "key_value_seq_lengths": np.array([35, 20]),
            "query_offset": np.array([0, 3]),
            "alibi_slopes": np.float32([0.1, 0.2, 0.3, 0.4]),
            "sinks": np.float32([0, 1, 2, 3]),
            "logits_soft_cap": 2.0,
        },
    ],
)
def test_ragged_blocks(kernel, features):
    dropout = {"dropout_rate": 0.2, "dropout_rng": jax.random.key(0)} if "sinks" in features else {}
    cases.check(cases.qkv(29, 35, value_size=5) | features, implementation=kernel, **dropout)


@pytest.mark.gpu
@both_forms
def test_whole_blocks_under_a_plan(kernel):
    arguments = cases.qkv(64) | {"is_causal": True}
    cases.check(arguments, 2, "zigzag", **cases.over(2), implementation=kernel)


def test_the_form_is_chosen_under_vmap_too():
    attend = functools.partial(on_one_device, shards=2)
    arguments = cases.qkv(64) | {"is_causal": True}
    cases.check(arguments, 2, "zigzag", attend, implementation=FORMS["cpu"])


@pytest.mark.parametrize(
    ("kernel", "unmasked", "masked"),
    [(XlaKernel(8, 5), 6, 4), (XlaKernel(gpu_elements=512, skips=False), 0, 16)],
    ids=FORMS,
)
def test_only_a_cpu_skips_blocks_by_traced_positions_and_unmasks_full_ones(
    kernel, unmasked, masked, monkeypatch
):
    visits, forward = [], xla_block.forward

    def counted(tile, config, masked):
        jax.debug.callback(lambda _: visits.append(masked), tile.query)
        return forward(tile, config, masked)

    monkeypatch.setattr(xla_block, "forward", counted)
    tokens = Tokens(jnp.asarray(positions(32, "zigzag", 1))[None])
    config = KernelConfig(1.0, masks.causal().rule)
    kernel.forward(TileArrays(*cases.qkv(32).values(), tokens, tokens), config, None)
    jax.effects_barrier()
    assert sorted(visits) == [False] * unmasked + [True] * masked


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("layout", "schedule", "offset"), [("zigzag", "ring", 0), ("contiguous", "all_gather", 13)]
)
def test_a_gpu_visits_every_block_that_a_known_mask_leaves(layout, schedule, offset):
    """The blocks are ragged, and each device has a list of its own."""
    where = drawn_masks.natural(1, 84, 84, offset)
    table = np.random.default_rng(0).random((1, 2, -(-(84 + offset) // 7), 12)) < 0.1
    near = drawn_masks.Ruled(masks.window(5), np.isin(where[0].T - where[1], range(6))[None, None])
    mask = near | drawn_masks.block_sparse(table, 7, *where)
    arguments = cases.qkv(84, batch=1, heads=2) | {"mask": mask, "query_offset": offset}
    kernel = XlaKernel(smallest_block=2, gpu_elements=64, skips=False)
    how = {"schedule": schedule, "implementation": kernel, "constant": ["mask"]}
    cases.check(arguments, 2, layout, **cases.over(2), **how)


def multiplied_scores(function, *arguments, size):
    """How many scores' worth a device multiplies, in loops that must all have a known length."""

    def count(jaxpr):
        total = 0
        for equation in jaxpr.eqns:
            assert equation.primitive.name not in ("while", "cond")
            if equation.primitive.name == "dot_general":
                (summed, _), _ = equation.params["dimension_numbers"]
                depth = math.prod(equation.invars[0].aval.shape[axis] for axis in summed)
                total += equation.outvars[0].aval.size * depth // size
            turns = equation.params["length"] if equation.primitive.name == "scan" else 1
            total += turns * sum(map(count, jaxprs_in_params(equation.params)))
        return total

    return count(jax.make_jaxpr(function)(*arguments).jaxpr)


@pytest.mark.parametrize(("shards", "layout"), [(1, "contiguous"), (4, "zigzag")])
def test_on_a_gpu_the_work_follows_a_mask_that_is_known_at_trace_time(shards, layout):
    length, heads, size = 2**16, 16, 512
    how = {"layout": layout, "schedule": "ring", "implementation": XlaKernel(skips=False)}

    def scores_a_query(length, **mask):
        x = jax.ShapeDtypeStruct((1, length, heads, size), jnp.bfloat16)

        def loss(x):
            return dot_product_attention(x, x, x, **mask, **how, mesh=cases.mesh(seq=shards)).sum()

        products = 2 + 5
        return (
            multiplied_scores(jax.grad(loss), x, size=size) * shards / (products * length * heads)
        )

    assert length / 2 < scores_a_query(length, is_causal=True) < 0.55 * length
    short, long = (scores_a_query(n, local_window_size=(127, 0)) for n in (length, 2 * length))
    assert 128 < short <= 2 * 1024  # Smaller blocks would cost more in launches than they save.
    assert long == pytest.approx(short, rel=0.05)


def test_no_whole_score_matrix_is_formed():
    x = jax.ShapeDtypeStruct((1, 8192, 1, 16), jnp.float32)
    gradient = jax.grad(lambda x: dot_product_attention(x, x, x, is_causal=True).sum())
    memory = jax.jit(gradient).lower(x).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 8192 * 8192 * 4 / 16


def on_h100(function, *shapes, shards=1):
    mesh = h100.mesh(1, shards)
    attend = functools.partial(dot_product_attention, mesh=mesh, implementation="xla")
    sharding = jax.NamedSharding(mesh, jax.P(None, "seq"))
    arguments = (jax.ShapeDtypeStruct(shape, jnp.bfloat16, sharding=sharding) for shape in shapes)
    return jax.jit(functools.partial(function, attend)).lower(*arguments).compile()


@pytest.mark.h100
@pytest.mark.parametrize(("shards", "length"), [(1, 30_000), (2, 32_768)])
def test_a_gpu_never_waits_for_the_host_and_needs_little_memory(shards, length):
    def gradient(attend, x):
        ids = (x[:, :, 0, 0] > 0).astype(jnp.int32)
        return jax.grad(lambda x: attend(x, x, x, is_causal=True, segment_ids=ids).sum())(x)

    compiled = on_h100(gradient, (1, length, 8, 64), shards=shards)
    loops = hlo.instructions(compiled, "while")
    assert len(loops) >= 2
    assert all('"known_trip_count"' in loop for loop in loops)
    assert not hlo.instructions(compiled, "conditional")
    # All of a tile's scores would take 8 GiB or more.
    assert compiled.memory_analysis().temp_size_in_bytes < 2**30


@pytest.mark.h100
def test_on_a_gpu_a_decoding_step_is_one_block():
    def step(attend, query, cache):
        lengths = query[:, 0, 0, 0].astype(jnp.int32)
        return attend(query, cache, cache, key_value_seq_lengths=lengths)

    compiled = on_h100(step, (2, 1, 32, 128), (2, 32_768, 8, 128))
    assert not hlo.instructions(compiled, "while", "conditional")
