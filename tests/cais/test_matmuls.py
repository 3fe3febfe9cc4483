"""The collective matmuls against NumPy, on small integers, which every mode must get exactly."""

import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cais.helpers import MODES, integers, mesh_of, settings, value_and_cotangents
from jax import lax
from jax.sharding import PartitionSpec as P

import cais_jax

# Operator, its axis argument, then the specs of x, w and the result.
OPERATORS = {
    "gather": (
        cais_jax.all_gather_matmul,
        {"gather_axis": 1},
        (P("data", "tensor"), P(None, "tensor"), P("data", None, "tensor")),
    ),
    "scatter": (
        cais_jax.matmul_reduce_scatter,
        {"scatter_axis": 1},
        (P("data", None, "tensor"), P("tensor"), P("data", "tensor")),
    ),
    "all_reduce": (
        cais_jax.matmul_all_reduce,
        {},
        (P("data", None, "tensor"), P("tensor"), P("data")),
    ),
}


def sharded(name, mesh, check_vma=True, **options):
    operator, axis, (x_spec, w_spec, y_spec) = OPERATORS[name]
    return jax.shard_map(
        lambda x, w: operator(x, w, axis_name="tensor", **axis, **options),
        mesh=mesh,
        in_specs=(x_spec, w_spec),
        out_specs=y_spec,
        check_vma=check_vma,
    )


def assert_exact(function, x, ws):
    """`ws` is one weight or a tuple, and the function's result likewise."""
    dys = jax.tree.map(lambda w: integers(9, *x.shape[:-1], w.shape[1]), ws)
    ys, (dx, dws) = value_and_cotangents(function, (x, ws), dys)
    leaves = [jax.tree.leaves(tree) for tree in (ws, dys, ys, dws)]
    for w, dy, y, dw in zip(*leaves, strict=True):
        np.testing.assert_array_equal(y, x @ w)
        np.testing.assert_array_equal(dw, x.reshape(-1, len(w)).T @ dy.reshape(-1, w.shape[1]))
    np.testing.assert_array_equal(dx, sum(dy @ w.T for w, dy in zip(*leaves[:2], strict=True)))


# test_fused.py has the switch's gather and scatter without check_vma, in both passes.
REPEATS = [("gather", "switch", False), ("scatter", "switch", False)]


@pytest.mark.parametrize(
    ("name", "mode", "check_vma"),
    [x for x in itertools.product(OPERATORS, MODES, (True, False)) if x not in REPEATS],
)
def test_exact_on_a_data_and_tensor_mesh(name, mode, check_vma):
    function = sharded(name, mesh_of(data=2, tensor=3), check_vma, **settings(mode))
    length = 5 if name == "all_reduce" else 6
    assert_exact(function, integers(0, 2, length, 6), (integers(1, 6, 9), integers(2, 6, 3)))


@pytest.mark.parametrize(
    ("name", "mode", "devices"),
    [
        ("gather", "overlap", 1),
        ("all_reduce", "switch", 1),
        ("all_reduce", "overlap", 2),
        ("scatter", "overlap", 8),
    ],
)
def test_any_device_count(name, mode, devices):
    function = sharded(name, mesh_of(data=1, tensor=devices), **settings(mode))
    assert_exact(function, integers(0, 1, 8, 8), integers(1, 8, 8))


@pytest.mark.parametrize(
    ("mode", "axis", "axis_name"),
    [("barrier", 0, ["b", "a"]), ("overlap", -2, ("b", "a")), ("switch", 2, ("b", "a"))],
)
def test_any_leading_axis_and_a_tuple_of_mesh_axes(mode, axis, axis_name):
    rows, columns = P(*[None] * (axis % 4), tuple(axis_name)), P(None, tuple(axis_name))
    options = {"axis_name": axis_name, **settings(mode)}

    @jax.shard_map(mesh=mesh_of(a=2, b=2), in_specs=(rows, columns), out_specs=rows)
    def there_and_back(x, w):
        h = cais_jax.all_gather_matmul(x, w, gather_axis=axis, **options)
        h *= lax.broadcasted_iota(h.dtype, h.shape, axis % 4)
        return cais_jax.matmul_reduce_scatter(h, w.T, scatter_axis=axis, **options)

    x, w = integers(0, 4, 2, 4, 3), integers(1, 3, 4)
    places, dy = np.indices(x.shape)[axis % 4], integers(2, *x.shape)
    jax.tree.map(
        np.testing.assert_array_equal,
        value_and_cotangents(there_and_back, (x, w), dy),
        value_and_cotangents(lambda x, w: x @ w @ w.T * places, (x, w), dy),
    )


@pytest.mark.parametrize("mode", MODES)
def test_bfloat16_is_summed_in_float32(mode):
    # Device 0's term, 257, is no bfloat16, and a bfloat16 running sum would lose the ones.
    x = jnp.ones((1, 4, 8), jnp.bfloat16)
    w = jnp.array([256, 1, 1, 0, 1, 0, -256, 0], jnp.bfloat16)[:, None]
    y = jax.jit(sharded("scatter", mesh_of(data=1, tensor=4), **settings(mode)))(x, w)
    assert y.dtype == jnp.bfloat16
    np.testing.assert_array_equal(y.astype(np.float32), np.full((1, 4, 1), 3))


@pytest.mark.parametrize("mode", ["overlap", "switch"])
def test_partial_dtype_rounds_each_term_but_not_the_sum(mode):
    options = {"partial_dtype": jnp.bfloat16, "preferred_element_type": jnp.float32}
    x = jnp.ones((1, 4, 8), jnp.bfloat16)
    w = jnp.array([256, 1, 1, 0, 1, 0, 1, 0], jnp.bfloat16)[:, None]
    y = jax.jit(sharded("scatter", mesh_of(data=1, tensor=4), **settings(mode), **options))(x, w)
    assert y.dtype == jnp.float32
    np.testing.assert_array_equal(y, np.full((1, 4, 1), 259))


