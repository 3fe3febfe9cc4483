"""Shifts, writes into a cache and merges, against NumPy on arrays in natural order."""

import functools
import re

import cases
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import traffic
from jax import P

import charm_jax
from charm_jax import from_layout, merge_attention, shift, to_layout, write_cache
from charm_jax.layouts import LAYOUTS

SHARDS = 3
SPEC = P("data", "seq", "tensor")
# What a shard does depends on the layout, and how the shards are found on the kind of axes. The
# quick cases have each of both, and natural order, which has a path of its own, twice.
QUICK = {
    "contiguous auto",
    "contiguous explicit",
    "zigzag manual",
    "striped explicit",
    "snake auto",
}
everywhere = pytest.mark.parametrize(
    ("layout", "axes"),
    [
        pytest.param(x, y, marks=[] if f"{x} {y}" in QUICK else [pytest.mark.slow])
        for x in LAYOUTS
        for y in ("auto", "explicit", "manual")
    ],
)


def draw(*shape):
    return np.random.default_rng(sum(shape)).standard_normal(shape, np.float32)


def run(function, axes, arrays, specs, out_specs):
    """On a mesh that also shards batch and heads, with no collective but permutes and sums."""
    with jax.set_mesh(cases.mesh(axes == "explicit", data=2, seq=SHARDS, tensor=2)):
        if axes == "manual":
            function = jax.shard_map(function, in_specs=specs, out_specs=out_specs)
        arrays = jax.device_put(arrays, specs)
        program = jax.jit(function).lower(*arrays).compile()
        assert not re.search("all-gather|all-to-all", program.as_text())
        found = program(*arrays)
        for x in found if out_specs == SPEC else ():
            assert x.sharding.shard_shape(x.shape) == arrays[0].sharding.shard_shape(x.shape)
        return jax.device_get(found)


def shifted(x, by, fill, ids=None):
    source = np.arange(x.shape[1]) - by
    kept = source.clip(0, x.shape[1] - 1)
    found = (source == kept) & (True if ids is None else ids[:, kept] == ids)
    return np.where(found[..., None], x[:, kept], fill)


