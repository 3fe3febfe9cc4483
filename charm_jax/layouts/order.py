"""Which position each slot of each shard holds.

Every layout cuts the sequence into equal runs, and deals them in rounds of one to each shard.
Zigzag and snake deal every odd round in reverse. A shard's positions therefore always ascend.
"""

import math
from typing import Any, Literal, get_args

import numpy as np

from charm_jax._base.checks import whole_number

Layout = Literal["contiguous", "zigzag", "striped", "snake"]
LAYOUTS: tuple[Layout, ...] = get_args(Layout)
SNAKE_RUN = 128  # A block of the kernels.


class Spread(str):
    """``"snake/8"``: snake in which consecutive runs go to different teams of 8 neighbours.

    A team that pools its tokens would otherwise hold runs 8 times as long. Only a call that
    rebalances is in this layout, and only within.
    """

    @property
    def team(self) -> int:
        return int(self.partition("/")[2])


def is_snake(layout: str) -> bool:
    return layout.startswith("snake")


def reverses(layout: str) -> bool:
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
    turn = slot // run
    return slot + (turn * (shards - 1) + _place(layout, shard, shards, turn)) * run


def held_before(layout: str, shard: Any, shards: int, tokens: int, position: Any) -> Any:
    """How many of a shard's tokens lie before a position: its slot, if the shard holds it."""
    run = run_length(layout, tokens)
    position = position.clip(0, shards * tokens)
    turn = position // (shards * run)
    ahead = position - (turn * shards + _place(layout, shard, shards, turn)) * run
    return turn * run + ahead.clip(0, run)


def holder_of(layout: str, shards: int, tokens: int, position: Any) -> Any:
    """The shard that holds a position."""
    turn, place = divmod(position // run_length(layout, tokens), shards)
    rank = _turned(layout, place, shards, turn)
    return _across(rank, shards // layout.team, shards) if isinstance(layout, Spread) else rank


def _place(layout: str, shard: Any, shards: int, turn: Any) -> Any:
    """Which of a round's runs a shard gets."""
    rank = _across(shard, layout.team, shards) if isinstance(layout, Spread) else shard
    return _turned(layout, rank, shards, turn)


def _turned(layout: str, rank: Any, shards: int, turn: Any) -> Any:
    return rank + (turn & 1) * (shards - 1 - 2 * rank) if reverses(layout) else rank


def _across(index: Any, width: int, count: int) -> Any:
    """The number of a cell of a table by columns, from that by rows."""
    return index % width * (count // width) + index // width


def check_layout(layout: str, length: int, shards: int, what: str = "length") -> None:
    if layout not in LAYOUTS and not isinstance(layout, Spread):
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


def halves_or_grows(tokens: int, shards: int) -> bool:
    """Whether contiguous shards of that length can become zigzag or snake ones. Odd ones first
    grow by a token, which each must be able to take from the next alone."""
    return tokens % 2 == 0 or tokens >= shards
