"""The arithmetic of the forward pass: the online softmax, with its prologue and its epilogue.

Rows are queries, and blocks of keys and values stream past. An architecture's main loop calls
`initial_state`, then `online_softmax` in each step, then `epilogue`. Logits are in base 2
throughout, since the GPU's exponential is.
"""

import functools
from collections.abc import Sequence
from typing import ClassVar, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from charm_jax.kernels.interface import KernelConfig, Partial, TileArrays
from charm_jax.kernels.pallas import table_bits, work_lists
from charm_jax.kernels.pallas.flash_kernel import FlashKernel, Result, scalars
from charm_jax.kernels.pallas.scores import (
    LOG2_E,
    ScoreBlock,
    broadcast,
    filled,
    keep_where,
    token_vectors,
)
from charm_jax.kernels.pallas.tuning import Blocks
from charm_jax.kernels.pallas.work_tile import KernelInputs, WarpgroupTile

# Weights are scaled up by 2^HEADROOM before they are rounded. A softmax that continues an earlier
# tile's starts from its whole log-sum-exp, which would leave the weights of a long sequence among
# float16's subnormals.
HEADROOM = {jnp.dtype(jnp.float16): 12.0, jnp.dtype(jnp.bfloat16): 0.0}


class SoftmaxState(NamedTuple):
    """The online softmax of each row: the sum of ``2^logit`` so far is ``row_sum * 2^row_max``."""

    row_max: Array  # the largest logit so far, less the headroom
    row_sum: Array


# The new state, the correction by which to multiply the output so far, and the block's weights P.
SoftmaxUpdate = tuple[SoftmaxState, Array, Array]


def forward(
    kernel_type: type[FlashKernel],
    tile: TileArrays,
    config: KernelConfig,
    earlier: Sequence[Partial],
    dtype: DTypeLike,
    blocks: Blocks,
    interpret: bool,
) -> Partial:
    """Launches a forward kernel on a tile whose lengths and head sizes are whole blocks. The result
    is merged with the ``earlier`` partials, and its output has ``dtype``."""
    of_queries, of_keys = token_vectors(tile, config, rows_are_keys=False)
    inputs = KernelInputs(
        {"query": tile.query, **of_queries},
        ({"key": tile.key, **of_keys}, {"value": tile.value}),
        work_lists.build(tile, config, blocks, rows_are_keys=False),
        scalars(tile),
    )
    inputs = table_bits.added_to(inputs, tile, config, blocks, rows_are_keys=False)
    results = {"out": Result(tile.value.shape[-1], dtype), "lse": Result(None)}
    kernel = kernel_type("charm_forward", config, blocks, tile.query.shape[2], results, interpret)
    return Partial(**kernel(inputs, [{"out": x.out, "lse": x.lse} for x in earlier]))


class ForwardPass(FlashKernel):
    """What the forward and decoding kernels of every architecture share."""

    epilogue_reuses: ClassVar = {"out": "query"}
    multiplied_by: ClassVar = {"query": "key"}
    operand_of: ClassVar = {"out": "value"}

    def write_without_steps(self, warpgroup_tile: WarpgroupTile) -> None:
        epilogue(warpgroup_tile, *initial_state(warpgroup_tile))


def initial_state(warpgroup_tile: WarpgroupTile) -> tuple[Array, SoftmaxState]:
    """The output accumulator and the softmax before the first step. Earlier tiles' partials are
    taken up as a softmax already under way, so merging them costs only their loads."""
    rows, shape = (warpgroup_tile.height,), warpgroup_tile.results["out"].shape
    read, layout = warpgroup_tile.work.kernel.read, warpgroup_tile.work.kernel.layout
    if not warpgroup_tile.earlier:
        empty = SoftmaxState(filled(rows, -jnp.inf, layout), filled(rows, 0.0, layout))
        return filled(shape, 0.0, layout), empty
    lses = [read(partial["lse"]) * LOG2_E for partial in warpgroup_tile.earlier]
    largest = functools.reduce(jnp.maximum, lses)
    headroom = HEADROOM[warpgroup_tile.work.inputs.rows["query"].dtype]
    keep_rate = 1 - warpgroup_tile.work.kernel.config.dropout_rate  # The epilogue divides by it.
    if len(lses) == 1:
        out = read(warpgroup_tile.earlier[0]["out"]) * (2**headroom * keep_rate)
        return out, SoftmaxState(largest - headroom, filled(rows, 2**headroom, layout))
    sums = [jnp.exp2(lse - keep_where(largest != -jnp.inf, largest)) * 2**headroom for lse in lses]
    outs = (
        read(partial["out"]) * broadcast(row_sum * keep_rate, shape, 0, layout)
        for partial, row_sum in zip(warpgroup_tile.earlier, sums, strict=True)
    )
    row_sum = functools.reduce(jnp.add, sums)
    return functools.reduce(jnp.add, outs), SoftmaxState(largest - headroom, row_sum)


def online_softmax(
    block: ScoreBlock, products: Array, softmax: SoftmaxState, masked: bool, slack: float = 0.0
) -> SoftmaxUpdate:
    """Takes one block of dot products into the softmax.

    With ``slack``, a row keeps its old maximum, and its correction is exactly 1, until a logit
    passes that by more than ``slack``. This spares most rescalings of the output.
    """
    logits, factor, _ = block.logits(products)  # The true logits are ``logits * factor``.
    if masked:
        logits = keep_where(block.visible(), logits, -jnp.inf)
    block_max = logits.max(axis=1) * factor - HEADROOM[block.dtype]
    row_max = jnp.maximum(softmax.row_max, block_max)
    if slack:
        row_max = lax.select(row_max > softmax.row_max + slack, row_max, softmax.row_max)
    finite_max = keep_where(row_max != -jnp.inf, row_max)  # zero for a row that has seen no key
    correction = jnp.exp2(softmax.row_max - finite_max)
    weights = jnp.exp2(logits * factor - broadcast(finite_max, block.shape, 0, block.layout))
    row_sum = softmax.row_sum * correction + weights.sum(axis=1)
    return SoftmaxState(row_max, row_sum), correction, keep_where(block.dropout_mask(), weights)


def epilogue(warpgroup_tile: WarpgroupTile, out: Array, softmax: SoftmaxState) -> None:
    """Normalises the output, and stores it and the log-sum-exp, in natural logarithms."""
    keep_rate = 1 - warpgroup_tile.work.kernel.config.dropout_rate
    divisor = keep_where(softmax.row_sum != 0, softmax.row_sum, 1.0) * keep_rate
    warpgroup_tile.write(
        "out", out * broadcast(1 / divisor, out.shape, 0, warpgroup_tile.work.kernel.layout)
    )
    if "lse" in warpgroup_tile.results:
        warpgroup_tile.write("lse", (softmax.row_max + jnp.log2(softmax.row_sum)) / LOG2_E)
