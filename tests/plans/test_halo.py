"""A sliding window sends its halo, and still computes every visible pair once."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import traffic
from hypothesis import given, settings
from hypothesis import strategies as st
from support.verify_plan import verify

import charm_jax
from charm_jax import Topology, layouts, schedules
from charm_jax.masks.static_mask import StaticMask
from charm_jax.planner.plans import backward_plan, forward_plan
from charm_jax.planner.problem import Problem
from charm_jax.plans import halo

STREAMS = [f"{between}/{inside}" for between in ("keys", "queries") for inside in schedules.INSIDE]


@settings(max_examples=200, deadline=None, derandomize=True)
@given(st.data())
def test_every_visible_pair_is_computed_once(data):
    devices, group = data.draw(st.sampled_from([(2, 1), (2, 2), (3, 3), (4, 2), (6, 3), (8, 4)]))
    blocks = [f"{devices // group}q{group}k", f"{devices // group}k{group}q"]
    name = data.draw(st.sampled_from([*schedules.NAMED, *STREAMS, *blocks]))
    layout = data.draw(st.sampled_from(["contiguous", "zigzag"]))
    keys = 2 * data.draw(st.integers(1, 6))
    queries = data.draw(st.sampled_from([keys, keys, 2, 6]))
    left, right = data.draw(st.integers(-2, 14)), data.draw(st.integers(-2, 6))
    mask = StaticMask(left, right)
    problem = Problem(devices, 1, queries, keys, 1, 1, 8, 8, 2, layout, mask, mask)

    rows, columns = (layouts.positions(n * devices, layout, devices) for n in (queries, keys))
    behind = (rows[:, None] - columns).reshape(devices, queries, devices, keys).swapaxes(1, 2)
    visible = (behind <= left) & (behind >= -right)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(halo, "BLOCK", 4)  # So that these short halos are rounded too.
        verify(forward_plan(name, problem, Topology(group)), visible=visible)
        verify(backward_plan(name, problem, Topology(group)), backward=True, visible=visible)


@pytest.mark.parametrize(
    ("schedule", "layout", "devices", "window"),
    [
        ("auto", "contiguous", 16, (127, 0)),
        ("auto", "zigzag", 16, (127, 0)),
        ("ring", "zigzag", 4, (128, 128)),
        ("all_gather", "zigzag", 2, (128, 0)),
    ],
)
def test_a_window_of_128_sends_its_halo(schedule, layout, devices, window):
    """With gpt-oss's heads. The backward pass sends the halo again, and returns its gradients."""
    options = {"local_window_size": window, "layout": layout}
    topology, length = Topology.preset("h100", group_size=min(devices, 8)), 8192 * devices
    attend = functools.partial(
        charm_jax.dot_product_attention,
        mesh=jax.sharding.AbstractMesh((devices,), ("seq",)),
        schedule=schedule,
        topology=topology,
        **options,
    )
    query, key = (jax.ShapeDtypeStruct((1, length, n, 64), jnp.bfloat16) for n in (64, 8))
    forward = traffic.link_bytes(traffic.sends(attend, query, key, key), devices)
    both = traffic.sends(lambda *x: jax.vjp(attend, *x)[1](x[0]), query, key, key)
    backward = traffic.link_bytes([x for x in both if x.primitive != "pmax"], devices) - forward

    edges = sum(map(bool, window)) * (2 if layout == "zigzag" and devices > 2 else 1)
    halo_bytes = edges * 128 * 2 * 8 * 64 * 2
    assert forward.sum(1).max() == halo_bytes
    assert backward.sum(1).max() <= 2 * halo_bytes
    shape = {"batch": 1, "length": length, "heads": 64, "kv_heads": 8, "head_dim": 64}
    found = charm_jax.estimate(schedule, topology, devices=devices, **shape, **options)
    np.testing.assert_array_equal(found.forward.link_bytes, forward)
    np.testing.assert_array_equal(found.backward.link_bytes, backward)
