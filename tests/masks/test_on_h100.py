"""The masks of real models, compiled for 8 H100 at 256K tokens."""

import functools

import h100
import jax
import jax.numpy as jnp
import opaque_kernels
import pytest
import sass
from jax import P

from charm_jax import dot_product_attention, explain, masks

pytestmark = pytest.mark.h100


def neighbourhood(q, k):
    return (abs(q // 512 - k // 512) <= 6) & (abs(q % 512 - k % 512) <= 6)


MASKS = {
    "causal": lambda lengths, ids: masks.causal(),
    "prefix-LM": lambda lengths, ids: masks.prefix_lm(lengths),
    "image spans": lambda lengths, ids: masks.bidirectional_spans(ids),
    "sink tokens with a window": lambda lengths, ids: (
        masks.causal() & (masks.window(4096) | masks.key_ranges(0, 4))
    ),
    "a 2-D neighbourhood": lambda lengths, ids: masks.from_function(neighbourhood),
}


@functools.cache
def step(name, schedule="auto"):
    """The compiled gradient, its kernels and its schedule."""
    mesh = h100.mesh(1, 8)

    def array(shape, dtype, *spec):
        return jax.ShapeDtypeStruct(shape, dtype, sharding=jax.NamedSharding(mesh, P(*spec)))

    def loss(query, key, value, *data):
        mask = MASKS[name](*data)
        out = dot_product_attention(query, key, value, mask=mask, schedule=schedule, mesh=mesh)
        return jnp.square(out.astype(jnp.float32)).sum()

    query, key = (array((1, 2**18, heads, 128), jnp.bfloat16, None, "seq") for heads in (32, 8))
    data = array((1,), jnp.int32), array((1, 2**18), jnp.int32, None, "seq")
    gradient = jax.jit(jax.grad(loss, (0, 1, 2)))
    if name == "causal":  # Only its memory is read.
        return opaque_kernels.compile(gradient, query, key, key, *data), None, schedule
    (call,) = explain(gradient, query, key, key, *data)
    return *sass.compile(gradient.lower(query, key, key, *data)), call.schedule


@pytest.mark.parametrize("name", [name for name in MASKS if name != "causal"])
def test_it_stays_on_the_kernel_in_the_memory_of_causal_attention(name):
    compiled, kernels, schedule = step(name)
    causal, *_ = step("causal", schedule)
    print(
        f"{schedule}: {h100.memory(compiled) / 1e9:.2f} GB, causal {h100.memory(causal) / 1e9:.2f}"
    )
    assert {kernel.name for kernel in kernels} == {
        "charm_forward",
        "charm_query_key_value_gradient",
    }
    assert " while(" not in compiled.as_text()
    sass.assert_at_full_speed(kernels)
    assert h100.memory(compiled) <= 1.2 * h100.memory(causal)
