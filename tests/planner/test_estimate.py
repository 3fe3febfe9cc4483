"""The cost model against the traced program and the paper, and what "auto" makes of it."""

import dataclasses

import calibration
import cases
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import traffic

import charm_jax
from charm_jax import Schedule, Topology, estimate, schedules

H100 = Topology.preset("h100")
PAPER = {"heads": 12, "head_dim": 192}


def uplink_bytes(found):
    return found.forward.uplink_bytes + found.backward.uplink_bytes


@pytest.mark.parametrize(
    ("schedule", "mask"),
    [(name, {}) for name in (*schedules.NAMED, "slices/ring", "queries/slices", "2q3k")]
    + [("charm", {"is_causal": True}), ("ring", {"local_window_size": (9, 2)})]
    + [("charm:halo", {"local_window_size": (3, 2), "layout": "zigzag"})]
    + [("ring:charm+rebalance", {"is_causal": True}), ("ring+rebalance=snake/3", {})],
)
def test_modelled_bytes_equal_traced_bytes(schedule, mask):
    topology = Topology(3)
    query, key, value = cases.qkv(84, batch=3, dtype=jnp.bfloat16).values()

    def attend(*arrays):
        return charm_jax.dot_product_attention(
            *arrays, mesh=cases.mesh(seq=6), schedule=schedule, topology=topology, **mask
        )

    forward = traffic.link_bytes(traffic.sends(attend, query, key, value), 6)
    both = traffic.sends(lambda *x: jax.vjp(attend, *x)[1](query), query, key, value)
    # The model leaves out the one all-reduce, of each key channel's least and greatest value.
    assert [x[:2] for x in both if x.primitive != "ppermute"] == [("pmax", (2, 3, 2, 8))]
    both = [x for x in both if x.primitive == "ppermute"]
    shape = {"batch": 3, "length": 84, "heads": 4, "kv_heads": 2, "head_dim": 8}
    found = estimate(schedule, topology, devices=6, **shape, **mask)
    np.testing.assert_array_equal(found.forward.link_bytes, forward)
    np.testing.assert_array_equal(found.backward.link_bytes, traffic.link_bytes(both, 6) - forward)
    assert found.forward.uplink_bytes == traffic.busiest_uplink(forward, 3)


def test_the_paper_preset_is_the_fit_and_predicts_the_ring():
    preset, fitted = Topology.preset("h100-paper"), calibration.fit(calibration.ROWS)
    for name, value in dataclasses.asdict(fitted).items():
        assert value is None or getattr(preset, name) == pytest.approx(value, 0.01, 1e-7), name
    errors = np.abs(calibration.ring_errors(preset, calibration.ROWS))
    assert np.median(errors) <= 0.10 and errors.max() <= 0.25


@pytest.mark.slow
def test_the_fit_predicts_rows_that_it_has_not_seen():
    errors = np.abs(calibration.held_out_errors())
    assert np.median(errors) <= 0.10 and errors.max() <= 0.25


def speedup(schedule, topology, **shape):
    ring, other = (estimate(name, topology, **PAPER, **shape) for name in ("ring", schedule))
    return ring.forward_seconds / other.forward_seconds


def test_charms_gain_shrinks_with_length_and_can_grow_with_nodes():
    paper = Topology.preset("h100-paper")
    gains = [speedup("charm", paper, devices=16, batch=4, length=n) for n in (2**14, 2**17, 2**20)]
    assert gains[0] > 2 > gains[1] > gains[2] > 0.99
    two, four = (speedup("charm", paper, devices=n, batch=4, length=65536) for n in (16, 32))
    assert four > two


def test_charm_exposes_only_interference_on_two_nodes():
    shape = {"devices": 16, "batch": 1, "length": 2**16, "heads": 32, "head_dim": 128}
    forward = estimate("charm", H100, **shape, is_causal=True, layout="zigzag").forward
    assert all(step.tiles > max(step.inside, step.between) for step in forward.steps)


