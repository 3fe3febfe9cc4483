"""Applies a block-sparse mask's table inside a kernel.

The work lists leave out the blocks that a table empties. That is all it takes where the table's
blocks line up with the kernel's, and it is joined to the rest of the mask by "and". Otherwise it
may cut through a block, or be overruled in one, and the masked steps must know which pairs it
keeps.

For those, XLA packs the table into 32-bit *words*. In each of the kernel's blocks, every run of
queries has a word (or a few) with a bit for every run of keys; `table_runs.py` says what runs are.
A masked step loads its words, gives each query that of its run, and tests each key's bit.
"""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl

from charm_jax._base.compat.mosaic import Ref, gpu_load
from charm_jax.kernels import blocks, table_runs
from charm_jax.kernels.interface import KernelConfig, TileArrays
from charm_jax.kernels.pallas.tuning import Blocks
from charm_jax.masks import terms

if TYPE_CHECKING:
    from charm_jax.kernels.pallas.scores import ScoreBlock
    from charm_jax.kernels.pallas.work_tile import KernelInputs

WORD = 32
# Up to so many runs of queries, a step reads their words one by one and selects among them. With
# more, each query gets a word of its own, and they are loaded as a vector.
MOST_SELECTED = 10


def names(config: KernelConfig) -> dict[terms.Term, str]:
    """The name of each lookup's words among a kernel's scalars."""
    return {lookup: f"table_{i}" for i, lookup in enumerate(config.mask.lookups)}


def added_to(
    inputs: "KernelInputs",
    tile: TileArrays,
    config: KernelConfig,
    size: Blocks,
    rows_are_keys: bool,
) -> "KernelInputs":
    """The inputs with the words of each table that needs them, ``[B or 1, N or 1, row blocks,
    column blocks, words, query runs]``, and with its tokens' runs as vectors."""
    block = (size.columns, size.rows) if rows_are_keys else (size.rows, size.columns)
    for lookup, name in names(config).items():
        queries, keys = table_runs.run_counts(lookup, config.spacing, block)
        if queries == keys == 1 and lookup in terms.conjuncts(config.mask.formula):
            continue
        queries = queries if queries <= MOST_SELECTED else block[0]
        runs = blocks.read_table(tile, lookup, block, (queries, keys))
        words = _packed(runs.kept)
        of_keys = {f"{name}_key_run": runs.key_runs}
        of_queries = {f"{name}_query_run": runs.query_runs} if 1 < queries < block[0] else {}
        if rows_are_keys:
            inputs = _with(inputs, {name: words.swapaxes(2, 3)}, of_keys, of_queries)
        else:
            inputs = _with(inputs, {name: words}, of_queries, of_keys)
    return inputs


def added_for_decoding(
    inputs: "KernelInputs",
    tile: TileArrays,
    config: KernelConfig,
    size: Blocks,
    as_rows: Callable[[Array], Array],
) -> "KernelInputs":
    """As `added_to`, where rows are the queries of several heads, and so each has its own words.
    ``as_rows`` turns ``[B, N or 1, T, ...]`` into one split's ``[B, K or 1, rows, ...]``."""
    block = tile.query.shape[1], size.columns
    for lookup, name in names(config).items():
        _, keys = table_runs.run_counts(lookup, config.spacing, block)
        runs = blocks.read_table(tile, lookup, block, (block[0], keys))
        rows = as_rows(jnp.moveaxis(_packed(runs.kept)[:, :, 0], 4, 2))
        words = jnp.moveaxis(rows.reshape(*rows.shape[:2], -1, size.rows, *rows.shape[3:]), 3, 5)
        inputs = _with(inputs, {name: words}, {}, {f"{name}_key_run": runs.key_runs})
    return inputs


def _packed(kept: Array) -> Array:
    """`TableRuns.kept` as int32 ``[B, N, query blocks, key blocks, words, query runs]``."""
    words = []
    for start in range(0, kept.shape[5], WORD):
        flags = kept[..., start : start + WORD]
        bits = np.int32(1) << np.arange(flags.shape[5], dtype=np.int32)
        words.append(jnp.where(flags, bits[(None,) * 5], 0).sum(5, np.int32))
    return jnp.moveaxis(jnp.stack(words, 5), 3, 5)


def _with(
    inputs: "KernelInputs", words: dict[str, Array], rows: dict[str, Any], columns: dict[str, Any]
) -> "KernelInputs":
    rows, columns = ({n: jnp.asarray(x)[:, None] for n, x in y.items()} for y in (rows, columns))
    return inputs._replace(
        rows={**inputs.rows, **rows},
        columns=({**inputs.columns[0], **columns}, *inputs.columns[1:]),
        scalars={**inputs.scalars, **words},
    )


def kept_pairs(block: "ScoreBlock", name: str, words: Ref) -> Array:
    """Which pairs of a block a table keeps. ``words`` are the step's, ``[words, query runs]``."""
    count, query_runs = words.shape
    key_axis = 0 if f"{name}_key_run" in block.rows else 1
    query_axis = 1 - key_axis

    def of_queries(index: int) -> Array:
        if query_runs == 1:
            return words[index, 0]
        if f"{name}_query_run" in {*block.rows, *block.columns}:
            run = block.vector(f"{name}_query_run")
            found = jnp.zeros_like(run)
            for each in range(query_runs):
                found |= (run == np.int32(each)).astype(np.int32) * words[index, each]
        else:
            own = pl.ds(block.origin[query_axis], block.shape[query_axis])
            found = gpu_load(words.at[index, own], block.layout.reduce(key_axis))
        return block.spread(found, query_axis)

    def of_keys(index: int) -> Array:
        run = block.vector(f"{name}_key_run")
        if count == 1:
            return block.spread(lax.shift_left(np.int32(1), run), key_axis)
        is_here = lax.shift_right_arithmetic(run, np.int32(5)) == np.int32(index)
        bit = lax.shift_left(is_here.astype(np.int32), run & np.int32(WORD - 1))
        return block.spread(bit, key_axis)

    hits = (of_keys(index) & of_queries(index) for index in range(count))
    return functools.reduce(lax.bitwise_or, hits) != np.int32(0)
