"""No schedule leaves XLA a chain that it fuses into one kernel, which takes minutes to compile."""

import h100
import hlo
import jax
import jax.numpy as jnp
import opaque_kernels
import pytest
from jax import P

import charm_jax
from charm_jax import schedules

pytestmark = pytest.mark.h100
# Centering the keys takes 135. Merging 8 slices into place, in one chain, would take 178.
MOST_INSTRUCTIONS = 160


def assert_fusions_are_small(function, *arguments):
    compiled = opaque_kernels.compile(jax.jit(function), *arguments)
    print(len(hlo.largest_fusion(compiled)), "instructions")
    assert len(hlo.largest_fusion(compiled)) <= MOST_INSTRUCTIONS


def array(mesh, shape, dtype, *spec):
    return jax.ShapeDtypeStruct(shape, dtype, sharding=jax.NamedSharding(mesh, P(*spec)))


@pytest.mark.parametrize("schedule", [*schedules.NAMED, "auto"])
def test_with_a_reduction_after_each_pass(schedule):
    mesh = h100.mesh(2, 4)

    def loss(x):
        return charm_jax.dot_product_attention(x, x, x, mesh=mesh, schedule=schedule).sum()

    def step(x):
        value, gradient = jax.value_and_grad(loss)(x)
        return value, jnp.square(gradient).sum()

    x = array(mesh, (1, 8 * 2048, 8, 128), jnp.bfloat16, None, "seq")
    assert_fusions_are_small(step, x)


def test_the_gradient_of_a_dense_bias():
    mesh = h100.mesh(1, 4)

    def loss(bias, x):
        return charm_jax.dot_product_attention(
            x, x, x, bias, mesh=mesh, schedule="all_to_all", implementation="xla"
        ).sum()

    x = array(mesh, (1, 256, 4, 64), jnp.bfloat16, None, "seq")
    bias = array(mesh, (1, 4, 256, 256), jnp.float32, None, None, "seq")
    assert_fusions_are_small(lambda *x: jax.grad(loss)(*x).sum(), bias, x)
