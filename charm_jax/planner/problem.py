"""What the planner knows of an attention call, and the bytes and work that follow from it."""

import functools
import math
from dataclasses import dataclass, replace

import numpy as np

from charm_jax import layouts
from charm_jax.masks.static_mask import NOTHING_HIDDEN, StaticMask
from charm_jax.planner.documents import DocumentMix
from charm_jax.plans.halo import Runs, Window
from charm_jax.plans.plan import Piece, Side, Transfer
from charm_jax.plans.sizes import Sizes

FLOAT32 = 4


@dataclass(frozen=True)
class Problem(Sizes):
    """One device's part of an attention call: its sizes, its layout, and what is known of its mask
    at trace time. It is hashable, so choices and plans are cached by it."""

    heads: int
    kv_heads: int
    head_dim: int
    value_dim: int
    itemsize: int
    layout: str = "contiguous"
    # What is known of the mask before the call runs: see `static_masks`.
    safe_mask: StaticMask = NOTHING_HIDDEN
    likely_mask: StaticMask = NOTHING_HIDDEN
    segmented: bool = False  # Whether the mask keeps packed documents apart.
    documents: DocumentMix | None = None  # The documents' lengths, if they are known.
    mask_bytes: tuple[int, int] = (0, 0)  # The mask's data for each query, and each key.

    @property
    def may_rebalance(self) -> bool:
        sides = all(layouts.can_rebalance(self.tokens(side), self.devices) for side in Side)
        return self.layout == "contiguous" and self.devices > 1 and sides

    @property
    def window(self) -> Window | None:
        """The sliding window that transfers can be cut down to. None unless both its sides are
        limited, and a shard is one or two runs of positions, as in natural and zigzag order."""
        left, right, runs = self.safe_mask.left, self.safe_mask.right, {}
        if left is None or right is None:
            return None
        for side in Side:
            tokens = self.tokens(side)
            length = layouts.run_length(self.layout, tokens)
            if tokens > 2 * length:
                return None
            shard, slots = np.arange(self.devices)[:, None], np.arange(0, tokens, length)
            starts = layouts.position_at(self.layout, shard, self.devices, tokens, slots)
            runs[side] = Runs(starts, length)
        return Window(left, right, runs)

    def padded_to_even(self) -> "Problem":
        """The problem with shards of odd length padded by a token, as rebalancing pads them."""
        queries, keys = (self.tokens(side) + self.tokens(side) % 2 for side in Side)
        return replace(self, query_tokens=queries, key_tokens=keys)

    def visible_pairs(self, mask: StaticMask, margin: int = 0) -> np.ndarray:
        """``[query shard, key shard]``: an upper bound on the visible (query, key) pairs of each
        tile. ``margin`` widens the window by that many tokens on each side."""
        margin *= self.devices if self.layout == "striped" else 1
        left, right = (None if x is None else x + margin for x in (mask.left, mask.right))
        sizes = self.layout, self.devices, self.query_tokens, self.key_tokens
        found = _pairs(*sizes, left, right)
        return found if mask.is_window else np.minimum(found, _block_pairs(*sizes, mask))

    @property
    def sum_bytes(self) -> int:
        """The size of a number in the dtype that results are accumulated in."""
        return max(FLOAT32, self.itemsize)

    @property
    def lse_bytes(self) -> int:
        """The size of a log-sum-exp, which travels as two numbers if the inputs are wider than 16
        bits."""
        return self.sum_bytes * (2 if self.itemsize > 2 else 1)

    def data_bytes(self, side: Side, backward: bool, slices: int = 1) -> int:
        """The bytes that a fetch carries for each token of a piece that is one of ``slices``
        slices.

        A key comes with its value. In the backward pass, a query comes with its output's gradient,
        its log-sum-exp and its delta.
        """
        if side is Side.KEY:
            per_row = self.kv_heads * (self.head_dim + self.value_dim) * self.itemsize
        else:
            cotangent = (
                self.value_dim * self.itemsize + self.lse_bytes + self.sum_bytes if backward else 0
            )
            per_row = self.heads * (self.head_dim * self.itemsize + cotangent)
        rows = self.batch // math.gcd(slices, self.batch)
        return self.batch * per_row // slices + rows * self.mask_bytes[side is Side.KEY]

    def result_bytes(
        self, side: Side, backward: bool, slices: int = 1, itemsize: int | None = None
    ) -> int:
        """The bytes of one token's results: its partial output, or in the backward pass its
        gradients. ``itemsize`` is by default that of the accumulators."""
        itemsize = itemsize or self.sum_bytes
        if not backward:
            per_row = (
                self.heads * (self.value_dim * itemsize + self.lse_bytes) * (side is Side.QUERY)
            )
        elif side is Side.QUERY:
            per_row = self.heads * self.head_dim * itemsize
        else:
            per_row = self.kv_heads * (self.head_dim + self.value_dim) * itemsize
        return self.batch * per_row // slices

    def size(self, piece: Piece) -> int:
        """The tokens in a piece."""
        return piece.cut.chunk.size(self.tokens(piece.side))

    def transfer_bytes(self, transfer: Transfer, backward: bool, is_return: bool) -> int:
        """The bytes that each sender sends in a transfer."""
        side, slices = transfer.source.side, transfer.source.cut.slices
        tokens = transfer.part.size(self.size(transfer.source))
        if not is_return:
            return tokens * self.data_bytes(side, backward, slices)
        itemsize = self.sum_bytes if transfer.is_running_sum else self.itemsize
        return tokens * self.result_bytes(side, backward, slices, itemsize)


_pairs = functools.lru_cache(maxsize=8)(layouts.visible_pairs)


@functools.lru_cache(maxsize=8)
def _block_pairs(layout: str, shards: int, queries: int, keys: int, mask: StaticMask) -> np.ndarray:
    sides = (
        layouts.positions(shards * n, layout, shards).reshape(shards, n) for n in (queries, keys)
    )
    return mask.visible_fraction(*sides) * (queries * keys)
