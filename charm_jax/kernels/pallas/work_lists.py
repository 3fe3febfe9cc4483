"""Work lists: which column blocks each block of rows must visit, given the mask.

They are made before the launch, by NumPy if the positions are known at trace time and else by XLA.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from charm_jax.kernels.blocks import classify, is_masked
from charm_jax.kernels.interface import KernelConfig, TileArrays
from charm_jax.kernels.pallas.tuning import Blocks

# The entries of a work list.
ROW_BLOCK, MASKED_COUNT, TOTAL_COUNT, COLUMN_BLOCKS = range(4)


def build(
    tile: TileArrays, config: KernelConfig, blocks: Blocks, rows_are_keys: bool
) -> Array | None:
    """int32 ``[B or 1, lists, 3 + column blocks]``, or ``None`` if nothing is masked. There is a
    list for each row block and, if a block-sparse table differs by head, for each head in turn.

    A list holds its row block's number, how many of its column blocks need the mask, how many are
    not empty, and then those blocks' numbers, the masked ones first. The longest lists come first,
    so that the short ones fill the GPU's last wave.
    """
    if not is_masked(tile, config):
        return None
    if rows_are_keys:
        kinds = classify(tile, config, (blocks.columns, blocks.rows))
        some, every = (x.swapaxes(2, 3) for x in kinds)
    else:
        some, every = classify(tile, config, (blocks.rows, blocks.columns))
    return from_block_mask(some, every, by_length=True)


def from_block_mask(some: Array, every: Array, by_length: bool) -> Array:
    """The lists, from two bool arrays ``[B or 1, heads or 1, row blocks, column blocks]``: in
    which blocks ``some`` pair is visible, and in which ``every`` one. ``by_length`` puts each
    head's longest first."""
    xp: Any = some.__array_namespace__()
    batch = len(some)
    some, every = (x.reshape(-1, *x.shape[2:]) for x in (some, every))
    masked_count, total_count = (x.sum(-1, dtype=np.int32) for x in (some & ~every, some))
    columns = _argsort(xp.where(some, every.astype(np.int32), 2))
    lists = xp.concatenate([masked_count[..., None], total_count[..., None], columns], -1)
    if by_length:
        rows = _argsort(some.shape[-1] - total_count)
        lists = lists[np.arange(len(lists))[:, None], rows]
    else:
        rows = xp.broadcast_to(xp.arange(some.shape[1], dtype=np.int32), some.shape[:2])
    return xp.concatenate([rows[..., None], lists], -1).reshape(batch, -1, 1 + lists.shape[2])


def _argsort(rank: Any) -> Any:
    """A stable argsort of small natural numbers along the last axis."""
    if isinstance(rank, np.ndarray):
        return np.argsort(rank, kind="stable").astype(np.int32)
    size = rank.shape[-1]
    keys = rank * size + jnp.arange(size, dtype=jnp.int32)[(None,) * (rank.ndim - 1)]
    return lax.rem(lax.sort(keys, is_stable=False), jnp.int32(size))
