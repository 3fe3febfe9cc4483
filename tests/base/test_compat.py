import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl
from jax.sharding import PartitionSpec as P

from charm_jax._base.compat import varying_axes
from charm_jax._base.compat.unchecked import call_unchecked


def double(x):
    def kernel(x, y):
        y[...] = jnp.zeros(y.shape, y.dtype)
        y[0] = 2 * x[0]

    return pl.pallas_call(kernel, jax.ShapeDtypeStruct(x.shape, x.dtype), interpret=True)(x)


@pytest.mark.parametrize("manual", [{"a"}, {"a", "b"}])
@pytest.mark.every_jax
def test_an_interpreted_kernel_runs_under_check_vma_and_vmap(manual):
    def function(x):
        y = jax.vmap(lambda row: call_unchecked(double, row))(x)
        assert varying_axes(y) == {"a"}
        return y

    x = np.arange(12.0).reshape(4, 1, 3)
    with jax.set_mesh(jax.make_mesh((2, 2), ("a", "b"))):
        sharded = jax.shard_map(function, in_specs=P("a"), out_specs=P("a"), axis_names=manual)
        np.testing.assert_array_equal(jax.jit(sharded)(jax.device_put(x, P("a"))), 2 * x)
