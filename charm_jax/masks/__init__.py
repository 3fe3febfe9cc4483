"""Masks and biases that are rules on positions, so that no array of all the pairs is made.

Make a `Mask` with the functions here, join masks with ``&`` and ``|``, and pass the result as an
attention call's ``mask``. It works under every schedule and layout.

Inside, a mask is a formula of one query and one key, and the arrays that the formula reads. Start
with `library.py`, where each mask is a few lines. A new mask is a function there, exported here.

- `terms.py` defines formulas, `operations.py` what they are made of, and `tracing.py` makes one
  from a user's function. `evaluation.py` computes them.
- `block_table.py` has the one term that reads a block-sparse mask's table.
- `mask.py` joins a formula to its arrays, and `bias.py` does so for a bias.
- `rule.py` tells the kernels which pairs are visible, and which blocks to skip. For the blocks it
  uses the interval arithmetic of `bounds.py`.
- `static_mask.py` tells the planner which tiles are needed.
"""

from charm_jax.masks.bias import Bias, bias_from_function
from charm_jax.masks.library import (
    bidirectional_spans,
    block_causal,
    block_sparse,
    causal,
    chunks,
    from_function,
    key_ranges,
    prefix_lm,
    segments,
    window,
)
from charm_jax.masks.mask import Mask

__all__ = [
    "Bias",
    "Mask",
    "bias_from_function",
    "bidirectional_spans",
    "block_causal",
    "block_sparse",
    "causal",
    "chunks",
    "from_function",
    "key_ranges",
    "prefix_lm",
    "segments",
    "window",
]
