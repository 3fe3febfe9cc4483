"""A layout means nothing without its number of shards, so it is refused where no mesh tells it."""

from concurrent.futures import ThreadPoolExecutor

import cases
import jax
import numpy as np
import pytest
from jax import NamedSharding, P

from charm_jax import dot_product_attention, shift, to_layout, write_cache
from charm_jax.flax import attention_fn, rotary

X = cases.qkv(16, batch=1, heads=1, kv_heads=1)["query"]
each_function = pytest.mark.parametrize(
    "function",
    [
        lambda x, **how: dot_product_attention(x, x, x, is_causal=True, **how),
        lambda x, **how: attention_fn(rotary=rotary(), **how)(x, x, x),
        lambda x, **how: shift(x, -1, **how),
        lambda x, **how: write_cache(x, x[:, :1], 5, **how),
    ],
    ids=["attention", "flax", "shift", "write_cache"],
)


@each_function
@pytest.mark.parametrize("layout", ["zigzag", "striped", "snake"])
def test_a_mesh_that_only_jit_or_another_thread_knows_is_asked_for(function, layout):
    def call(x):
        return function(x, layout=layout)

    mesh = cases.mesh(seq=4)
    jitted = jax.jit(call, in_shardings=NamedSharding(mesh, P(None, "seq")))

    def in_a_thread():
        with jax.set_mesh(mesh), ThreadPoolExecutor(1) as loader:
            loader.submit(jax.jit(call), X).result()

    for attempt in (
        lambda: jitted(X),
        lambda: jitted.lower(jax.ShapeDtypeStruct(X.shape, X.dtype)),
        in_a_thread,
    ):
        with pytest.raises(ValueError, match=f'layout="{layout}" depends on .* pass mesh='):
            attempt()


@each_function
def test_one_shard_needs_no_mesh(function, monkeypatch):
    def program(**how):
        return jax.jit(lambda x: function(x, **how))(X)

    natural = program()
    np.testing.assert_array_equal(program(layout="zigzag", axis_name=()), natural)
    monkeypatch.setattr(jax, "device_count", lambda: 1)
    np.testing.assert_array_equal(program(layout="zigzag"), natural)


def test_a_loaders_thread_shifts_labels_once_it_is_given_the_mesh():
    tokens = np.arange(16)[None]
    how = {"fill": 16, "layout": "zigzag", "mesh": cases.mesh(seq=4)}
    with ThreadPoolExecutor(1) as loader:
        labels = loader.submit(shift, to_layout(tokens, "zigzag", 4), -1, **how).result()
    np.testing.assert_array_equal(labels, to_layout(tokens + 1, "zigzag", 4))
