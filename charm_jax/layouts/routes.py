"""The ``ppermute``s that turn contiguous shards into zigzag or snake ones. Each run of tokens is
sent at most once, straight to its new shard."""

import functools
import math
from collections import Counter
from typing import NamedTuple

import numpy as np

from charm_jax.layouts.order import holder_of
from charm_jax.plans.plan import invert


class Routes(NamedTuple):
    """A change of layout, as a few permutes. Each shard puts its runs in a sending order (see
    `lines`), and permute i carries the next ``counts[i]`` of them."""

    layout: str
    senders: list[np.ndarray]  # For each permute, whom each shard receives from.
    counts: list[int]

    def lines(self) -> tuple[np.ndarray, np.ndarray]:
        """Two tables, ``[shards, rounds]``, of the run at each place of the sending order. The
        first has its index in the contiguous shard that sends it, and the second its index in the
        shard that receives it."""
        sender = np.repeat(np.stack(self.senders, 1), self.counts, 1)
        shards, rounds = sender.shape
        receiver = np.argsort(sender, 0)
        bound_for = _owner(self.layout, np.arange(shards * rounds), shards).reshape(shards, rounds)
        # The runs from one shard to another keep their order, and a shard's runs ascend.
        leaving = np.take_along_axis(np.argsort(bound_for, 1, kind="stable"), _ranks(receiver), 1)
        return leaving, _ranks(sender)


@functools.lru_cache(maxsize=8)
def routes(layout: str, shards: int, rounds: int) -> Routes:
    """The permutes for shards of ``rounds`` runs each. There are fewer than ``3 * shards`` of them,
    and no more than ``rounds``."""
    laps, rest = divmod(rounds // 2, shards)
    shard = np.arange(shards)
    # 2n runs in a row are two for every shard.
    counts = Counter({tuple(np.roll(shard, i).tolist()): 2 * laps for i in range(shards) if laps})
    # Of the other pairs of runs, shards whose pairs would meet take them in different orders.
    meeting = math.gcd(rest, shards)
    for turn in range(rest):
        taken = turn - turn % meeting + (turn + shard // (shards // meeting)) % meeting
        for parity in range(2):
            receiver = _owner(layout, 2 * (shard * rest + taken) + parity, shards)
            counts[tuple(invert(receiver).tolist())] += 1
    return Routes(layout, [np.array(sender) for sender in counts], list(counts.values()))


def _owner(layout: str, run: np.ndarray, shards: int) -> np.ndarray:
    return holder_of(layout, shards, 2, run)


def _ranks(rows: np.ndarray) -> np.ndarray:
    return np.argsort(np.argsort(rows, 1, kind="stable"), 1)
