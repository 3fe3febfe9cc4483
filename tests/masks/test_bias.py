"""A bias from a function."""

import cases
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from drawn_masks import Relative, natural

from charm_jax import dot_product_attention, masks, reference
from charm_jax.kernels.xla import XlaKernel

TABLE = np.random.default_rng(0).standard_normal((4, 9)).astype(np.float32)


@pytest.mark.parametrize("explicit", [False, True])
def test_heads_are_global_however_they_are_sharded_or_dealt(explicit):
    mesh = cases.mesh(explicit, tensor=2, seq=2)
    how = {"head_axis_name": "tensor", "schedule": "all_to_all", "implementation": XlaKernel(4, 4)}
    arguments = cases.qkv(12, batch=1, kv_heads=4) | {"bias": Relative(TABLE), "is_causal": True}
    cases.check(arguments, 2, "zigzag", mesh=mesh, **how)


def test_a_small_network_with_custom_derivatives_gets_its_gradients():
    arrays, rng = cases.qkv(8), np.random.default_rng(0)
    weights = [rng.standard_normal(shape, np.float32) for shape in ((3,), (4, 3), ())]

    def added(weights, head, q, k):
        hidden = jax.nn.relu(weights[0] * jnp.log1p(abs(q - k))[..., None] - 0.3)
        return (hidden * weights[1][head]).sum(-1) * jax.lax.stop_gradient(weights[2]) + weights[2]

    def loss(weights, dense):
        if dense:
            bias = added(weights, *np.meshgrid(*map(np.arange, (4, 8, 8)), indexing="ij"))
        else:
            bias = masks.bias_from_function(lambda *x: added(weights, *x))
        out, residual = dot_product_attention(**arrays, bias=bias, return_residual=True)
        return (out**2).sum() + residual.sum()

    with jax.set_mesh(cases.mesh(explicit=True, seq=2)):
        found = jax.jit(jax.grad(loss), static_argnums=1)(weights, False)
    expected = jax.jit(jax.grad(loss), static_argnums=1)(weights, True)
    for x, y in zip(found, expected, strict=True):
        assert reference.error(x, np.asarray(y)) < 1e-5


@pytest.mark.parametrize(
    ("shards", "how"),
    [
        (4, {"schedule": "all_gather"}),
        (3, {"schedule": "all_gather+rebalance"}),
        (1, {"implementation": XlaKernel(5, 5, skips=True), "query_offset": np.int32([5, 5])}),
        (1, {"key_value_seq_lengths": np.int32([4, 6]), "query_seq_lengths": np.int32([6, 0])}),
    ],
    ids=["shards' padding", "rebalancing's", "blocks'", "the caller's"],
)
def test_a_function_is_not_differentiated_at_padding(shards, how):
    """The table has an entry for each real query and key, and `take` gives NaN past them."""
    arrays, real = cases.qkv(9), int(how.get("query_seq_lengths", [9])[0])
    first = int(how.get("query_offset", [0])[0])
    weights = TABLE[:, 0], TABLE[1, :real]

    def added(weights, head, q, k):
        gain, table = weights
        return gain[head] * jnp.take(table, abs(q - first - k)) * jnp.log1p(q - first)

    def dense(weights):
        head, q, k = np.ogrid[:4, :9, :9]
        return added(weights, head, q.clip(max=real - 1) + first, k.clip(max=real - 1))[None]

    def loss(weights):
        bias = masks.bias_from_function(lambda *x: added(weights, *x))
        out = dot_product_attention(**arrays, bias=bias, mesh=cases.mesh(seq=shards), **how)
        return (out * arrays["query"]).sum()

    lengths = {name: x for name, x in how.items() if name.endswith("lengths")}
    bias, pull_back = jax.vjp(jax.jit(dense), weights)
    plain = reference.attention(**arrays, d_out=arrays["query"], bias=np.asarray(bias), **lengths)
    (gradients,) = pull_back(plain["bias"].astype(np.float32))
    for found, expected in zip(jax.jit(jax.grad(loss))(weights), gradients, strict=True):
        assert reference.error(found, np.asarray(expected)) < 1e-5


def test_a_bfloat16_table_is_summed_in_float32():
    table = TABLE[:, :3].astype(jnp.bfloat16)
    found, expected = cases.run(cases.qkv(256, batch=1) | {"bias": Relative(table)})
    assert found["bias"].dtype == jnp.bfloat16
    assert reference.error(found["bias"], expected["bias"]) < 2**-8


def test_a_huge_bias_on_a_whole_row_keeps_its_gradients():
    x = jnp.zeros((1, 8, 1, 4), jnp.bfloat16)
    bias = masks.bias_from_function(lambda head, q, k: -1e9)
    d_value = jax.grad(lambda v: dot_product_attention(x, x, v, bias).astype(float).sum())
    np.testing.assert_array_equal(jax.jit(d_value)(x), 1)


def test_no_array_of_all_the_pairs_is_made():
    def loss(x, table):
        return dot_product_attention(x, x, x, Relative.function(table)).sum()

    x = jax.ShapeDtypeStruct((1, 2**14, 4, 16), jnp.float32)
    compiled = jax.jit(jax.grad(loss, (0, 1))).lower(x, TABLE).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 2**28 // 2  # of 2^32 for the scores


def test_second_derivatives_on_a_mesh():
    query, key, value = cases.qkv(8).values()
    kept = jnp.arange(8) % 3 > 0
    index = Relative(TABLE).index(*natural(1, 8, 8))

    def ours(query, table):
        mask = masks.from_function(lambda q, k: kept[k])
        return dot_product_attention(
            query, key, value, Relative.function(table), mask, mesh=cases.mesh(seq=2)
        )

    def theirs(query, table):
        return jax.nn.dot_product_attention(query, key, value, table[index], kept[None, None, None])

    def curvature(attend):
        gradient = jax.grad(lambda *x: (attend(*x) ** 2).sum(), (0, 1))
        return jax.jit(lambda *x: jax.jvp(gradient, x, x)[1])(query, TABLE)

    for found, expected in zip(curvature(ours), curvature(theirs), strict=True):
        assert reference.error(found, np.asarray(expected)) < 1e-5
