"""Whole plans through the compiled Pallas kernels, under ptxrun or on a GPU."""

import cases
import gpus
import jax.numpy as jnp
import numpy as np
import pytest

from charm_jax import Topology

FLOAT16_ERROR = 2e-3  # Four roundings to 11 bits.


def run(gpu, arguments, shards, layout, **how):
    how |= {"topology": Topology(2), "implementation": gpus.kernel(gpu)}
    return cases.run(arguments, shards, layout, **cases.over(shards), **how)


@pytest.mark.every_jax
@pytest.mark.parametrize("gpu", ["h100", "b200"], indirect=True)
def test_a_whole_charm_plan(gpu):
    arguments = cases.qkv(512, batch=1, heads=2, kv_heads=1, size=64, dtype=jnp.float16)
    arguments |= {"is_causal": True, "sinks": np.float32([0, 2])}
    cases.assert_close(*run(gpu, arguments, 4, "zigzag", schedule="charm"), FLOAT16_ERROR)


@pytest.mark.parametrize(
    "features",
    [{"is_causal": True}, {"local_window_size": (140, 0), "query_seq_lengths": np.int32([300])}],
    ids=["known work lists", "traced work lists"],
)
def test_one_device(gpu, features):
    arguments = cases.qkv(384, batch=1, heads=1, kv_heads=1, size=128, dtype=jnp.float16)
    cases.check(arguments | features, implementation=gpus.kernel(gpu), tolerance=FLOAT16_ERROR)


def test_a_fault_stays_in_its_document_under_ulysses(gpu):
    """With one key head a device, so that the query heads come in waves."""
    arguments = cases.qkv(128, batch=1, heads=4, kv_heads=2, size=64, dtype=jnp.float16)
    arguments |= {"is_causal": True, "segment_ids": np.int32([[0] * 50 + [1] * 78])}
    expected = cases.run(arguments)[1]
    for name, token in (("query", 100), ("key", 101), ("value", 102)):
        arguments[name][0, token, :, 5] = np.nan
    with np.errstate(invalid="ignore"):
        found = run(gpu, arguments, 2, "striped", schedule="all_to_all")[0]
    assert np.isnan(found["out"][0, 102:]).all()
    first = ({name: x[:, :50] for name, x in each.items()} for each in (found, expected))
    cases.assert_close(*first, FLOAT16_ERROR)


def test_what_unused_slots_hold_reaches_no_result(gpu):
    arguments = cases.qkv(128, batch=1, heads=1, kv_heads=1, size=64, dtype=jnp.float16)
    lengths = {"query_seq_lengths": np.int32([90]), "key_value_seq_lengths": np.int32([100])}
    clean = arguments | lengths | {"local_window_size": (30, 4)}
    expected = cases.run(clean)[1]
    spoiled = clean | {name: clean[name].copy() for name in arguments}
    spoiled["query"][:, 90:] = spoiled["value"][:, 94:] = np.nan
    spoiled["key"][:, 94:] = np.inf
    with np.errstate(invalid="ignore"):
        found = run(gpu, spoiled, 2, "striped", schedule="ring")[0]
    cases.assert_close(found, expected, FLOAT16_ERROR)
