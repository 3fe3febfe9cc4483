"""Models written for one example, as Equinox's are, under a `vmap` over a sharded batch."""

import contextlib
import functools
import re

import cases
import h100
import jax
import jax.numpy as jnp
import numpy as np
import opaque_kernels
import pytest
from jax import P
from jax.sharding import NamedSharding

import charm_jax
from charm_jax import dot_product_attention, from_layout, to_layout

both = pytest.mark.parametrize("explicit", [False, True])
close = functools.partial(jax.tree.map, functools.partial(np.testing.assert_allclose, atol=2e-5))


def mapped(explicit, axes="data"):
    return functools.partial(jax.vmap, spmd_axis_name=None if explicit else axes)


def gathers(compiled):
    return re.findall(r"= (.*) (?:all-gather|all-to-all)(?:-start)?\(", compiled.as_text())


def weights(layers, width, heads, size):
    normal = np.random.default_rng(0).standard_normal
    shapes = dict.fromkeys(("query", "key", "value", "out"), (width, heads, size))
    found = {name: normal((layers, *shape)) / width for name, shape in shapes.items()}
    return jax.tree.map(np.float32, found | {"sinks": normal((layers, heads))})


def example_loss(attend, out_sharding, layers, x, documents):
    """``x`` is ``[T, width]``."""

    @functools.partial(
        jax.checkpoint,
        policy=jax.checkpoint_policies.save_only_these_names(*charm_jax.CHECKPOINT_NAMES),
    )
    def block(x, layer):
        w = jax.tree.map(lambda w: w.astype(x.dtype), layer)
        q, k, v = (jnp.einsum("td,dnh->tnh", x, w[name]) for name in ("query", "key", "value"))
        out = attend(q, k, v, is_causal=True, segment_ids=documents, sinks=layer["sinks"])
        return x + jnp.einsum("tnh,dnh->td", out, w["out"], out_sharding=out_sharding), None

    return jnp.square(jax.lax.scan(block, x, layers)[0].astype(jnp.float32)).mean()


def training_step(vmap, out_sharding=None, **options):
    attend = functools.partial(dot_product_attention, **options)
    losses = vmap(functools.partial(example_loss, attend, out_sharding), in_axes=(None, 0, 0))

    @jax.jit
    def step(layers, x, documents):
        loss, gradients = jax.value_and_grad(lambda w: losses(w, x, documents).mean())(layers)
        return jax.tree.map(lambda w, g: w - g, layers, gradients), loss

    return step


def sharded_step(explicit, **options):
    if explicit:
        return training_step(jax.vmap, P("seq"), **options)
    return training_step(mapped(False), head_axis_name="tensor", **options)


def weight_spec(w):
    return P(None, None, "tensor") if w.ndim == 4 else P(None, "tensor")


@functools.cache
def trained(explicit=None):
    normal = np.random.default_rng(1).standard_normal
    batch = np.float32(normal((4, 12, 8))), np.arange(12) // np.arange(3, 7)[:, None]
    layers, losses, step = weights(2, 8, 2, 4), [], training_step(jax.vmap)
    if explicit is not None:
        layers = jax.tree.map(lambda w: jax.device_put(w, weight_spec(w)), layers)
        batch = jax.device_put(batch, P("data", "seq"))
        step = sharded_step(explicit)
    for _ in range(3):
        layers, loss = step(layers, *batch)
        losses.append(loss)
    return jax.device_get((layers, losses))


@both
def test_a_mapped_model_trains_like_the_unsharded_one(explicit):
    layers, losses = trained()
    assert losses[2] < losses[1] < losses[0]
    with jax.set_mesh(cases.mesh(explicit, data=2, seq=2, tensor=2)):
        close(trained(explicit), (layers, losses))


