"""Layouts: the orders in which a sequence's tokens are spread over its shards.

With contiguous shards, a causal mask gives the last device far more work than the first. The
zigzag, striped and snake layouts even that out.

Start with `order.py`, which maps each shard's slots to positions. `pairs.py` counts the work that a
window leaves in each tile, and `routes.py` finds the permutes that change one layout to another.
`shift.py` and `cache.py` move tokens by their positions, in any layout.
"""

from charm_jax.layouts.order import (
    LAYOUTS,
    SNAKE_RUN,
    Layout,
    SpreadSnake,
    can_rebalance,
    check_layout,
    is_snake,
    position_at,
    positions,
    run_length,
    tokens_before,
)
from charm_jax.layouts.pairs import visible_pairs

__all__ = [
    "LAYOUTS",
    "SNAKE_RUN",
    "Layout",
    "SpreadSnake",
    "can_rebalance",
    "check_layout",
    "is_snake",
    "position_at",
    "positions",
    "run_length",
    "tokens_before",
    "visible_pairs",
]
