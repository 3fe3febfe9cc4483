"""Packed documents: what the planner counts, what it picks, and what the kernel is then given."""

import dataclasses
import functools
from collections import defaultdict

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import charm_jax
from charm_jax import Schedule, Topology, estimate, schedules
from charm_jax.kernels.interface import empty_partial
from charm_jax.kernels.xla import XlaKernel
from charm_jax.layouts import LAYOUTS
from charm_jax.planner import density, documents
from charm_jax.planner.estimate import checked_problem, chosen_for_segments

H100 = Topology.preset("h100")
LONG_TAILED = documents.log_normal(1000, 1.4)


def call(devices, heads=32, kv_heads=8, **changes):
    sizes = {"batch": 1, "length": 8192 * devices, "heads": heads, "kv_heads": kv_heads}
    usual = {"dtype": jnp.bfloat16, "is_causal": True, "local_window_size": None}
    return {"devices": devices, **sizes, "head_dim": 128, **usual, "layout": "contiguous"} | changes


def blocks(queries, keys, window=np.inf):
    """Of 128 x 128, that a causal kernel can't rule out. A side is (positions, segments)."""
    (q_at, q_in), (k_at, k_in) = (np.reshape(side, (2, -1, 128)) for side in (queries, keys))
    (q_low, q_high), (k_low, k_high) = ((x.min(1), x.max(1)) for x in (q_at, k_at))
    near = (k_low <= q_high[:, None]) & (q_low[:, None] - k_high <= window)
    shared = (k_in.min(1) <= q_in.max(1)[:, None]) & (q_in.min(1)[:, None] <= k_in.max(1))
    return int((near & shared).sum())


@pytest.mark.parametrize("window", [None, 600])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_model_counts_each_tiles_blocks(layout, window):
    lengths = [700, 5, 1900, 128, 339]
    shape = call(3, length=3072, layout=layout, local_window_size=window)
    where = charm_jax.positions(3072, layout, 3).reshape(3, -1)
    shards = np.stack([where, np.arange(5).repeat(lengths)[where]], 1)
    expected = [[blocks(rows, columns, window or np.inf) for columns in shards] for rows in shards]
    (shares,) = density.of(checked_problem(**shape, document_lengths=lengths)).fractions
    np.testing.assert_allclose(64 * shares, expected)


def test_a_sample_is_packed_with_each_lengths_share_of_the_tokens():
    rows = documents.checked_mix([100] * 90 + [9000], 1, 50_000).packed(8, 50_000)
    lengths = np.concatenate([np.diff(edges) for edges in rows])
    assert all(edges[-1] == 50_000 for edges in rows) and lengths.min() > 0
    assert lengths[lengths > 100].sum() == pytest.approx(200_000, 0.05)


def test_devices_that_take_a_sequence_each_wait_for_the_longest():
    def seconds(lengths):
        shape = call(2, heads=1, kv_heads=1, batch=2, length=2**17)
        return estimate("all_to_all", Topology(2), **shape, document_lengths=lengths).seconds

    assert seconds([2**17] + [128] * 1024) == pytest.approx(seconds([2**17] * 2))


def test_auto_balances_documents_and_does_not_slow_a_long_one():
    shape = call(16)
    packed, plain = chosen_for_segments(H100, **shape), estimate("auto", H100, **shape).schedule
    assert packed.rebalance == "snake/8" and plain.rebalance is True

    def gain(lengths):
        before, after = (
            estimate(schedule, H100, **shape, document_lengths=lengths).seconds
            for schedule in (plain, packed)
        )
        return before / after

    assert gain(LONG_TAILED) > 1.3 and gain([shape["length"]]) >= 1
    assert not chosen_for_segments(H100, **call(16, local_window_size=512)).rebalance
    snake, zigzag = (estimate("ring", H100, **call(16, layout=x)) for x in ("snake", "zigzag"))
    assert snake.seconds <= zigzag.seconds