@pytest.mark.h100
@both
def test_its_h100_program_gathers_nothing_and_overlaps(explicit):
    mesh = h100.mesh(2, 8, {"data": 2, "seq": 4, "tensor": 2}, explicit)

    def placed(shape, dtype, spec):
        return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(mesh, spec))

    arguments = (
        jax.tree.map(lambda w: placed(w.shape, w.dtype, weight_spec(w)), weights(1, 384, 4, 128)),
        placed((4, 4 * 1280, 384), jnp.bfloat16, P("data", "seq")),
        placed((4, 4 * 1280), jnp.int32, P("data", "seq")),
    )
    step = sharded_step(explicit, schedule="ring", layout="zigzag")
    # The real kernels have a batching rule of their own, which one of the two cases covers.
    with jax.set_mesh(mesh), contextlib.nullcontext() if explicit else opaque_kernels.tracing():
        (record,) = charm_jax.explain(step, *arguments)
        program = step.lower(*arguments).compile(opaque_kernels.OPTIONS)
    assert record.query_shape == (2, 1280, 2, 128) and record.kernel == "pallas"
    assert not record.warnings and not gathers(program)
    order = h100.order(program, within="attend_shards")
    assert h100.hidden(order) >= 6, order


@both
def test_a_gradient_for_each_example(explicit):
    x, sinks = cases.qkv(8, batch=4)["query"], np.float32([0, 1, 2, 3])

    def loss(x, sinks, key):
        dropout = {"dropout_rate": 0.2, "dropout_rng": jax.random.wrap_key_data(key)}
        return jnp.sin(dot_product_attention(x, x, x, sinks=sinks, **dropout)).sum()

    keys = np.arange(8, dtype=np.uint32).reshape(4, 2)
    gradient = jax.value_and_grad(loss, (0, 1))
    expected = jax.device_get(jax.jit(jax.vmap(gradient, (0, None, 0)))(x, sinks, keys))
    with jax.set_mesh(cases.mesh(explicit, data=2, seq=2)):
        arguments = jax.device_put(x, P("data", "seq")), sinks, jax.device_put(keys, P("data"))
        program = jax.jit(mapped(explicit)(gradient, (0, None, 0))).lower(*arguments).compile()
        close(program(*arguments), expected)
    assert not gathers(program)


@both
def test_nested_maps_with_reordering_and_shared_keys(explicit):
    query, key, value = cases.qkv(8, batch=8).values()
    query = query.reshape(2, 4, 8, 4, 8).swapaxes(1, 2)  # The inner map is over axis 1.
    key, value = key[0], value[0]

    def attend(*arrays):
        arrays = [to_layout(x, "zigzag", 2, axis=0) for x in arrays]
        out = dot_product_attention(*arrays, is_causal=True, layout="zigzag")
        return from_layout(out, "zigzag", 2, axis=0)

    def gradients(attend, outer, inner):
        twice = outer(inner(attend, (1, None, None)), (0, None, None))
        return jax.jit(jax.grad(lambda *x: jnp.sin(twice(*x)).sum(), (0, 1, 2)))

    theirs = functools.partial(jax.nn.dot_product_attention, is_causal=True)
    expected = jax.device_get(gradients(theirs, jax.vmap, jax.vmap)(query, key, value))
    with jax.set_mesh(cases.mesh(explicit, a=2, b=2, seq=2)):
        arguments = jax.device_put((query, key, value), (P("a", "seq", "b"), P("seq"), P("seq")))
        ours = gradients(attend, mapped(explicit, "a"), mapped(explicit, "b"))
        program = ours.lower(*arguments).compile()
        close(program(*arguments), expected)
    assert not gathers(program)


def test_mistakes_lead_to_spmd_axis_name():
    x = cases.qkv(8)["query"]

    def trace(spmd=None, **names):
        attend = functools.partial(dot_product_attention, mesh=cases.mesh(data=2, seq=2), **names)
        return charm_jax.explain(jax.vmap(attend, spmd_axis_name=spmd), x, x, x)

    for names in ({}, {"batch_axis_name": "data"}):
        with pytest.raises(ValueError, match="spmd_axis_name"):
            trace(**names)
        assert trace("data", **names)[0].query_shape == (1, 4, 4, 8)
    with pytest.raises(ValueError, match="'seq' already shards the axis that a vmap maps"):
        trace("seq")
