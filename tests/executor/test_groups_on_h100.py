"""Compiled for H100, a grouped transfer holds only permutes. Anything else fails at run time."""

import functools

import cases
import h100
import hlo
import jax
import jax.numpy as jnp
import opaque_kernels
import pytest
from jax import P, lax

import charm_jax
from charm_jax._base import compat

pytestmark = pytest.mark.h100
LENGTH, HEADS = 512, 4
XLA = {"implementation": "xla"}  # It leaves XLA free to choose the layouts of what travels.
DENSE = ("bias", "mask")
CASES = {
    "charm with segments, sinks and dropout": (
        {"schedule": "charm", "is_causal": True, "layout": "zigzag", "dropout_rate": 0.1},
        ("segment_ids", "sinks", "dropout_rng"),
    ),
    "charm with a dense bias and mask": ({"schedule": "charm"} | XLA, DENSE),
    "rebalancing with a dense bias and mask": (
        {"schedule": "ring+rebalance", "is_causal": True} | XLA,
        (*DENSE, "segment_ids"),
    ),
    "a window, where some devices send nothing": (
        {"schedule": "double_ring", "local_window_size": (100, 0)} | XLA,
        ("key_value_seq_lengths",),
    ),
    "slices": ({"schedule": "all_to_all", "is_causal": True} | XLA, ("segment_ids",)),
    "chunks and gathered keys": ({"schedule": "tasp:all_gather"} | XLA, ()),
}


@pytest.mark.parametrize(("options", "names"), CASES.values(), ids=CASES)
def test_attention(options, names):
    mesh = h100.mesh(2, 2)

    def placed(shape, dtype, *spec):
        return jax.ShapeDtypeStruct(shape, dtype, sharding=jax.NamedSharding(mesh, P(*spec)))

    arrays = {
        "query": placed((2, LENGTH, HEADS, 64), jnp.bfloat16, None, "seq"),
        **dict.fromkeys(("key", "value"), placed((2, LENGTH, 2, 64), jnp.bfloat16, None, "seq")),
        "bias": placed((1, HEADS, LENGTH, LENGTH), jnp.float32, None, None, "seq"),
        "mask": placed((2, 1, LENGTH, LENGTH), bool, None, None, "seq"),
        "segment_ids": placed((2, LENGTH), jnp.int32, None, "seq"),
        "key_value_seq_lengths": placed((2,), jnp.int32),
        "sinks": placed((HEADS,), jnp.float32),
        "dropout_rng": placed((), jax.random.key(0).dtype),
    }
    arrays = {name: arrays[name] for name in ("query", "key", "value", *names)}
    inputs = {name: arrays.pop(name) for name in cases.DIFFERENTIABLE if name in arrays}
    attend = functools.partial(charm_jax.dot_product_attention, mesh=mesh, **options)

    def both(inputs, others):
        out, back = jax.vjp(lambda inputs: attend(**inputs, **others), inputs)
        return out, back(out)

    lowered = opaque_kernels.lower(jax.jit(both), inputs, arrays)
    hlo.assert_groups_hold_only_permutes(lowered, opaque_kernels.OPTIONS)


@pytest.mark.parametrize("layout", ["zigzag", "striped"])
def test_reordering_and_its_gradient(layout):
    mesh = h100.mesh(1, 4, explicit=True)

    def both(x):
        out, back = jax.vjp(functools.partial(charm_jax.to_layout, layout=layout, shards=4), x)
        return out, back(out)

    sharding = jax.NamedSharding(mesh, P(None, "seq"))
    x = jax.ShapeDtypeStruct((2, LENGTH, 64), jnp.bfloat16, sharding=sharding)
    hlo.assert_groups_hold_only_permutes(jax.jit(both).lower(x))


@pytest.mark.skipif(not compat.GROUPS_OVERLAP, reason="this jax gets no groups")
def test_a_group_that_also_computes_is_noticed():
    mesh = h100.mesh(1, 4)

    def send(x):
        return lax.ppermute(x, "seq", [(0, 1)]), lax.ppermute(jax.jit(lax.sin)(x), "seq", [(2, 3)])

    mapped = jax.shard_map(
        compat.one_launch(send), mesh=mesh, in_specs=P("seq"), out_specs=P("seq")
    )
    x = jax.ShapeDtypeStruct((256,), jnp.float32, sharding=jax.NamedSharding(mesh, P("seq")))
    lowered = jax.jit(mapped).lower(x)
    assert hlo.grouped_when_lowered(lowered) - hlo.ALLOWED_IN_A_GROUP == {"sine"}
    assert hlo.grouped_when_compiled(lowered.compile()) - hlo.ALLOWED_IN_A_GROUP == {"fusion"}
