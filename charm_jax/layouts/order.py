"""Which position of the sequence each slot of each shard holds.

A *position* is a token's index in natural order, and a *slot* is its index in a shard. Every layout
cuts the sequence into equal *runs* of consecutive positions, and hands them out in *rounds* of one
run to each shard. Zigzag and snake hand out every odd round in reverse. With two shards:

    contiguous   [0 1 2 3] [4 5 6 7]   one round
    zigzag       [0 1 6 7] [2 3 4 5]   two rounds
    striped      [0 2 4 6] [1 3 5 7]   runs of one token
    snake        as zigzag, but in as many rounds as give runs of about 128 tokens

In each of them a shard's positions ascend. In this file ``tokens`` is the length of one shard.
"""

import math
from typing import Any, Literal, get_args

import numpy as np

from charm_jax._base.checks import whole_number

Layout = Literal["contiguous", "zigzag", "striped", "snake"]
LAYOUTS: tuple[Layout, ...] = get_args(Layout)
SNAKE_RUN = 128  # The length of run that snake aims for: one block of the kernels.


class SpreadSnake(str):
    """A layout named like ``"snake/8"``: snake, but consecutive runs go to different teams of 8
    neighbouring devices.

    Under Ulysses a team pools its tokens, and with plain snake would hold runs 8 times as long.
    This layout exists only inside a call that rebalances.
    """

    @property
    def team(self) -> int:
        return int(self.partition("/")[2])


def is_snake(layout: str) -> bool:
    return layout.startswith("snake")


def reverses(layout: str) -> bool:
    """Whether the layout hands out odd rounds in reverse."""
    return layout == "zigzag" or is_snake(layout)


def run_length(layout: str, tokens: int) -> int:
    """How many consecutive positions come together in a shard of ``tokens`` tokens."""
    if is_snake(layout) and tokens > 2 * SNAKE_RUN:
        divisors = (run for run in range(2 * SNAKE_RUN - 1, 0, -1) if tokens // 2 % run == 0)
        return min(divisors, key=lambda run: abs(run - SNAKE_RUN))
    return 1 if layout == "striped" else max(tokens // 2 if reverses(layout) else tokens, 1)


def position_at(layout: str, shard: Any, shards: int, tokens: int, slot: Any) -> Any:
    """The position in a shard's slot. ``shard`` and ``slot`` may be arrays, or traced."""
    if layout == "contiguous":
        return shard * tokens + slot
    run = run_length(layout, tokens)
    round_index = slot // run
    return (
        slot
        + (round_index * (shards - 1) + _place_in_round(layout, shard, shards, round_index)) * run
    )


def tokens_before(layout: str, shard: Any, shards: int, tokens: int, position: Any) -> Any:
    """How many of a shard's tokens lie before a position. If the shard holds that position, this is
    its slot."""
    run = run_length(layout, tokens)
    position = position.clip(0, shards * tokens)
    round_index = position // (shards * run)
    ahead = (
        position
        - (round_index * shards + _place_in_round(layout, shard, shards, round_index)) * run
    )
    return round_index * run + ahead.clip(0, run)


def holder_of(layout: str, shards: int, tokens: int, position: Any) -> Any:
    """The shard that holds a position."""
    round_index, place = divmod(position // run_length(layout, tokens), shards)
    rank = _reversed_if_odd(layout, place, shards, round_index)
    return (
        _transposed(rank, shards // layout.team, shards)
        if isinstance(layout, SpreadSnake)
        else rank
    )


def _place_in_round(layout: str, shard: Any, shards: int, round_index: Any) -> Any:
    """Which of a round's runs a shard gets."""
    rank = _transposed(shard, layout.team, shards) if isinstance(layout, SpreadSnake) else shard
    return _reversed_if_odd(layout, rank, shards, round_index)


def _reversed_if_odd(layout: str, rank: Any, shards: int, round_index: Any) -> Any:
    return rank + (round_index & 1) * (shards - 1 - 2 * rank) if reverses(layout) else rank


def _transposed(index: Any, width: int, count: int) -> Any:
    """Where a cell comes when a table is read by columns, given its ``index`` by rows. The table
    has ``count`` cells, ``width`` in a row."""
    return index % width * (count // width) + index // width


def check_layout(layout: str, length: int, shards: int, what: str = "length") -> None:
    """Raises unless the layout exists and can split ``length`` tokens among the shards."""
    if layout not in LAYOUTS and not isinstance(layout, SpreadSnake):
        raise ValueError(f"unknown layout {layout!r}; use one of {', '.join(LAYOUTS)}")
    whole_number("shards", shards)
    chunks = 1 if layout == "contiguous" else shards * (2 if reverses(layout) else 1)
    if length % chunks:
        raise ValueError(
            f"{what} {length} does not divide into {chunks} {layout} chunks;"
            f' pad to {math.ceil(length / chunks) * chunks} or use layout="contiguous"'
        )


def positions(length: int, layout: str, shards: int) -> np.ndarray:
    """The natural position of the token in each slot, as int32 ``[length]``."""
    check_layout(layout, whole_number("length", length, least=0, most=2**31), shards)
    if layout == "contiguous":
        return np.arange(length, dtype=np.int32)
    tokens = length // shards
    found = position_at(layout, np.arange(shards)[:, None], shards, tokens, np.arange(tokens))
    return found.astype(np.int32).ravel()


def can_rebalance(tokens: int, shards: int) -> bool:
    """Whether contiguous shards of that length can be reordered to zigzag or snake.

    Those layouts need an even length. Odd shards are first lengthened by a token, which moves up to
    ``shards - 1`` tokens from a shard to the one before. They must all come from that one
    neighbour.
    """
    return tokens % 2 == 0 or tokens >= shards
