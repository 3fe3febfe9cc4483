"""Calls in which every device has all the keys, or all the queries."""

import functools
from itertools import pairwise

import cases
import gpus
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import traffic
from jax import P
from jax.sharding import AbstractMesh, AxisType, NamedSharding

from charm_jax import Topology, dot_product_attention, explain, shard_attention

H100 = Topology.preset("h100")
SHARDED = P(None, "seq")


def shapes(devices, kind, queries, keys, heads, specs):
    mesh = AbstractMesh((devices,), ("seq",), (kind,))
    query, key = (
        jax.ShapeDtypeStruct((1, n, h, 128), jnp.bfloat16, sharding=NamedSharding(mesh, spec))
        for n, h, spec in zip((queries, keys), heads, specs, strict=True)
    )
    return query, key, key


@pytest.mark.parametrize(
    ("kind", "keys"), [(AxisType.Auto, 512), (AxisType.Explicit, 77), (AxisType.Explicit, 75_600)]
)
def test_replicated_keys_send_nothing_but_the_sum_of_their_gradients(kind, keys):
    arrays = shapes(16, kind, 75_600, keys, (40, 40), (SHARDED, P()))
    attend = functools.partial(dot_product_attention, mesh=arrays[0].sharding.mesh, topology=H100)

    def both(*arrays):
        return jax.vjp(attend, *arrays)[1](arrays[0])

    assert traffic.sends(attend, *arrays) == []
    sums = [(x.primitive[:4], x.size) for x in traffic.sends(both, *arrays)]
    assert sums == [("psum", keys * 40 * 128 * 4)] * 2
    (record,) = explain(both, *arrays)
    assert (record.replicated, record.forward_bytes, record.warnings) == ("key", 0, ())
    assert record.backward_bytes == pytest.approx(2 * 15 / 16 * sum(size for _, size in sums))


def in_shard_map(check_vma, **told):
    def attend(query, key, value, bias, **options):
        return jax.shard_map(
            functools.partial(shard_attention, **options, **told),
            mesh=cases.mesh(seq=4),
            in_specs=(SHARDED, P(), P(), P(None, None, "seq")),
            out_specs=SHARDED,
            check_vma=check_vma,
        )(query, key, value, bias)

    return attend


@pytest.mark.parametrize("attend", [in_shard_map(True), in_shard_map(False, replicated_keys=True)])
def test_inside_a_callers_shard_map(attend):
    bias = np.random.default_rng(0).standard_normal((1, 4, 8, 7)).astype(np.float32)
    cases.check(cases.qkv(8, 7) | {"bias": bias, "is_causal": True}, attend=attend)


def test_both_sides_replicated_is_refused():
    attend = in_shard_map(True, replicated_keys=True, replicated_queries=True)
    with pytest.raises(ValueError, match=r"nothing is sharded; pass axis_name=\(\)"):
        attend(**cases.qkv(8, 7), bias=np.zeros((1, 4, 8, 7), np.float32))


def test_replicated_keys_on_the_compiled_kernels(gpu):
    arguments = cases.qkv(280, 77, 1, 2, 1, 64, dtype=jnp.bfloat16)
    arguments |= {"is_causal": True, "query_offset": -100, "key_value_seq_lengths": np.int32([70])}
    how = {"mesh": cases.mesh(seq=2), "implementation": gpus.kernel(gpu)}
    cases.check(arguments, tolerance=3e-2, **how)


def chunk(queries, devices=8, **options):
    """The record of a chunk of a prompt against a cache of 1M."""
    specs = (P() if queries % devices else SHARDED, SHARDED)
    arrays = shapes(devices, AxisType.Explicit, queries, 2**20, (32, 8), specs)

    def attend(offset, *arrays):
        options.update(is_causal=True, query_offset=offset, topology=H100)
        return dot_product_attention(*arrays, **options)

    return explain(attend, 0, *arrays)[0]


def test_the_time_of_a_chunk_has_no_cliff():
    """Neither where the queries become enough to shard, nor where the planner changes its mind."""
    low, high = 8, 2**17
    assert (chunk(low).replicated, chunk(high).replicated) == ("query", None)
    while high > 1.1 * low + 8:
        middle = round((low * high) ** 0.5 / 8) * 8
        low, high = (middle, high) if chunk(middle).replicated else (low, middle)
    for sizes in ((7, 8, 9), (low, low + 1, high), (2**17, 2**17 + 8)):
        for a, b in pairwise(chunk(size).forward_seconds for size in sizes):
            assert max(a, b) <= 1.2 * min(a, b), sizes


def test_a_schedule_that_is_named_runs_on_few_queries_too():
    assert str(chunk(8, schedule="ring").schedule) == "ring"
    assert chunk(7, schedule="ring").replicated == "query"
