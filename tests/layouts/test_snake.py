"""The snake layout: its order, its counts, the way there, and attention under it."""

import re

import cases
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P

from charm_jax import Topology, from_layout, layouts, positions, to_layout
from charm_jax.layouts.routes import routes


@pytest.mark.parametrize(
    ("tokens", "run"), [(8192, 128), (768, 128), (2000, 125), (260, 130), (514, 1), (200, 100)]
)
def test_rounds_of_runs_go_there_and_back(tokens, run):
    rounds = np.arange(3 * tokens).reshape(-1, 3, run)
    rounds[1::2] = rounds[1::2, ::-1]
    np.testing.assert_array_equal(positions(3 * tokens, "snake", 3), rounds.swapaxes(0, 1).ravel())


def test_zigzag_is_the_case_of_two_rounds():
    np.testing.assert_array_equal(positions(1024, "snake", 4), positions(1024, "zigzag", 4))
    with pytest.raises(ValueError, match="1028 does not divide into 8 snake chunks; pad to 1032"):
        positions(1028, "snake", 4)


@pytest.mark.parametrize("layout", layouts.LAYOUTS)
def test_held_before_counts_a_shards_tokens(layout):
    held, where = positions(3 * 520, layout, 3).reshape(3, -1), np.arange(-2, 3 * 520 + 3)
    found = layouts.tokens_before(layout, np.arange(3)[:, None], 3, 520, where)
    np.testing.assert_array_equal(found, [np.searchsorted(shard, where) for shard in held])


@pytest.mark.parametrize(("queries", "keys"), [(512, 512), (512, 768), (514, 520), (600, 4)])
@pytest.mark.parametrize(("left", "right"), [(None, 0), (300, 17), (-5, 700), (4, -9)])
def test_visible_pairs_equal_a_count(queries, keys, left, right):
    rows, columns = (positions(3 * n, "snake", 3) for n in (queries, keys))
    behind = rows[:, None] - columns
    seen = (behind <= (np.inf if left is None else left)) & (behind >= -right)
    found = layouts.visible_pairs("snake", 3, queries, keys, left, right)
    np.testing.assert_array_equal(found, seen.reshape(3, queries, 3, keys).sum((1, 3)))


def test_few_permutes_take_every_run_to_its_slot():
    spread = [(layouts.SpreadSnake("snake/2"), 6), (layouts.SpreadSnake("snake/4"), 8)]
    for layout, shards in [("snake", shards) for shards in range(1, 13)] + spread:
        for rounds in range(2, 54, 2):
            found = routes(layout, shards, rounds)
            assert len(found.counts) <= min(rounds, 3 * shards)
            leaving, arriving = found.lines()
            line = leaving + rounds * np.arange(shards)[:, None]
            sender = np.repeat(np.stack(found.senders, 1), found.counts, 1)
            order = positions(shards * rounds * 128, layout, shards)[::128] // 128
            wanted = np.take_along_axis(order.reshape(shards, rounds), arriving, 1)
            np.testing.assert_array_equal(np.take_along_axis(line, sender, 0), wanted)


@pytest.mark.parametrize(("explicit", "tokens"), [(False, 1280), (True, 520)])
def test_reordering_gathers_nothing_in_either_pass(explicit, tokens):
    x = np.arange(2 * 4 * tokens, dtype=np.float32).reshape(2, -1)
    order = positions(4 * tokens, "snake", 4)

    def both(x):
        there, back = jax.vjp(lambda x: to_layout(x, "snake", 4), x)
        return there, from_layout(there, "snake", 4), back(there)[0]

    with jax.set_mesh(cases.mesh(explicit, data=2, seq=4)):
        placed = jax.device_put(x, P("data", "seq"))
        program = jax.jit(both).lower(placed).compile()
        np.testing.assert_array_equal(jax.device_get(program(placed)), (x[:, order], x, x))
    assert not re.search("all-(gather|to-all|reduce)", program.as_text())


@pytest.mark.parametrize(
    ("layout", "schedule", "shards", "queries", "keys"),
    [
        ("snake", "charm", 2, 2 * 1024, 2 * 1024),  # Whole blocks, and their parts.
        ("snake", "auto", 2, 4, 2 * 520),  # Decoding.
        ("contiguous", "ring+rebalance=snake/2", 4, 4 * 519, 4 * 600),
    ],
)
def test_attention_over_many_rounds(layout, schedule, shards, queries, keys):
    documents = (np.arange(keys) > 150).astype(int)[None]
    arguments = cases.qkv(queries, keys, 1, 1, 1, 4, 4, jnp.float32) | {
        "is_causal": True,
        "query_offset": keys - queries,
        "segment_ids": (documents[:, keys - queries :], documents),
    }
    if layout == "contiguous":
        arguments["bias"] = np.random.default_rng(0).standard_normal((1, 1, 1, keys), np.float32)
    how = {"schedule": schedule, "topology": Topology(2)}
    cases.check(arguments, shards, layout, **cases.over(shards), **how)
