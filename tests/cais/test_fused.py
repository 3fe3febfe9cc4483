"""`matmul_norm_matmul` against the same operators written out on one device."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cais.helpers import mesh_of, settings, value_and_cotangents
from jax.sharding import PartitionSpec as P

import cais_jax

STREAM = P("data", ("seq", "tensor"))
COLUMNS = P("data", "seq", "tensor")
# Each argument's shape and spec. Weights are replicated over data and seq, vectors over all three.
ARGUMENTS = {
    "x": ((2, 12, 4), COLUMNS),
    "w_in": ((4, 5), P("tensor")),
    "residual": ((2, 12, 5), STREAM),
    "w_out": ((5, 6), P(None, "tensor")),
    "w_gate": ((5, 2), P(None, "tensor")),
    "bias_in": ((5,), P()),
    "scale": ((5,), P()),
    "offset": ((5,), P()),
    "bias_out": ((6,), P("tensor")),
}


def normal(seed, shape):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def reference(a, norm):
    stream = a["residual"] + a["x"] @ a["w_in"] + a.get("bias_in", 0)
    h = stream - stream.mean(-1, keepdims=True) if norm == "layer" else stream
    h = h / jnp.sqrt((h * h).mean(-1, keepdims=True) + 0.01)
    h = h * a.get("scale", 1) + a.get("offset", 0)
    y = h @ a["w_out"] + a.get("bias_out", 0)
    return ((y, h @ a["w_gate"]) if "w_gate" in a else y), stream


def fused(a, **options):
    a = dict(a)
    if "w_gate" in a:
        a["w_out"], a["bias_out"] = (a["w_out"], a.pop("w_gate")), (a["bias_out"], None)
    options = {"axis_name": "tensor", "scatter_axis": 1, "epsilon": 0.01, **options}
    return cais_jax.matmul_norm_matmul(**a, **options)


def sharded(names, check_vma=True, **options):
    return jax.shard_map(
        lambda a: fused(a, **options),
        mesh=mesh_of(data=2, seq=2, tensor=2),
        in_specs=({name: ARGUMENTS[name][1] for name in names},),
        out_specs=(COLUMNS, STREAM),
        check_vma=check_vma,
    )


@functools.cache
def on_one_device(norm, count):
    """The first ``count`` arguments, a cotangent, and the values and gradients to expect."""
    a = {name: normal(i, ARGUMENTS[name][0]) for i, name in enumerate(list(ARGUMENTS)[:count])}
    shapes = jax.eval_shape(lambda a: reference(a, norm), a)
    cotangent = jax.tree.map(lambda y: normal(y.size, y.shape), shapes)
    return a, cotangent, value_and_cotangents(lambda a: reference(a, norm), (a,), cotangent)


@pytest.mark.parametrize(
    ("mode", "norm", "check_vma", "tiles", "count"),
    [
        ("barrier", "layer", True, None, 9),
        ("barrier", "rms", False, None, 4),
        ("overlap", "layer", True, None, 9),
        ("overlap", "rms", False, 3, 9),
        ("switch", "rms", True, None, 9),
        ("switch", "layer", False, 1, 4),
    ],
)
def test_values_and_gradients(mode, norm, check_vma, tiles, count):
    a, cotangent, expected = on_one_device(norm, count)
    function = sharded(a, check_vma, norm=norm, tiles=tiles, **settings(mode))
    jax.tree.map(
        lambda ours, theirs: np.testing.assert_allclose(ours, theirs, rtol=1e-5, atol=2e-5),
        value_and_cotangents(function, (a,), cotangent),
        expected,
    )


def test_a_float32_stream_between_bfloat16_matmuls():
    narrow = {"x", "w_in", "w_out", "w_gate", "scale"}
    a = {
        name: jax.ShapeDtypeStruct(shape, jnp.bfloat16 if name in narrow else jnp.float32)
        for name, (shape, _) in ARGUMENTS.items()
    }

    def both(a):
        value, pull_back = jax.vjp(sharded(ARGUMENTS), a)
        return value, *pull_back(value)

    ((y, gate), stream), gradients = jax.eval_shape(both, a)
    assert (y.dtype, gate.dtype, stream.dtype) == (jnp.bfloat16, jnp.bfloat16, jnp.float32)
    assert all(gradients[name].dtype == a[name].dtype for name in a)


@pytest.mark.parametrize(
    ("shapes", "options", "message"),
    [
        ({"residual": (2, 24, 5)}, {}, "shard its axis 1 over 'tensor'"),
        ({"scale": (4,)}, {}, r"scale has shape \(4,\).*make it \(5,\)"),
        ({"w_out": (4, 6)}, {}, r"w_out .* make it \[5, F\]"),
        ({}, {"norm": "batch"}, "use 'layer' or 'rms'"),
        ({}, {"tiles": 4}, "from 1 to 3"),
        ({}, {"epsilon": -1}, "epsilon is -1"),
        ({}, {"tiles": 2, "mode": "barrier"}, "pass tiles=None"),
    ],
)
def test_errors_name_the_fix(shapes, options, message):
    a = {name: np.ones(shapes.get(name, shape)) for name, (shape, _) in ARGUMENTS.items()}
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(sharded(ARGUMENTS, **options), a)