@everywhere
def test_shift_and_its_gradient(layout, axes):
    length = SHARDS * (512 if layout == "snake" else 8)
    x, ids = draw(2, length, 2), np.stack([np.arange(length) // 5, np.zeros(length, int)])

    def function(x, ids):
        labels, back = jax.vjp(lambda x: shift(x, -1, fill=7, segment_ids=ids, layout=layout), x)
        return labels, back(x)[0], shift(x, length // 2 + 1, layout=layout)

    arrays = tuple(to_layout(a, layout, SHARDS) for a in (x, ids))
    found = run(function, axes, arrays, (SPEC, P("data", "seq")), SPEC)
    expected = shifted(x, -1, 7, ids), shifted(x, 1, 0, ids), shifted(x, length // 2 + 1, 0)
    np.testing.assert_array_equal(from_layout(np.stack(found), layout, SHARDS, 2), expected)


@pytest.mark.parametrize(("layout", "shards", "tokens"), [("snake", 2, 768), ("zigzag", 5, 4)])
def test_shifts_of_any_distance(layout, shards, tokens):
    length = shards * tokens
    x, steps = draw(1, length, 1), [0, 2, -tokens // 2, tokens + 3, 1 - length, length, -(10**9)]

    @jax.jit
    @functools.partial(jax.vmap, axis_name="seq", out_axes=2)
    def function(x):
        return jnp.stack([shift(x, by, layout=layout) for by in steps])

    found = function(to_layout(x, layout, shards).reshape(shards, 1, tokens, 1))
    found = from_layout(np.reshape(found, (len(steps), 1, length, 1)), layout, shards, 2)
    np.testing.assert_array_equal(found, [shifted(x, by, 0) for by in steps])


@pytest.mark.parametrize(("layout", "most"), [("contiguous", 1), ("zigzag", 2), ("snake", 8)])
def test_a_shift_sends_only_the_edges_of_runs(layout, most):
    def function(x):
        return shift(x, 1, layout=layout, mesh=cases.mesh(seq=4))

    assert traffic.link_bytes(traffic.sends(function, draw(1, 4096)), 4).sum(1).max() == 4 * most


@everywhere
def test_writes_and_their_gradients(layout, axes):
    length = SHARDS * (512 if layout == "snake" else 8)
    cache, chunk, token = draw(2, length, 2), draw(2, 12, 2), draw(2, 1, 2)
    rows = np.int32([length // 2 + 1, length])  # The second is dropped.

    def function(cache, chunk, token, rows):
        def write(cache, chunk, token):
            cache = write_cache(cache, chunk, 5, layout=layout)
            return write_cache(cache, token, rows, layout=layout)

        written, back = jax.vjp(write, cache, chunk, token)
        return written, write_cache(cache, chunk, rows - 6, layout=layout), *back(cache)

    whole = P("data", None, "tensor")
    arrays = (*(to_layout(x, layout, SHARDS) for x in (cache, chunk)), token, rows)
    *found, d_token = run(
        function, axes, arrays, (SPEC, SPEC, whole, P("data")), (SPEC,) * 4 + (whole,)
    )
    written, late, d_cache, d_chunk = (from_layout(x, layout, SHARDS) for x in found)

    def both(base, chunk, token):
        base = base.copy()
        base[:, 5:17], base[0, rows[0]] = chunk, token
        return base

    np.testing.assert_array_equal(written, both(cache, chunk, token[0, 0]))
    np.testing.assert_array_equal(d_cache, both(cache, 0, 0))
    np.testing.assert_array_equal(d_chunk, both(cache, cache[:, 5:17], 0)[:, 5:17])
    np.testing.assert_array_equal(d_token[:, 0], [cache[0, rows[0]], [0, 0]])
    cache[0, rows[0] - 6 : rows[0] + 6], cache[1, -6:] = chunk[0], chunk[1, :6]
    np.testing.assert_array_equal(late, cache)


def test_a_striped_prompt_fills_a_layer_without_a_transfer():
    cache, prompt = np.zeros((2, 1, 16), np.float32), draw(1, 8)

    def function(cache, prompt):
        return write_cache(cache, prompt, 4, layer=1, layout="striped", mesh=cases.mesh(seq=4))

    arrays = cache, to_layout(prompt, "striped", 4)
    assert not traffic.sends(function, *arrays)
    found = from_layout(np.asarray(function(*arrays)), "striped", 4, 2)
    cache[1, :, 4:12] = prompt
    np.testing.assert_array_equal(found, cache)


@pytest.mark.parametrize("explicit", [False, True])
def test_natural_order_takes_any_length(explicit):
    x = draw(2, 7, 1)
    with jax.set_mesh(cases.mesh(explicit, data=2, seq=2)):
        placed = jax.device_put(x, P("data"))
        np.testing.assert_array_equal(shift(placed, 2), shifted(x, 2, 0))
        np.testing.assert_array_equal(write_cache(placed, x[:, :3], 4)[:, 4:], x[:, :3])


@pytest.mark.parametrize("explicit", [False, True])
def test_two_halves_of_the_keys_merge_into_one_call(explicit):
    """The first half hides from early queries, and both from the last."""

    def attend(query, key, value, *, query_seq_lengths, **how):
        how |= {"query_seq_lengths": query_seq_lengths}
        first, second = (
            charm_jax.dot_product_attention(query, key, value, mask=seen[None, None, None], **how)
            for seen in (np.arange(8) < 3, np.arange(8) >= 3)
        )
        return merge_attention(first, second)

    def in_layout(query, key, value, **how):
        return attend(query, key, value, mesh=cases.mesh(explicit, seq=2), **how)

    arguments = cases.qkv(8) | {"is_causal": True, "query_seq_lengths": np.int32([8, 6])}
    cases.check(arguments, 2, "zigzag", attend=in_layout, schedule="ring")


@pytest.mark.h100
@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_on_gpus_a_token_is_written_in_place_and_sends_nothing(kind):
    def write(cache, token, rows):
        return write_cache(cache, token, rows, layer=1, layout="snake")

    with charm_jax.compile_for("h100", data=2, seq=4, tensor=2, axis_types=kind):
        shapes = (
            jax.ShapeDtypeStruct((3, 4, 65536, 8, 128), jnp.bfloat16, sharding=P(None, *SPEC)),
            jax.ShapeDtypeStruct((4, 1, 8, 128), jnp.bfloat16, sharding=P("data", None, "tensor")),
            jax.ShapeDtypeStruct((4,), jnp.int32, sharding=P("data")),
        )
        program = jax.jit(write, donate_argnums=0).lower(*shapes).compile()
    assert program.memory_analysis().temp_size_in_bytes < 2**16
    assert not re.search("all-(gather|reduce|to-all)|collective-permute", program.as_text())


X = np.zeros((2, 8, 3), np.float32)


def test_a_traced_position_or_layer_of_64_bits_does_not_wrap_into_the_cache():
    @jax.jit
    def write(position, layer):
        return write_cache(X[None], X[:, :1] + 1, position, layer=layer)

    with jax.enable_x64():
        assert [write(*x).sum() for x in ((1, 0), (2**32 + 1, 0), (1, 2**32))] == [6, 0, 0]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: shift(X, 1.5), "by is 1.5; give a whole number"),
        (lambda: jax.jit(shift)(X, 1), "by is traced"),
        (lambda: shift(X, 1, axis=3), "axis 3 is outside shape"),
        (lambda: shift(X, 1, fill=[1, 2]), "fill is .* give one number"),
        (lambda: shift(X.astype(np.uint8), 1, fill=-100), "which uint8 can't hold"),
        (lambda: shift(X, 1, segment_ids=np.int32(X[0])), r"give integers of shape \(2, 8\)"),
        (lambda: shift(X, 1, layout="spiral"), "unknown layout"),
        (lambda: shift(X, 1, axis_name="seq"), "there is no mesh"),
        (lambda: shift(X, 1, mesh=cases.mesh(x=2)), "'seq' is not an axis of the mesh"),
        (lambda: shift(X, 1, layout="snake", mesh=cases.mesh(seq=3)), "pad to 12"),
        (lambda: write_cache(X, X[:, :2], 7), "position is 7, which leaves the cache; give 0 to 6"),
        (lambda: write_cache(X, X[:, :2], jnp.int32(7)), "position is 7, which leaves the cache"),
        (lambda: write_cache(X, X[:, :2], jnp.int32([0, -1])), "which leaves the cache"),
        (lambda: write_cache(X[None], X, 0, layer=jnp.int32(-1)), "layer is -1"),
        (lambda: jax.vjp(lambda at: write_cache(X, X, at), jnp.int32(1)), "position is 1"),
        (lambda: write_cache(np.int8(X), jnp.int32(X + 300), 0), "which int8 can't hold"),
        (lambda: write_cache(np.int32(X), np.int64(X + 2**32), 0), "the update holds 4294967296"),
        (lambda: shift(np.int64(X + 2**32), 1), "x holds 4294967296 to .* fit 32 bits"),
        (lambda: shift(np.uint8(X), 1, fill=jnp.int32(-100)), "which uint8 can't hold"),
        (lambda: write_cache(X, X[:, :2], [1, 2, 3]), "one integer, or 2 for the batch"),
        (lambda: write_cache(X, X[:1], 0), "make them differ only in the tokens' axis"),
        (lambda: write_cache(X[:, :4], X, 0), "use a longer cache"),
        (lambda: write_cache(X[None], X, 0, layer=1), "layer is 1"),
        (lambda: write_cache(X.astype(np.int8), X, 0), "quantise it"),
        (
            lambda: write_cache(X, X[:, :3], 0, layout="zigzag", mesh=cases.mesh(seq=2)),
            "the update's length 3 does not divide into 4 zigzag chunks",
        ),
        (
            lambda: jax.vmap(lambda x: write_cache(x, x[:, :1], 0), axis_name="seq")(
                np.stack([X, X])
            ),
            "pass replicated_update",
        ),
        (lambda: merge_attention(X, X), "a is no .* pair; pass return_residual=True"),
        (lambda: merge_attention((X, X), (X, X)), "give floats"),
        (lambda: merge_attention((X, X[..., 0]), (X[:1], X[:1, :, 0])), "of the same queries"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()
