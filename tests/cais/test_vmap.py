"""The matmuls under a `vmap` whose axis is sharded, with weights that all examples share."""

import functools

import cases
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P

import cais_jax

pytestmark = pytest.mark.every_jax


def mlp(x, w_up, w_down, **options):
    h = cais_jax.all_gather_matmul(x, w_up, axis_name="t", gather_axis=0, **options)
    return cais_jax.matmul_reduce_scatter(h, w_down, axis_name="t", scatter_axis=0, **options)


def in_shard_map(mode):
    specs = {"in_specs": (P("t"), P(None, "t"), P("t")), "out_specs": P("t")}
    return jax.shard_map(functools.partial(mlp, mode=mode), **specs)


def with_all_reduce(mode):
    def layer(x, w_up, w_down):
        return cais_jax.matmul_all_reduce(x @ w_up, w_down, axis_name="t", mode=mode)

    return jax.shard_map(layer, in_specs=(P(), P(None, "t"), P("t")), out_specs=P())


def on_global_arrays(mode):
    return functools.partial(mlp, mode=mode, leading_spec=P())


@pytest.mark.parametrize(
    ("build", "mode"),
    [
        (in_shard_map, "overlap"),
        (on_global_arrays, "overlap"),
        (in_shard_map, "barrier"),
        (with_all_reduce, "overlap"),
    ],
)
def test_gradients_of_the_batch_and_of_each_example(build, mode):
    normal = np.random.default_rng(0).standard_normal
    arrays = [normal(shape, np.float32) / 2 for shape in ((4, 8, 4), (4, 8), (8, 4))]

    def results(layer, **how):
        mapped = functools.partial(jax.vmap, in_axes=(0, None, None), **how)
        of_batch = jax.value_and_grad(lambda *x: jnp.sin(mapped(layer)(*x)).sum(), (0, 1, 2))
        # A plain sum's cotangent is the same for every example, so the vmap does not map it.
        of_each = mapped(jax.grad(lambda *x: layer(*x).sum(), (0, 1, 2)))
        return jax.device_get(
            jax.jit(lambda *x: (mapped(layer)(*x), of_batch(*x), of_each(*x)))(*arrays)
        )

    expected = results(lambda x, w_up, w_down: x @ w_up @ w_down)
    with jax.set_mesh(cases.mesh(data=2, t=2)):
        found = results(build(mode), spmd_axis_name="data")
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-5), found, expected)
