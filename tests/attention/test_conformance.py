"""Every registered schedule, with seeded draws of features, against the float64 reference."""

import functools
import itertools
import os
import random

import cases
import drawn_masks
import gpus
import jax
import jax.numpy as jnp
import numpy as np
import plain_cudnn
import pytest

from charm_jax import Topology, dot_product_attention, explain, schedules
from charm_jax.attention.one_device import on_one_device
from charm_jax.kernels.cudnn import CudnnKernel
from charm_jax.layouts import LAYOUTS
from charm_jax.planner.candidates import ALIASES

pytestmark = pytest.mark.gpu
DRAWS = int(os.environ.get("CHARM_DRAWS", "2"))
PAIRS = (f"{between}/{inside}" for between in schedules.BETWEEN for inside in schedules.INSIDE)
COMPOSED = [name for name in PAIRS if name not in ALIASES]  # The others have names of their own.


def slow_if(is_slow, *values):
    return pytest.param(*values, marks=[pytest.mark.slow] * is_slow)


# So short, snake is zigzag. Only the contiguous layout prunes a causal plan, so of the other two,
# each schedule leaves one to the slow tests.
@pytest.mark.parametrize(
    ("schedule", "layout"),
    [
        slow_if(layout == ("zigzag", "striped")[number % 2], schedule, layout)
        for number, schedule in enumerate(schedules.NAMED)
        for layout in ("contiguous", "zigzag", "striped")
    ],
)
def test_causal_under_every_schedule_and_layout(schedule, layout):
    shards, group = {"contiguous": (4, 4), "zigzag": (4, 2), "striped": (3, 3)}[layout]
    cases.check(
        cases.qkv(24, batch=3, heads=8, kv_heads=4) | {"is_causal": True},
        shards,
        layout,
        **cases.over(shards),
        schedule=schedule,
        topology=Topology(group),
    )


@pytest.mark.parametrize(("shards", "group"), [(6, 3), (8, 8), (12, 6)])
def test_charm_on_larger_meshes(shards, group):
    how = {"schedule": "charm", "topology": Topology(group)}
    cases.check(cases.qkv(24), shards, **cases.over(shards), **how)


@pytest.mark.parametrize("schedule", ["charm:double_ring", "all_gather:charm"])
def test_routes_around_slow_swaps(schedule):
    how = {"schedule": schedule, "topology": Topology(2, swap_slowdown=2)}
    cases.check(cases.qkv(16) | {"is_causal": True}, 4, **cases.over(4), **how)


@pytest.mark.parametrize("schedule", ["all_to_all", "slices/ring"])
def test_deals_around_slow_swaps(schedule):
    how = {"schedule": schedule, "topology": Topology(2, swap_slowdown=2)}
    arguments = cases.qkv(16, batch=2, heads=4, kv_heads=4) | {"is_causal": True}
    cases.check(arguments, 8, **cases.over(8), **how)


@pytest.mark.parametrize(
    ("schedule", "dtype", "tolerance"),
    [("keys/slices", jnp.bfloat16, 3e-2), ("queries/slices:slices/ring", jnp.float32, 1e-5)],
)
def test_ulysses_in_waves_of_query_heads(schedule, dtype, tolerance):
    arguments = cases.qkv(16, batch=1, heads=8, kv_heads=2, dtype=dtype)
    rng = np.random.default_rng(0)
    arguments |= {
        "is_causal": True,
        "alibi_slopes": rng.random(8, np.float32) / 8,
        "bias": rng.standard_normal((1, 8, 16, 16), np.float32),
    }
    how = {"schedule": schedule, "topology": Topology(2), **cases.over(4)}
    cases.check(arguments, 4, "zigzag", tolerance=tolerance, **how)


SIXTEEN_BITS = [(jnp.bfloat16, 3e-2), (jnp.float16, 4e-3)]