@pytest.mark.parametrize("name", OPERATORS)
def test_precision_reaches_every_matmul_and_gradients_keep_their_dtypes(name):
    function = sharded(name, mesh_of(data=1, tensor=2), precision="highest")
    x, w = jnp.ones((1, 2, 2), jnp.bfloat16), jnp.ones((2, 2), jnp.float32)
    traced = jax.make_jaxpr(jax.value_and_grad(lambda *a: function(*a).sum(), (0, 1)))(x, w)
    assert str(traced).count("dot_general") == str(traced).count("precision=(Precision.HIGHEST") > 2
    assert [a.dtype for a in traced.out_avals] == [jnp.float32, jnp.bfloat16, jnp.float32]


@pytest.mark.parametrize("mode", ["overlap", "switch"])
def test_integers_stay_integers(mode):
    x = np.full((1, 2, 2), 2**24 + 1, np.int32)
    function = sharded("all_reduce", mesh_of(data=1, tensor=2), **settings(mode))
    y = jax.jit(function)(x, np.ones((2, 1), np.int32))
    assert y.dtype == np.int32
    np.testing.assert_array_equal(y, np.full((1, 2, 1), 2**25 + 2))


@pytest.mark.parametrize("mode", ["overlap", "switch"])
def test_under_vmap_and_twice_differentiated(mode):
    function = sharded("gather", mesh_of(data=1, tensor=2), **settings(mode))

    def penalty(matmul, xs, w):
        dx = jax.grad(lambda xs: jnp.square(jax.vmap(matmul, (0, None))(xs, w)).sum())(xs)
        return (dx * xs).sum()

    xs, w = integers(0, 2, 1, 2, 3), integers(1, 3, 2)
    gradient = jax.jit(jax.grad(penalty, 2), static_argnums=0)
    np.testing.assert_array_equal(gradient(function, xs, w), gradient(jnp.matmul, xs, w))


def test_without_jit():
    x, w = integers(0, 1, 2, 3), integers(1, 3, 2)
    function = sharded("gather", mesh_of(data=1, tensor=2))
    np.testing.assert_array_equal(function(x, w), x @ w)


def test_a_frozen_weight_costs_no_gradient_and_leaves_none_stale():
    function = jax.jit(jax.checkpoint(sharded("gather", mesh_of(data=1, tensor=2))))
    x, ws = integers(0, 1, 2, 3), (integers(1, 3, 4), integers(2, 3, 2))

    def loss(x, trained):  # The frozen weight's product is unused too.
        return function(x, (ws[0], trained))[1].sum()

    gradient = jax.jit(jax.grad(loss, (0, 1)))
    dx, dw = gradient(x, ws[1])
    np.testing.assert_array_equal(dx, np.broadcast_to(ws[1].sum(1), x.shape))
    np.testing.assert_array_equal(dw, np.broadcast_to(x.sum((0, 1))[:, None], (3, 2)))
    text = gradient.lower(x, ws[1]).as_text()
    # With no whole gradient to hide behind, the terms go in turns.
    assert "all_to_all" not in text and not re.search(r"dot_general.*-> tensor<3x[23]xf32>", text)
    assert_exact(function, x, ws)


@pytest.mark.parametrize(
    ("x_shape", "w_shape", "options", "message"),
    [
        ((6, 2), (2, 2), {}, "length 6.* 4 devices.* pad it to 8"),
        ((4, 2), (3, 2), {}, r"make it \[2, F\]"),
        ((4, 2), (2, 2), {"mode": "fast"}, "unknown mode 'fast'; use 'auto', 'barrier', 'nvlink'"),
        ((4, 2), (2, 2), {"scatter_axis": -1}, "not a leading axis"),
        ((4, 2), (2, 2), {"scatter_axis": 2}, "not a leading axis"),
        ((4,), (4, 2), {}, r"make it \[rows, K\]"),
        ((4, 2), (2, 2), {"axis_name": "model"}, "use one of .*tensor"),
        ((4, 2), (2, 2), {"switch": cais_jax.Switch()}, "pass mode='switch' or switch=None"),
        ((4, 2), (2, 2), {"partial_dtype": jnp.int8}, "not a float"),
    ],
)
def test_errors_name_the_fix(x_shape, w_shape, options, message):
    options = {"axis_name": "tensor", "scatter_axis": 0, **options}
    function = jax.shard_map(
        lambda x, w: cais_jax.matmul_reduce_scatter(x, w, **options),
        mesh=mesh_of(tensor=4),
        in_specs=P(),
        out_specs=P("tensor"),
    )
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(function, np.ones(x_shape), np.ones(w_shape))


def squared(x):
    return cais_jax.matmul_all_reduce(x, x, axis_name="tensor")


@pytest.mark.parametrize("function", [squared, jax.vmap(squared, axis_name="tensor")])
def test_outside_shard_map(function):
    with pytest.raises(ValueError, match=r"use jax\.set_mesh, or call this inside jax\.shard_map"):
        function(np.ones((2, 2, 2)))


def test_an_operand_on_an_unmapped_explicit_axis():
    function = jax.shard_map(squared, in_specs=P(), out_specs=P(), axis_names={"tensor"})
    with jax.set_mesh(jax.make_mesh((2, 2), ("data", "tensor"), devices=jax.devices()[:4])):
        x = jnp.ones((2, 2), out_sharding=P("data"))
        with pytest.raises(ValueError, match=r"'data', which shard_map does not map; add it"):
            jax.eval_shape(function, x)