def test_spellings():
    snake = Schedule("ring", "charm", rebalance="snake")
    assert str(snake) == "ring:charm+rebalance=snake" and schedules.parse(str(snake)) == snake
    assert schedules.parse("ring+rebalance=zigzag") == Schedule("ring", "ring", True)
    with pytest.raises(ValueError, match="teams that do not divide 8 devices"):
        estimate("ring+rebalance=snake/3", H100, **call(8))


@pytest.mark.parametrize(
    ("lengths", "message"),
    [([], "one or more whole"), ([1.5], "dtype float64"), (7, r"shape \(\)"), ([4, 0], "holds 0")],
)
def test_bad_lengths(lengths, message):
    with pytest.raises(ValueError, match=f"document_lengths .*{message}"):
        estimate("auto", H100, **call(8), document_lengths=lengths)


def over_the_ideal(devices, draws, schedule="auto", layout="contiguous", heads=32, kv_heads=8):
    """For each draw: the busiest device's blocks, summed over the steps, over an even share of
    those of the whole sequence. ``vmap`` is the mesh, and the kernel only notes its tokens."""
    tiles, length = [], 8192 * devices

    @dataclasses.dataclass(frozen=True, eq=False)
    class Noting(XlaKernel):
        def forward(self, tile, rules, carry, arrival=None, last=False):
            number, share = len(tiles), tile.query.shape[2] / heads
            tiles.append(None)

            def note(device, *sides):
                counts[number][int(device)] = share * blocks(sides[:2], sides[2:])

            sides = [x for side in (tile.queries, tile.keys) for x in (side.positions, *side.data)]
            jax.debug.callback(note, jax.lax.axis_index("seq"), *sides)
            return empty_partial(tile.query, tile.value, None)

    def attend(ids, head_dim, **how):
        def shard(ids):
            ones = (ids >= 0).astype(jnp.bfloat16)[..., None, None]
            query, key = (jnp.tile(ones, (1, 1, n, head_dim)) for n in (heads, kv_heads))
            shared = {"layout": layout, "topology": H100, "is_causal": True}
            charm_jax.shard_attention(query, key, key, segment_ids=ids, **shared, **how)

        jax.vmap(shard, axis_name="seq")(ids.reshape(devices, 1, -1))

    # The schedule is that of real heads, which would take gigabytes to run.
    real = functools.partial(attend, head_dim=128, schedule=schedule)
    (record,) = charm_jax.explain(real, np.zeros(length, np.int32))
    small = functools.partial(attend, head_dim=1, schedule=record.schedule, implementation=Noting())
    noted = jax.jit(small)
    found, traced = [], set()
    for seed in range(draws):
        lengths = np.random.default_rng(seed).lognormal(np.log(1000), 1.4, length // 500)
        whole = np.arange(length), np.searchsorted(np.cumsum(np.ceil(lengths)), np.arange(length))
        counts = defaultdict(dict)
        noted(charm_jax.to_layout(whole[1].astype(np.int32), layout, devices, 0))
        jax.effects_barrier()
        assert all(len(each) == devices for each in counts.values())
        busiest = sum(max(each.values()) for each in counts.values())
        found.append(busiest / (blocks(whole, whole) / devices))
        traced.add(len(tiles))
    assert len(traced) == 1  # New documents trace nothing.
    return np.array(found)


@pytest.mark.parametrize("devices", [16, pytest.param(32, marks=pytest.mark.slow)])
def test_the_busiest_device_is_near_the_ideal(devices):
    found = over_the_ideal(devices, draws=8)
    print(f"{devices} devices: mean {found.mean():.3f}, worst {found.max():.3f}")
    assert found.min() >= 1 and found.max() <= 1.12


@pytest.mark.slow
@pytest.mark.parametrize(
    ("how", "least", "most"),
    [
        ({"schedule": "all_to_all+rebalance"}, 1.5, np.inf),
        ({"layout": "snake"}, 1, 1.12),
        ({"heads": 8, "kv_heads": 1}, 1, 1.12),
    ],
)
def test_how_near_the_ideal_others_are_on_average(how, least, most):
    found = over_the_ideal(32, draws=8, **how)
    print(f"{how}: mean {found.mean():.3f}, worst {found.max():.3f}")
    assert least <= found.mean() <= most
