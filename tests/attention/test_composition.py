"""Attention under JAX's transformations, and on the meshes that users have."""

import dataclasses
import functools
import subprocess
import sys

import cases
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P

from charm_jax import Topology, dot_product_attention, reference, shard_attention, to_layout
from charm_jax.kernels.xla import XlaKernel

pytestmark = pytest.mark.every_jax

CHARM = {"schedule": "charm", "topology": Topology(2)}
RNG = np.random.default_rng(2)


def test_it_stands_in_for_jax_nn():
    arrays = cases.qkv(10, 14)
    options = {
        "bias": RNG.standard_normal((4, 1, 14)).astype(np.float32),
        "mask": (RNG.random((10, 14)) < 0.7) | np.eye(10, 14, dtype=bool),
        "scale": 0.3,
        "is_causal": True,
        "local_window_size": 5,
        "key_value_seq_lengths": np.int32([14, 11]),
        "return_residual": True,
    }

    def results(attend):
        outputs, back = jax.vjp(lambda x: attend(**x, **options), arrays)
        return outputs, back((outputs[0], 0 * outputs[1]))

    theirs = jax.jit(lambda: results(jax.nn.dot_product_attention))()
    attend = functools.partial(dot_product_attention, mesh=cases.mesh(seq=4), **CHARM)
    ours = jax.jit(lambda: results(attend))()
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-5), ours, theirs)


def test_unbatched_and_without_a_mesh():
    arrays = cases.qkv(6, batch=1)
    out = dot_product_attention(*(x[0] for x in arrays.values()), is_causal=True)
    assert reference.error(out, reference.attention(**arrays, is_causal=True)["out"][0]) < 1e-5


@pytest.mark.parametrize("length", [8, 7])
@pytest.mark.parametrize("kv_heads", [2, 1])
def test_explicit_axes_are_inferred_and_kept(length, kv_heads):
    arrays = cases.qkv(length, kv_heads=kv_heads)
    dropout = {"dropout_rate": 0.2, "dropout_rng": jax.random.key(0)}
    seq = "seq" if length % 2 == 0 else None
    specs = [P("data", seq, "tensor" if x.shape[2] > 1 else None) for x in arrays.values()]

    def both(*x):
        out, back = jax.vjp(lambda *y: dot_product_attention(*y, **dropout), *x)
        return out, back(out)

    expected = jax.device_get(jax.jit(both)(*arrays.values()))
    with jax.set_mesh(cases.mesh(True, data=2, seq=2, tensor=2)):
        found = jax.jit(both)(*map(jax.device_put, arrays.values(), specs))
    assert tuple(found[0].sharding.spec)[:3] == ("data", seq, "tensor")
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-5), found, expected)


@pytest.mark.parametrize("explicit", [False, True])
@pytest.mark.parametrize("wrap", [jax.jit, lambda f: f])
def test_the_mesh_comes_from_the_inputs(explicit, wrap):
    arrays = cases.qkv(8)
    placed = jax.device_put(arrays, jax.NamedSharding(cases.mesh(explicit, seq=4), P(None, "seq")))
    out = wrap(lambda x: dot_product_attention(**x))(placed)
    assert out.sharding.shard_shape(out.shape)[1] == 2
    assert reference.error(out, reference.attention(**arrays)["out"]) < 1e-5


@pytest.mark.parametrize("names", [("a", "b"), ("b", "a")])
def test_a_tuple_of_axes(names):
    arguments = cases.qkv(12) | {"is_causal": True}
    cases.check(arguments, 6, "zigzag", mesh=cases.mesh(a=2, b=3), axis_name=names, **CHARM)


def test_under_vmap():
    def attend(query, key, value, **options):
        twice = [jnp.stack([x, x]) for x in (query, value)]
        mapped = jax.vmap(lambda q, v: dot_product_attention(q, key, v, **options))(*twice)
        return jax.tree.map(lambda x: x.mean(0), mapped)

    cases.check(cases.qkv(8) | {"is_causal": True}, attend=attend, mesh=cases.mesh(seq=4), **CHARM)


