"""`ld_cais`, `red_cais`, coordination and the meter, on real tensors."""

import copy
import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cais.helpers import integers, mesh_of, replay, value_and_cotangents
from hypothesis import example, given
from hypothesis import settings as hypothesis_settings
from hypothesis import strategies as st
from jax import lax
from jax.sharding import PartitionSpec as P

import cais_jax
from cais_jax import Meter, Switch
from cais_jax.switch import arrivals, merge_kernel, merge_unit, rowwise
from cais_jax.switch.launches import Argument, Launch


def on_rows(function, devices=4):
    return jax.shard_map(function, mesh=mesh_of(t=devices), in_specs=P("t"), out_specs=P("t"))


def load_and_reduce(switch, axis=0):
    def function(x):
        gathered = cais_jax.ld_cais(x, axis_name="t", axis=axis, switch=switch)
        weighted = gathered * (1 + lax.axis_index("t")).astype(x.dtype)
        return cais_jax.red_cais(weighted, axis_name="t", axis=axis, switch=switch)

    return function


@pytest.mark.slow
@hypothesis_settings(max_examples=12, deadline=None, derandomize=True)
@example(entries=1, skew=1e-3, seed=1, coordinated=False)
@given(
    entries=st.integers(1, 40),
    skew=st.floats(0, 1e-3),
    seed=st.integers(0, 2**32),
    coordinated=st.booleans(),
)
def test_any_table_skew_and_seed_give_the_exact_product(entries, skew, seed, coordinated):
    assert_exact_product(entries, skew, seed, coordinated)


def test_many_bands_of_which_the_last_is_short(monkeypatch):
    monkeypatch.setattr(rowwise, "BLOCK_BYTES", 200)
    assert_exact_product(entries=5, skew=1.5e-6, seed=1, coordinated=False)


def assert_exact_product(entries, skew, seed, coordinated):
    switch = Switch(entries, coordinated, seed, skew=skew, line_bytes=16, switches=2)
    function = jax.shard_map(
        lambda x, w: cais_jax.all_gather_matmul(
            x, w, axis_name="t", gather_axis=0, mode="switch", switch=switch
        ),
        mesh=mesh_of(data=2, t=4),
        in_specs=(P(("data", "t")), P(None, "t")),
        out_specs=P("data", "t"),
    )
    x, w, dy = integers(seed, 200, 7), integers(1, 7, 4), integers(2, 200, 4)
    y, (dx, dw) = value_and_cotangents(function, (x, w), dy)
    for ours, exact in [(y, x @ w), (dx, dy @ w.T), (dw, x.T @ dy)]:
        np.testing.assert_array_equal(ours, exact)


def test_the_instructions_are_differentiable_along_the_last_axis():
    x = jnp.asarray(integers(0, 8, 5), jnp.bfloat16)
    y, (dx,) = value_and_cotangents(on_rows(load_and_reduce(None, axis=-1)), (x,), 2 * x)
    assert y.dtype == dx.dtype == jnp.bfloat16
    np.testing.assert_array_equal(y, 10 * x)
    np.testing.assert_array_equal(dx, 20 * x)


def test_loads_keep_every_bit_without_jit():
    x = np.array([-0.0, np.nan, np.inf, 1e-45], np.float32)
    gathered = on_rows(lambda x: cais_jax.ld_cais(x, axis_name="t"))(x)
    assert np.asarray(gathered).tobytes() == np.tile(x, 4).tobytes()


def test_results_come_out_of_the_table(monkeypatch):
    """A unit that loses its evicted sums must be wrong."""
    broken = [
        rule._replace(write=False) if rule.event == rule.event.EVICT else rule
        for rule in merge_kernel.RULES
    ]
    monkeypatch.setattr(merge_kernel, "RULES", broken)
    switch = Switch(1, coordinated=False, line_bytes=16, timeout=0.123)
    y = jax.jit(on_rows(lambda x: cais_jax.red_cais(x, axis_name="t", switch=switch)))(
        np.ones((16, 64), np.float32)
    )
    assert (np.asarray(y) < 4).any()