def draw_features(pick, rng, batch, heads, queries, keys, halo=False):
    def dense_shape():
        return [size if pick.random() < 0.7 else 1 for size in (batch, heads, queries, keys)]

    def segments(tokens):
        return np.sort(rng.integers(-1, 2, (batch, tokens)), axis=1)

    features = {
        "is_causal": True,
        "scale": 0.2,
        "local_window_size": (pick.randrange(keys), pick.randrange(4)),
        "bias": rng.standard_normal(dense_shape()).astype(np.float32),
        "mask": rng.random(dense_shape()) < 0.8,
        "query_seq_lengths": rng.integers(queries // 2, queries + 1, batch),
        "key_value_seq_lengths": rng.integers(keys // 2, keys + 1, batch),
        "segment_ids": segments(keys) if queries == keys else (segments(queries), segments(keys)),
        "query_offset": pick.choice([pick.randrange(-2, 6), rng.integers(0, 6, batch)]),
        "logits_soft_cap": 2.0,
        "alibi_slopes": rng.random(heads).astype(np.float32) / 8,
        "sinks": rng.standard_normal(heads).astype(np.float32),
    }
    drawn = {name: value for name, value in features.items() if pick.random() < 0.4}
    if halo:
        drawn["local_window_size"] = pick.randint(1, 3), pick.randrange(3)
        drawn["query_offset"] = pick.choice([0, 0, pick.randrange(-2, 6)])
    if rng.random() < 0.5:
        where = drawn_masks.natural(batch, queries, keys, drawn.get("query_offset", 0))
        drawn["mask"] = drawn_masks.draw(rng, *where)
    if rng.random() < 0.2:
        drawn["bias"] = drawn_masks.Relative(rng.standard_normal((heads, 9)).astype(np.float32))
    return drawn


def add_a_table(rng, arguments, sizes):
    """Joins a block-sparse mask to any that the arguments have."""
    (batch, queries, heads, _), keys = arguments["query"].shape, arguments["key"].shape[1]
    where = drawn_masks.natural(batch, queries, keys, arguments.get("query_offset", 0))
    table, other = drawn_masks.draw_table(rng, heads, *where, sizes), arguments.get("mask")
    arguments["mask"] = table if other is None else (table & other, other | table)[rng.integers(2)]


def check_draw(schedule, seed, devices=None, halo=False, whole=None):
    """With too few devices for every draw's mesh, the shards share one, and nothing is padded.

    ``halo`` keeps to the calls whose transfers are cut down to a window's halo. ``whole``
    keeps to those in which every device has all of that side.
    """
    on_mesh = (devices or jax.device_count()) >= 12
    pick = random.Random(f"{schedule} {seed}")
    rng = np.random.default_rng(pick.randrange(2**32))
    shards, group = pick.choice([(2, 1), (3, 3), (4, 2), (4, 2), (4, 4), (5, 5), (6, 2), (6, 3)])
    if "/" in schedule or schedule[0].isdigit():
        shards, group = pick.choice([(4, 2), (6, 2), (6, 3)] if "/" in schedule else [(6, 3)])
    layout = "contiguous" if "rebalance" in schedule else pick.choice(LAYOUTS)
    layout = "zigzag" if halo and layout == "striped" else layout
    multiple = 1 if layout == "contiguous" else 2 * shards
    if not on_mesh:
        multiple = 2 * shards if "rebalance" in schedule else max(multiple, shards)
    keys = multiple * pick.randint(-(-2 * shards // multiple), 36 // multiple)
    queries = pick.choice([keys, keys, multiple * pick.randint(1, 36 // multiple)])
    if whole == "key":
        queries = keys * shards + multiple * pick.randint(0, 3)
    elif whole == "query":
        queries = multiple * pick.randint(1, 12 // multiple)
        keys = 16 * queries + multiple * pick.randint(0, 3)
    batch, (heads, kv_heads) = pick.choice([2, 6]), pick.choice([(2, 2), (4, 2), (6, 6), (2, 1)])
    dtype, tolerance = pick.choice([(jnp.float32, 1e-5)] * 4 + SIXTEEN_BITS)
    arguments = cases.qkv(queries, keys, batch, heads, kv_heads, 8, pick.choice([8, 5]), dtype)
    arguments |= draw_features(pick, rng, batch, heads, queries, keys, halo)

    how = {"schedule": schedule, "topology": Topology(group)}
    if pick.random() < 0.2:
        how["topology"] = Topology(
            group, groups=tuple(i % (shards // group) for i in range(shards))
        )
    if pick.random() < 0.4:
        how |= {"dropout_rate": 0.3, "dropout_rng": jax.random.key(seed)}
    if on_mesh:
        other = pick.choice([None, "batch_axis_name", "head_axis_name"])
        sizes = {"other": 2, "seq": shards} if other else {"seq": shards}
        how |= {other: "other"} if other else {}
        how["mesh"] = cases.mesh(pick.random() < 0.5, **sizes)
    else:
        how["attend"] = functools.partial(on_one_device, shards=shards)
    if rng.random() < 0.5 and not isinstance(arguments.get("mask"), np.ndarray):
        add_a_table(rng, arguments, sizes=[1, 3, 4, keys // shards, keys // 2])
        how["constant"] = ["mask"] * pick.randrange(2)

    if whole and on_mesh:
        how["attend"] = functools.partial(attend_with_whole, whole)

    cases.check(arguments, shards, layout, tolerance=tolerance, **how)


def attend_with_whole(side, **arguments):
    attend = functools.partial(dot_product_attention, **arguments)
    assert [record.replicated for record in explain(attend)] == [side]
    return attend()


@pytest.mark.parametrize("seed", [slow_if(DRAWS == 2 and seed == 1, seed) for seed in range(DRAWS)])
@pytest.mark.parametrize("schedule", [*schedules.NAMED, "auto", "ring:charm+rebalance"])
def test_drawn_features(schedule, seed):
    check_draw(schedule, seed)


@pytest.mark.parametrize("seed", range(DRAWS // 2))
@pytest.mark.parametrize(
    "schedule", [slow_if(i % 4 > 0, name) for i, name in enumerate([*COMPOSED, "2q3k", "3k2q"])]
)
def test_drawn_features_under_compositions(schedule, seed):
    check_draw(schedule, seed)


@pytest.mark.parametrize("seed", range(DRAWS // 2))
@pytest.mark.parametrize(
    "schedule", ["auto", "charm", slow_if(True, "tasp:ring"), slow_if(True, "2q3k+rebalance")]
)
def test_drawn_features_under_a_short_window(schedule, seed):
    check_draw(schedule, seed + 1000, halo=True)


@pytest.mark.parametrize("seed", [slow_if(DRAWS == 2 and seed == 1, seed) for seed in range(DRAWS)])
@pytest.mark.parametrize("whole", ["key", "query"])
def test_drawn_features_with_one_side_replicated(whole, seed):
    check_draw("auto", seed + (2000 if whole == "key" else 3000), whole=whole)


@pytest.mark.parametrize("schedule", ["charm", "all_to_all", "ring:charm+rebalance"])
def test_drawn_features_on_one_device(schedule):
    check_draw(schedule, seed=-1, devices=1)


@pytest.mark.parametrize("seed", range(DRAWS // 2))
@pytest.mark.parametrize(
    ("gpu", "schedule", "shards", "layout"),
    [
        ("h100", "charm", 4, "zigzag"),
        ("h100", "all_to_all", 2, "striped"),
        ("h100", "all_gather:ring+rebalance", 2, "contiguous"),
        ("h100", "halo:remerge", 2, "zigzag"),
        ("a100", "remerge", 3, "contiguous"),
        ("b200", "charm", 4, "zigzag"),
    ],
    indirect=["gpu"],
)
def test_drawn_features_on_the_compiled_kernels(gpu, schedule, shards, layout, seed):
    """Of the features, all but those that would bring in the XLA kernel."""
    pick = random.Random(f"{schedule} {seed}")
    rng, gpu.seed = np.random.default_rng(pick.randrange(2**32)), pick.randrange(100)
    keys = 2 * shards * pick.randint(33, 48)
    queries = pick.choice([keys, keys, 2 * shards * pick.randint(33, 48)])
    batch, (heads, kv_heads) = (2, (1, 1)) if schedule == "all_to_all" else (1, (2, 1))
    dtype, tolerance = pick.choice(SIXTEEN_BITS)
    arguments = cases.qkv(queries, keys, batch, heads, kv_heads, 64, pick.choice([64, 40]), dtype)
    features = draw_features(pick, rng, batch, heads, queries, keys, halo="halo" in schedule)
    arguments |= {n: x for n, x in features.items() if n not in ("bias", "mask", "alibi_slopes")}
    where = drawn_masks.natural(batch, queries, keys, features.get("query_offset", 0))
    # The kernels take 8 per-token terms a side, and the other features may need 3.
    masks = (drawn_masks.draw(rng, *where) for _ in itertools.count())
    arguments["mask"] = next(x for x in masks if len(x.mask.rule.token_terms) <= 7)
    if len(arguments["mask"].mask.rule.token_terms) <= 5:
        add_a_table(rng, arguments, sizes=[1, 24, 64, 128])
    how = {"schedule": schedule, "topology": Topology(2 if shards == 4 else shards)}
    if pick.random() < 0.4:
        how |= {"dropout_rate": 0.3, "dropout_rng": jax.random.key(seed)}
    how |= cases.over(shards) | {"implementation": gpus.kernel(gpu)}
    cases.check(arguments, shards, layout, tolerance=tolerance, **how)


@pytest.mark.parametrize(
    ("gpu", "seed"), [(("b200", "h100")[i % 2], i) for i in range(DRAWS // 2)], indirect=["gpu"]
)
def test_drawn_wide_heads_on_the_compiled_kernels(gpu, seed):
    pick = random.Random(f"wide {seed}")
    rng, gpu.seed = np.random.default_rng(pick.randrange(2**32)), pick.randrange(100)
    sizes = [(320, 320), (512, 512), (576, 512), (320, 256), (192, 400)][seed % 5]
    schedule = pick.choice(["ring", "charm", "all_to_all"]) if seed else "all_to_all"
    length, (dtype, tolerance) = 4 * pick.randint(17, 32), pick.choice(SIXTEEN_BITS)
    arguments = cases.qkv(length, length, 2, pick.choice([1, 2]), 1, *sizes, dtype)
    features = draw_features(pick, rng, 2, arguments["query"].shape[2], length, length)
    arguments |= {n: x for n, x in features.items() if n not in ("bias", "mask", "alibi_slopes")}
    how = {"schedule": schedule, "implementation": gpus.kernel(gpu), **cases.over(2)}
    cases.check(arguments, 2, pick.choice(["contiguous", "zigzag"]), tolerance=tolerance, **how)
    gpus.assert_no_spills(gpu)


@pytest.mark.parametrize("seed", range(DRAWS // 2))
@pytest.mark.parametrize(  # It serves no window, which is what "halo" is for.
    "schedule", [*(name for name in schedules.NAMED if name != "halo"), "ring:charm+rebalance"]
)
def test_what_cudnn_serves(schedule, seed):
    """Without a GPU, plain functions of the same contract stand in its place."""
    on_gpu, pick = jax.default_backend() == "gpu", random.Random(f"cudnn {schedule} {seed}")
    shards, group = pick.choice([(3, 3), (4, 2), (4, 4)])
    layout = "contiguous" if "rebalance" in schedule else pick.choice(["contiguous", "zigzag"])
    keys, other = (2 * shards * pick.randint(*((40, 90) if on_gpu else (2, 5))) for _ in range(2))
    dtype, tolerance = pick.choice(SIXTEEN_BITS)
    heads = pick.choice([(4, 4), (4, 2), (2, 1)])
    arguments = cases.qkv(pick.choice([keys, keys, other]), keys, 3, *heads, 16, dtype=dtype)
    arguments["is_causal"] = pick.random() < 0.85
    if pick.random() < 0.3:
        arguments["sinks"] = np.arange(heads[0], dtype=np.float32)
    how = {"schedule": schedule, "topology": Topology(group), **cases.over(shards)}
    how["implementation"] = "cudnn" if on_gpu else CudnnKernel(plain_cudnn)
    how["pulled"] = pick.choice([["out"], ["out"], ["out", "residual"]])
    cases.check(arguments, shards, layout, tolerance=tolerance, **how)
