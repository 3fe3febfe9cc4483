"""The XLA kernel on tiles of many blocks."""

import cases
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from charm_jax import dot_product_attention, positions
from charm_jax.kernels import blocks, xla_block
from charm_jax.kernels.interface import Rules, Tile, Tokens
from charm_jax.kernels.xla import XlaKernel

SMALL = XlaKernel(largest_block=8, smallest_block=4)
RNG = np.random.default_rng(3)


@pytest.mark.parametrize(
    "features",
    [
        {},
        {"is_causal": True, "bias": RNG.standard_normal((1, 4, 29, 35)).astype(np.float32)},
        {"mask": RNG.random((2, 1, 29, 35)) < 0.5, "bias": np.float32(RNG.random((2, 1, 1, 35)))},
        {
            "local_window_size": (17, 9),
            "segment_ids": tuple(np.sort(RNG.integers(0, 2, (2, n))) for n in (29, 35)),
            "key_value_seq_lengths": np.array([35, 20]),
            "query_offset": np.array([0, 3]),
            "alibi_slopes": np.float32([0.1, 0.2, 0.3, 0.4]),
            "sinks": np.float32([0, 1, 2, 3]),
            "logits_soft_cap": 2.0,
        },
    ],
)
def test_ragged_blocks(features):
    dropout = {"dropout_rate": 0.2, "dropout_rng": jax.random.key(0)} if "sinks" in features else {}
    cases.check(cases.qkv(29, 35, value_size=5) | features, implementation=SMALL, **dropout)


def test_whole_blocks_under_a_plan():
    arguments = cases.qkv(64) | {"is_causal": True}
    cases.check(arguments, 2, "zigzag", mesh=cases.mesh(seq=2), implementation=SMALL)


def test_empty_blocks_are_skipped_and_full_ones_not_masked(monkeypatch):
    visits, forward = [], xla_block.forward

    def counted(tile, rules, masked):
        jax.debug.callback(lambda _: visits.append(masked), tile.query)
        return forward(tile, rules, masked)

    monkeypatch.setattr(xla_block, "forward", counted)
    tokens = Tokens(jnp.asarray(positions(32, "zigzag", 1))[None])
    XlaKernel(8, 5).forward(
        Tile(*cases.qkv(32).values(), tokens, tokens), Rules(1.0, right=0), None
    )
    jax.effects_barrier()
    assert sorted(visits) == [False] * 6 + [True] * 4


@pytest.mark.parametrize("seed", range(3))
def test_blocks_are_classified_on_the_safe_side(seed):
    rng = np.random.default_rng(seed)

    def tokens():
        order = np.arange(32).reshape(8, 4)[rng.permutation(8)].reshape(1, 32)
        return Tokens(order, np.sort(rng.integers(0, 2, (2, 32))), np.arange(32) < [[32], [18]])

    sides, rules = (tokens(), tokens()), Rules(1.0, left=20, right=6)
    seen = np.asarray(blocks.visible(*sides, rules)).reshape(2, 8, 4, 8, 4)
    some, every = map(np.asarray, blocks.classify(*sides, rules, 4, 4))
    assert (some >= seen.any((2, 4))).all() and (every <= seen.all((2, 4))).all()
    assert every.any() and not some.all()


def test_no_whole_score_matrix_is_formed():
    x = jax.ShapeDtypeStruct((1, 8192, 1, 16), jnp.float32)
    gradient = jax.grad(lambda x: dot_product_attention(x, x, x, is_causal=True).sum())
    memory = jax.jit(gradient).lower(x).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 8192 * 8192 * 4 / 16
