"""Every entry point under JAX's checking modes and on empty arrays, forward and backward."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cais.helpers import MODES, integers, mesh_of, settings, value_and_cotangents
from jax.sharding import PartitionSpec as P

import cais_jax
from charm_jax._base.compat import JAX_VERSION

ROWS, COLUMNS, WEIGHT_COLUMNS = P(None, "t"), P(None, None, "t"), P(None, "t")


def layer(mode, check_vma=True, tiles=None, **options):
    """All four matmuls on ``x [B, T, K]``, ``up [K, F]``, ``down [F, K]`` and ``vector [K]``."""
    options = {"axis_name": "t", **settings(mode), **options}

    @jax.shard_map(
        mesh=mesh_of(t=2),
        in_specs=(ROWS, COLUMNS, ROWS, WEIGHT_COLUMNS, P("t"), P(), P("t")),
        out_specs=((COLUMNS,) * 2, (ROWS,) * 2, P(), (COLUMNS, ROWS)),
        check_vma=check_vma,
    )
    def function(x, h, stream, up, down, vector, bias):
        vectors = {"scale": vector, "offset": vector, "bias_in": vector, "bias_out": bias}
        return (
            cais_jax.all_gather_matmul(x, (up, up), gather_axis=1, **options),
            cais_jax.matmul_reduce_scatter(h, (down, down), scatter_axis=1, **options),
            cais_jax.matmul_all_reduce(h, down, **options),
            cais_jax.matmul_norm_matmul(
                h, down, stream, up, scatter_axis=1, tiles=tiles, **vectors, **options
            ),
        )

    return function


def plain_layer(x, h, stream, up, down, vector, bias):
    stream = stream + h @ down + vector
    normed = jax.nn.standardize(stream, algorithm="stable") * vector + vector
    return (x @ up,) * 2, (h @ down,) * 2, h @ down, (normed @ up + bias, stream)


def operands(b=2, t=4, k=6, f=4):
    shapes = [(b, t, k), (b, t, f), (b, t, k), (k, f), (f, k), (k,), (f,)]
    return [integers(seed, *shape) for seed, shape in enumerate(shapes)]


def both_passes(function, *arguments):
    value, pull_back = jax.vjp(function, *arguments)
    return value, pull_back(value)


def assert_lowers_in_checking_modes(function, arguments):
    def types(tree):
        return [(leaf.shape, leaf.dtype) for leaf in jax.tree.leaves(tree)]

    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        lowered = jax.jit(lambda *a: both_passes(function, *a)).lower(*arguments)
    assert types(lowered.out_info) == types((jax.eval_shape(function, *arguments), arguments))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    ("wide", "options"),
    [
        ((), {"partial_dtype": jnp.bfloat16}),
        ((2, 5, 6), {"preferred_element_type": jnp.float32, "check_vma": False}),
    ],
    ids=["all bfloat16", "float32 stream, vectors and results"],
)
def test_matmuls_in_checking_modes(mode, wide, options):
    arguments = [a if i in wide else a.astype(jnp.bfloat16) for i, a in enumerate(operands())]
    assert_lowers_in_checking_modes(layer(mode, **options), arguments)


@jax.shard_map(mesh=mesh_of(t=2), in_specs=ROWS, out_specs=ROWS)
def there_and_back(x):
    return cais_jax.red_cais(cais_jax.ld_cais(x, axis_name="t", axis=1), axis_name="t", axis=1)


def test_instructions_in_checking_modes():
    assert_lowers_in_checking_modes(there_and_back, [np.ones((2, 4), jnp.bfloat16)])


@functools.cache
def plain_on_empty_arrays(empty):
    arguments = operands(**{empty: 0})
    shapes = jax.eval_shape(plain_layer, *arguments)
    cotangent = jax.tree.map(lambda y: integers(9, *y.shape), shapes)
    return arguments, cotangent, value_and_cotangents(plain_layer, arguments, cotangent)


@pytest.mark.skipif(
    JAX_VERSION[:2] == (0, 11),
    reason="jax 0.11 can crash on empty arrays in shard_map, with plain matmuls too",
)
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("empty", ["b", "t", "k", pytest.param("f", marks=pytest.mark.slow)])
def test_matmuls_of_empty_arrays(mode, empty):
    arguments, cotangent, expected = plain_on_empty_arrays(empty)
    function = layer(mode, check_vma=empty != "t", tiles=1 if mode == "barrier" else 2)
    jax.tree.map(
        lambda ours, theirs: np.testing.assert_allclose(ours, theirs, 1e-5, 2e-5, strict=True),
        value_and_cotangents(function, arguments, cotangent),
        expected,
    )


@pytest.mark.parametrize("shape", [(0, 4), (2, 0)])
def test_instructions_on_empty_arrays(shape):
    x = np.ones(shape, np.float32)
    y, (dx,) = value_and_cotangents(there_and_back, [x], x)
    assert y.shape == dx.shape == shape
