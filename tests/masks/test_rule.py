"""A mask's three answers, against the pairs themselves."""

import copy
import os
import pickle

import drawn_masks
import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from charm_jax import masks, positions
from charm_jax.layouts import LAYOUTS
from charm_jax.masks.mask import broadcast_to_call, inputs_of
from charm_jax.masks.static_mask import StaticMask, static_masks

DRAWS = int(os.environ.get("CHARM_DRAWS", "2"))
CONSTANTS = st.sampled_from([-(2**31), -70_000, -3, -1, 0, 1, 2, 5, 16, 46_341, 2**30, 2**31 - 1])
UNARY = [jnp.negative, jnp.abs, jnp.square, jnp.sign, jnp.invert]
BINARY = [jnp.add, jnp.subtract, jnp.multiply, jnp.minimum, jnp.maximum, jnp.bitwise_xor]
BY_CONSTANT = [jnp.floor_divide, jnp.remainder, jnp.fmod, jax.lax.div, jnp.right_shift]
COMPARISONS = [jnp.less, jnp.less_equal, jnp.greater, jnp.greater_equal, jnp.equal, jnp.not_equal]
LOGIC = [jnp.logical_and, jnp.logical_or, jnp.logical_xor, lambda a, b: ~a & b]


def applied(operations, *arguments):
    def apply(operation, *parts):
        return lambda *tokens: operation(*(part(*tokens) for part in parts))

    return st.builds(apply, st.sampled_from(operations), *arguments)


def floating(a, b):
    return 0.5 * a.astype(jnp.float32) - abs(b.astype(jnp.float32)) < 3


constants = CONSTANTS.map(lambda value: lambda *_: np.int32(value))
leaves = st.sampled_from([lambda *x, i=i: x[i] for i in range(4)] + [lambda q, k, *_: q - k] * 4)
numbers = st.recursive(
    leaves,
    lambda inner: (
        applied(UNARY, inner)
        | applied(BINARY, inner, inner | constants)
        | applied(BY_CONSTANT, inner, constants)
        | applied([jnp.where], applied(COMPARISONS, inner, constants), inner, inner)
    ),
    max_leaves=4,
)
functions = st.recursive(
    applied([*COMPARISONS, floating], numbers, numbers | constants),
    lambda inner: applied(LOGIC, inner, inner),
    max_leaves=3,
)


def blocks(seen, size):
    """Whether some, and every, pair of each block of `[..., T, S]` is visible."""
    cut = seen.reshape(len(seen), -1, size, seen.shape[-1] // size, size)
    return cut.any((2, 4)), cut.all((2, 4))


@settings(max_examples=30 * DRAWS, deadline=None, derandomize=True, database=None)
@given(functions, st.sampled_from(LAYOUTS), st.sampled_from([0, -7, 46_330, 2**30]), st.randoms())
def test_no_block_or_tile_with_a_visible_pair_is_skipped(function, layout, offset, random):
    rng = np.random.default_rng(random.getrandbits(32))
    where = positions(24, layout, 3)
    rows, columns = where[None] + np.int32(offset), where[None]
    data = np.sort(rng.integers(-4, 5, (2, 1, 24), np.int32))
    valid = rng.random((2, 1, 24)) < 0.9
    tokens = rows[:, :, None], columns[:, None], data[0][:, :, None], data[1][:, None]

    mask = masks.from_function(function, *data)
    inputs = inputs_of(mask, rows, columns)._replace(query_data=(data[0],), key_data=(data[1],))

    @jax.jit
    def answers(tokens, traced):
        blocks = mask.rule.token_values(inputs, valid).classify(4, 4)
        return function(*jnp.broadcast_arrays(*tokens)), mask.rule.visible(traced), *blocks

    seen, visible, some, every = jax.device_get(answers(tokens, inputs))
    has_pair, is_full = blocks(seen & valid[0][:, :, None] & valid[1][:, None], 4)
    assert (some >= has_pair).all() and (every <= is_full).all()
    np.testing.assert_array_equal(np.broadcast_to(visible[:, 0], seen.shape), seen)

    safe, _ = static_masks(mask.rule, offset)
    share = safe.visible_fraction(*[where.reshape(3, 8)] * 2)
    assert (share >= seen.reshape(3, 8, 3, 8).mean((1, 3))).all()


def test_each_kind_is_its_dense_array_and_is_classified_safely():
    rng = np.random.default_rng(0)
    where = drawn_masks.natural(2, 64, 64)
    kinds = drawn_masks.every_kind(rng, *where)

    def answers(mask, where):
        inputs = inputs_of(broadcast_to_call(mask, 2, 64, 64), *where)
        return mask.to_array(64), *mask.rule.token_values(inputs).classify(4, 4)

    every_answer = jax.jit(lambda all, where: {name: answers(all[name], where) for name in all})
    found = jax.device_get(every_answer({name: x.mask for name, x in kinds.items()}, where))
    for name, (mask, dense) in kinds.items():
        array, some, every = found[name]
        assert (array == dense).all(), name
        has_pair, is_full = blocks(dense[:, 0], 4)
        assert (some >= has_pair).all() and (every <= is_full).all(), name
        share = static_masks(mask.rule, 0)[0].visible_fraction(*[np.arange(64).reshape(4, 16)] * 2)
        assert ((share > 0) >= blocks(dense[:, 0], 16)[0]).all(), name


def test_the_usual_masks_skip_every_empty_block():
    where = np.arange(4096, dtype=np.int32)[None]
    images = (where // 400 + 1) * (where % 400 < 256)
    for mask in (
        masks.prefix_lm(np.array([700])),
        masks.bidirectional_spans(images),
        masks.causal() & (masks.window(500) | masks.key_ranges(0, 4)),
        masks.causal() & masks.chunks(1000),
        masks.from_function(
            lambda q, k: (abs(q // 512 - k // 512) < 2) & (abs(q % 512 - k % 512) < 9)
        ),
    ):

        @jax.jit
        def some_twice(mask):
            inputs = inputs_of(broadcast_to_call(mask, 1, 4096, 4096), where, where)
            some, _ = mask.rule.token_values(inputs).classify(128, 128)
            return some, blocks(mask.to_array(4096)[:, 0], 128)[0]

        np.testing.assert_array_equal(*some_twice(mask))


def test_a_chunk_before_position_zero_is_whole():
    rows = np.arange(-6, 2, dtype=np.int32)[None]
    seen = jax.jit(masks.chunks(4).rule.visible)(inputs_of(masks.chunks(4), rows, rows))
    np.testing.assert_array_equal(seen[0, 0], rows // 4 == rows.T // 4)


def test_plans_see_a_window_as_two_numbers_and_guess_past_what_is_traced():
    lengths = np.array([5])
    banded = masks.window(9, 2) & masks.causal() & masks.segments(np.zeros((1, 8), int))
    assert static_masks(banded.rule, 3) == (StaticMask(6, 3), StaticMask(6, 3))
    assert static_masks(banded.rule, None) == (StaticMask(), StaticMask())
    assert static_masks(masks.prefix_lm(lengths).rule, 0) == (StaticMask(), StaticMask(right=0))
    assert static_masks(masks.window(lengths).rule, 0) == (StaticMask(right=0), StaticMask(right=0))


def test_a_copy_is_the_same_mask():
    mask = masks.causal() & masks.chunks(4)
    assert copy.deepcopy(mask).rule == pickle.loads(pickle.dumps(mask)).rule == mask.rule