@pytest.mark.parametrize(("preset", "devices"), [("l20", 4), ("l20", 8), ("h20", 16)])
def test_remerge_alone_loses_where_links_are_shared(preset, devices):
    shape = {"devices": devices, "batch": 8, "length": 1792}
    assert speedup("remerge", Topology.preset(preset), **shape) < 1
    unshared = Topology.preset(preset, devices_per_uplink=1, devices_per_bus=1)
    assert speedup("remerge", unshared, **shape) > speedup(
        "remerge", Topology.preset(preset), **shape
    )


@pytest.mark.parametrize(
    ("shape", "factor"),
    [
        ({"batch": 64, "length": 7936, **PAPER}, 1.2),
        ({"batch": 1, "length": 16384, "heads": 32, "kv_heads": 4, "head_dim": 128}, 3),
    ],
)
def test_auto_unloads_the_uplink(shape, factor):
    auto = estimate("auto", H100, devices=32, **shape)
    charm = estimate("charm", H100, devices=32, **shape)
    assert uplink_bytes(charm) >= factor * uplink_bytes(auto)
    assert estimate(str(auto.schedule), H100, devices=32, **shape) == auto


def test_a_slow_swap_costs_only_the_schedules_that_swap():
    def between(schedule, **fields):
        found = estimate(schedule, Topology(4, between_latency=0, **fields), **shape)
        return sum(step.between for step in found.forward.steps)

    shape = {"devices": 8, "batch": 2, "length": 4096, **PAPER}
    assert between("slices/ring", swap_slowdown=2) == pytest.approx(2 * between("slices/ring"))
    for schedule in ("ring", "charm", "all_to_all"):
        assert between(schedule, swap_slowdown=2) == between(schedule)


def test_auto_rebalances_long_causal_input_that_it_cannot_deal_out():
    shape = {"devices": 8, "batch": 1, "length": 2**18, "heads": 8, "kv_heads": 1, "head_dim": 128}
    assert estimate("auto", H100, **shape, is_causal=True).schedule.rebalance
    assert not estimate("auto", H100, **shape).schedule.rebalance


def test_memory_limit():
    shape = {"devices": 16, "batch": 1, "length": 4096, "heads": 8, "kv_heads": 1, "head_dim": 128}
    free = estimate("auto", H100, **shape)
    limited = estimate("auto", H100, **shape, memory_limit=free.peak_bytes - 1)
    assert limited.peak_bytes < free.peak_bytes and limited.seconds >= free.seconds
    with pytest.raises(ValueError, match="no schedule fits memory_limit=1,000; the leanest"):
        estimate("auto", H100, **shape, memory_limit=1000)
    with pytest.raises(ValueError, match=r"'ring' needs .* over memory_limit"):
        estimate("ring", H100, **shape, memory_limit=1000)


@pytest.mark.parametrize("schedule", ["charm", "ring", "double_ring"])
def test_a_node_split_across_the_axis_costs_no_more(schedule):
    shape = {"devices": 8, "batch": 1, "length": 4096, **PAPER}
    scattered = estimate(schedule, Topology(4, groups=(0, 1) * 4), **shape)
    assert uplink_bytes(scattered) == uplink_bytes(estimate(schedule, Topology(4), **shape))


@pytest.mark.parametrize("layout", ["zigzag", "striped"])
def test_causal_work_is_balanced(layout):
    work = charm_jax.layouts.visible_pairs(layout, 8, 1024, 1024, None, 0)
    assert work.max() <= 1.002 * work.min()


def test_a_schedule_is_hashable_and_survives_its_string():
    for schedule in (Schedule("ring", "ring"), Schedule("slices/keys", "2q4k", rebalance=True)):
        assert {schedules.parse(str(schedule))} == {schedule}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"devices": 10**9}, "devices is 1000000000; give a whole number from 1 to 4,096"),
        ({"devices": 12}, "group_size 8 does not divide the 12 devices"),
        ({"batch": 0}, "batch is 0"),
        ({"kv_heads": 5}, "12 heads don't group"),
        ({"dtype": "int8"}, "dtype is int8"),
        ({"layout": "zigzag", "length": 100}, "pad to 128"),
        ({"memory_limit": -1}, "memory_limit is -1"),
    ],
)
def test_bad_input(change, message):
    with pytest.raises(ValueError, match=message):
        estimate("auto", H100, **{"devices": 16, "batch": 1, "length": 4096, **PAPER} | change)