def test_coordination_shrinks_the_table_and_each_line_is_read_once():
    x = np.ones((8 * 1024, 64), np.float32)
    lines = x.nbytes // 2048
    peaks = {}
    for coordinated in (True, False):
        meter = Meter()
        switch = Switch(10**6, coordinated, line_bytes=2048, timeout=0.1, meter=meter)
        jax.jit(on_rows(load_and_reduce(switch), 8))(x)
        counters = meter.read()
        assert counters.loads == counters.reductions == 7 * lines
        assert counters.home_reads == counters.home_writes == lines
        assert counters.bytes_to_switch == counters.bytes_from_switch == 8 * x.nbytes
        assert counters.evictions == counters.timeouts == counters.bypasses == 0
        peaks[coordinated] = counters.peak_entries
    assert peaks[True] <= 0.2 * peaks[False]


def requests_to_one_home(**settings):
    switch = Switch(line_bytes=2048, switches=1, **settings)
    x = jax.ShapeDtypeStruct((64, 8192), jnp.float32)
    rows = Argument("x", cais_jax.Remote((1, 8192), lambda _, i, home: (home, i, 0)), x)
    queues, _ = arrivals.port_queues(switch, [Launch.of(print, (64, 8), 8, [rows], [], 2048)])
    return queues[0].tolist()


def table_needed(**settings):
    unit = merge_unit.MergeUnit(8, entries=10**6, timeout=10**9)
    replay(unit, requests_to_one_home(**settings))
    return unit.peak


def test_each_mechanism_works_alone_and_can_be_switched_off():
    none = table_needed(coordinated=False)
    groups = table_needed(coordinated=False, groups=True)
    assert none == table_needed(groups=False)
    in_step = {"coordinated": False, "skew": 0}
    assert table_needed(groups=True, **in_step) < table_needed(**in_step)
    assert groups == table_needed(launch_sync=False, access_sync=False, throttle=False)
    for mechanism in ("launch_sync", "access_sync", "throttle"):
        assert table_needed(coordinated=False, **{mechanism: True}) < groups
    assert requests_to_one_home(seed=0) != requests_to_one_home(seed=1)


def test_the_meter_counts_scans_backward_passes_and_recomputation():
    meter = Meter()
    switch = copy.deepcopy(Switch(meter=meter))
    w = np.eye(32, dtype=np.float32)

    def layer(x, _):
        options = {"axis_name": "t", "mode": "switch", "switch": switch}
        h = jnp.sin(cais_jax.all_gather_matmul(x, w, gather_axis=0, **options))
        return x + h[: len(x)], None

    def loss(layer, x):
        return on_rows(lambda x: lax.scan(layer, x, length=3)[0])(x).sum()

    x = np.ones((8, 32), np.float32)
    requests = 3 * 8 * 3  # Layers, lines, remote devices.
    step = jax.jit(jax.value_and_grad(loss, 1), static_argnums=0)
    for calls in (1, 2):
        step(layer, x)
        assert (meter.read().loads, meter.read().reductions) == (calls * requests,) * 2
    assert meter.reset().requests == 4 * requests
    step(jax.checkpoint(layer), x)
    assert (meter.read().loads, meter.read().reductions) == (2 * requests, requests)
    assert all(type(n) is int for n in dataclasses.asdict(meter.read()).values())


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"entries": 0}, "entries is 0; give a whole number from 1.*try entries=320"),
        ({"entries": 2.5}, "whole number"),
        ({"line_bytes": 100}, "multiple of 16"),
        ({"switches": 0}, "try switches=4"),
        ({"timeout": 0}, "give seconds from"),
        ({"skew": float("nan")}, "skew is nan"),
        ({"throttle": "no"}, "give True or False"),
        ({"groups": False, "throttle": True}, "acts on groups"),
    ],
)
def test_bad_settings_name_the_fix(settings, message):
    with pytest.raises(ValueError, match=message):
        Switch(**settings)


def test_settings_from_arrays_stay_hashable():
    assert {Switch(np.array(8), np.array(False), skew=np.array(0.0))} == {Switch(8, False, skew=0)}


def test_complex_numbers_are_refused():
    with pytest.raises(ValueError, match="send real and imaginary parts"):
        jax.eval_shape(on_rows(load_and_reduce(None)), np.ones(4, np.complex64))


def test_an_oversized_transfer_is_refused():
    with pytest.raises(ValueError, match="raise line_bytes to 768"):
        jax.eval_shape(
            on_rows(load_and_reduce(None)), jax.ShapeDtypeStruct((2**20, 1024), jnp.float32)
        )