@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.parametrize("queries", [8, 1])
def test_inside_a_callers_shard_map(check_vma, queries):
    decoding = queries == 1
    rows, keys = P("data", None if decoding else "seq"), P("data", "seq")
    bias = P(None, None, None, "seq") if decoding else P(None, None, "seq")

    def attend(query, key, value, bias_, sinks, **options):
        told = {"replicated_queries": decoding} if not check_vma else {}
        return jax.shard_map(
            lambda q, k, v, b, s: shard_attention(q, k, v, b, sinks=s, **options, **told),
            mesh=cases.mesh(data=2, seq=4),
            in_specs=(rows, keys, keys, bias, P()),
            out_specs=rows,
            check_vma=check_vma,
        )(query, key, value, bias_, sinks)

    arguments = cases.qkv(queries, 8) | {
        "bias": RNG.standard_normal((1, 4, queries, 8)).astype(np.float32),
        "sinks": np.float32([0, 1, 2, 3]),
        "is_causal": True,
        "query_offset": 5 if decoding else 0,
    }
    dropout = {"dropout_rate": 0.2, "dropout_rng": jax.random.key(0), "batch_axis_name": "data"}
    cases.check(arguments, attend=lambda bias, **x: attend(bias_=bias, **x), **dropout, **CHARM)


def test_forward_inside_a_shard_map_over_other_axes():
    arrays, mesh = cases.qkv(8), cases.mesh(data=2, seq=2)
    attend = jax.shard_map(
        dot_product_attention,
        mesh=mesh,
        in_specs=P("data"),
        out_specs=P("data"),
        axis_names={"data"},
    )
    out = jax.jit(attend)(*arrays.values())
    assert reference.error(out, reference.attention(**arrays)["out"]) < 1e-5


def test_one_query_suits_any_layout_of_the_cache():
    arguments = cases.qkv(1, 16) | {"is_causal": True, "query_offset": 9}
    expected = reference.attention(**arguments)["out"]
    arguments |= {name: to_layout(arguments[name], "striped", 4) for name in ("key", "value")}
    out = dot_product_attention(**arguments, layout="striped", mesh=cases.mesh(seq=4))
    assert reference.error(out, expected) < 1e-5


@pytest.mark.parametrize("wrap", [jax.jit, lambda f: f])
def test_new_offsets_lengths_and_ids_trace_nothing_again(wrap):
    """The library asks a kernel whether it serves once each time that it traces a call."""
    arrays, asked = cases.qkv(16), []
    options = {"is_causal": True, "local_window_size": (6, 0)}
    expected = reference.attention(**arrays, **options)["out"]

    @dataclasses.dataclass(frozen=True)
    class Counting(XlaKernel):
        def refusal(self, tile, rules):
            asked.append(tile.query.shape)

    options |= {"mesh": cases.mesh(seq=4), "implementation": Counting()}

    @wrap
    def step(query, offset):
        return dot_product_attention(
            query,
            arrays["key"],
            arrays["value"],
            query_offset=offset,
            key_value_seq_lengths=offset + 2,
            segment_ids=(jnp.full(2, offset), jnp.full(16, offset)),
            **options,
        )

    steps = [step(arrays["query"][:, t : t + 2], jnp.int32(t)) for t in range(0, 16, 2)]
    assert len(asked) == 1 and reference.error(np.concatenate(steps, 1), expected) < 1e-5


def test_importing_starts_no_backend_and_changes_no_setting():
    program = """
import os, jax
before = dict(os.environ), dict(jax.config.values)
import charm_jax, cais_jax
charm_jax.estimate("auto", charm_jax.Topology(2), devices=4, batch=1, length=8, heads=1, head_dim=8)
assert dict(os.environ) == before[0]
assert all(jax.config.values[name] == value for name, value in before[1].items())
jax.config.update("jax_num_cpu_devices", 3)  # Raises once a backend has started.
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_an_earlier_gradient_of_other_inputs_drops_none():
    x, sinks = cases.qkv(5)["query"], np.float32([0, 1, 2, 3])

    def loss(x, sinks):
        return jnp.square(dot_product_attention(x, x, x, sinks=sinks)).sum()

    _, expected = jax.grad(loss, (0, 1))(x, sinks)
    jax.grad(loss)(x, sinks)
    _, found = jax.grad(jax.checkpoint(loss), (0, 1))(x, sinks)
    assert expected.all()
    np.testing.assert_allclose(found, expected, 1e-5)
