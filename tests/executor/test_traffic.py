"""What travels, counted from the traced program."""

import functools

import cases
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import traffic

from charm_jax import (
    CHECKPOINT_NAMES,
    Topology,
    dot_product_attention,
    from_layout,
    schedules,
    to_layout,
)
from charm_jax._base import compat


def sends(shards, group, tokens=8, **options):
    def attend(*arrays):
        mesh = jax.sharding.AbstractMesh((shards,), ("seq",))
        return dot_product_attention(*arrays, mesh=mesh, topology=Topology(group), **options)

    return traffic.sends(attend, *cases.qkv(tokens * shards, kv_heads=4).values())


@pytest.mark.parametrize(("shards", "group"), [(8, 4), (12, 3), (16, 8)])
def test_shards_on_the_busiest_link_between_groups(shards, group):
    def busiest(schedule):
        arrays = [send for send in sends(shards, group, schedule=schedule) if len(send.shape) == 4]
        return traffic.busiest_uplink(traffic.link_bytes(arrays, shards), group) / (
            2 * 8 * 4 * 8 * 4
        )

    assert busiest("charm") == 2 * (shards // group - 1)
    assert busiest("ring") == 2 * (shards - 1)


@pytest.mark.every_jax
def test_a_ring_makes_no_spare_hop():
    launches = [0, 0, 1, 1, 2, 2] if compat.GROUPS_OVERLAP else [None] * 6
    assert [send.launch for send in sends(4, 4, schedule="ring")] == launches


def test_on_cpu_no_permute_is_inside_a_launch():
    """There, launches can start in a different order on each process."""
    attend = functools.partial(dot_product_attention, mesh=cases.mesh(seq=4), schedule="ring")
    assert [send.launch for send in traffic.sends(attend, *cases.qkv(8).values())] == [None] * 6


@pytest.mark.parametrize("schedule", [*schedules.NAMED, "auto"])
@pytest.mark.parametrize("window", [(5, 0), (5, 5)])
def test_a_short_window_sends_no_more_on_more_devices(schedule, window):
    def sent(shards):
        found = sends(shards, 4, schedule=schedule, local_window_size=window)
        return traffic.link_bytes(found, shards).sum(1).max()

    if schedule == "all_to_all":  # It deals out every token: under four shards and a residual.
        assert 0 < sent(16) < 2 * 8 * 4 * (4 * 8 + 1) * 4
    else:
        assert 0 < sent(16) <= sent(12)


@pytest.mark.parametrize(("schedule", "queries"), [("auto", 4), ("ring", 3)])
def test_a_decoding_step_sends_no_more_for_a_longer_cache(schedule, queries):
    def sent(cache):
        def step(offset, *arrays):
            options = {"is_causal": True, "query_offset": offset, "schedule": schedule}
            return dot_product_attention(*arrays, mesh=cases.mesh(seq=4), **options)

        return traffic.sends(step, 3, *cases.qkv(queries, cache).values())

    assert sent(32) == sent(4096) != []


def test_a_dense_bias_travels_a_block_at_a_time():
    found = sends(4, 2, schedule="charm", bias=np.zeros((2, 4, 32, 32), np.float32))
    assert {send.primitive for send in found} == {"ppermute"}
    assert max(send.size for send in found) == 2 * 4 * 8 * 8 * 4


def test_saving_the_named_results_spares_a_second_forward_exchange():
    def gradient(wrap):
        def layer(x, _):
            return jnp.tanh(
                dot_product_attention(x, x, x, mesh=cases.mesh(seq=2), schedule="ring")
            ), None

        return jax.grad(lambda x: jax.lax.scan(wrap(layer), x, length=2)[0].sum())

    policy = jax.checkpoint_policies.save_only_these_names(*CHECKPOINT_NAMES)
    plain, saving = gradient(lambda f: f), gradient(lambda f: jax.checkpoint(f, policy=policy))
    x = cases.qkv(8)["query"]
    counts = [len(traffic.sends(f, x)) for f in (plain, saving, gradient(jax.checkpoint))]
    assert counts[0] == counts[1] < counts[2]
    np.testing.assert_allclose(jax.jit(saving)(x), jax.jit(plain)(x), 1e-5, 1e-6)


def test_the_vjp_keeps_only_inputs_output_and_residual():
    arrays = cases.qkv(16)
    how = {"mesh": cases.mesh(seq=4), "schedule": "charm", "topology": Topology(2)}
    out, back = jax.eval_shape(
        lambda *x: jax.vjp(lambda *y: dot_product_attention(*y, **how), *x), *arrays.values()
    )
    kept = sum(leaf.size for leaf in jax.tree.leaves(back))
    residual = 2 * out.size // 8  # In float32 it comes in two parts.
    assert kept == sum(x.size for x in arrays.values()) + out.size + residual


@pytest.mark.parametrize("explicit", [False, True])
@pytest.mark.parametrize("layout", ["zigzag", "striped"])
def test_reordering_a_sharded_array_gathers_nothing(layout, explicit):
    x = np.arange(2 * 32.0, dtype=np.float32).reshape(2, 32)
    with jax.set_mesh(cases.mesh(explicit, data=2, seq=4)):
        placed = jax.device_put(x, jax.P("data", "seq"))
        program = jax.jit(lambda x: to_layout(x, layout, 4)).lower(placed).compile()
        there = program(placed)
        assert "all-gather" not in program.as_text()
        assert there.sharding == placed.sharding
        np.testing.assert_array_equal(there, to_layout(x, layout, 4))
        np.testing.assert_array_equal(from_layout(there, layout, 4), x)
        np.testing.assert_array_equal(to_layout(placed, layout, 2), to_layout(x, layout, 2))
