"""The arithmetic of the backward pass. Each kernel recomputes a block's weights P from the
log-sum-exp, and from them the gradient of its logits, ``dS = P * (dP - delta)`` with ``dP = dO
Vᵀ``. Then ``dQ += dS K``, ``dK += dSᵀ Q`` and ``dV += Pᵀ dO``.

A fused kernel, whose rows are keys, gives all three gradients, and adds to dQ in global memory in
no fixed order. Otherwise dQ has a kernel of its own, whose rows are queries. Each gradient is then
summed by one thread, and has the same bits on every run.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import ClassVar, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from charm_jax.kernels.blocks import varies_by_head
from charm_jax.kernels.interface import Cotangent, KernelConfig, TileArrays
from charm_jax.kernels.pallas import table_bits, work_lists
from charm_jax.kernels.pallas.flash_kernel import FlashKernel, Result, scalars
from charm_jax.kernels.pallas.scores import LOG2_E, ScoreBlock, filled, keep_where, token_vectors
from charm_jax.kernels.pallas.tuning import Blocks
from charm_jax.kernels.pallas.work_tile import KernelInputs, WarpgroupTile

# The code is the same whether rows are queries or keys, so matrices are named by their product. The
# rows' K_OR_Q times the columns' gives the logits, and likewise V_OR_DO gives dP.
K_OR_Q, V_OR_DO = "k_or_q", "out_grad_or_v"
# Each gradient sums a left factor, dS or P, times this matrix of the columns.
OPERAND_OF = {"query": K_OR_Q, "key": K_OR_Q, "value": V_OR_DO}


class GradientKernel(NamedTuple):
    """One of the launches that make up a backward pass."""

    kernel_type: type[FlashKernel]
    names: tuple[str, ...]  # of the gradients that it gives
    blocks: Blocks

    @property
    def rows_are_keys(self) -> bool:
        return self.names != ("query",)

    @property
    def query_and_key_block(self) -> tuple[int, int]:
        rows, columns = self.blocks.rows, self.blocks.columns
        return (columns, rows) if self.rows_are_keys else (rows, columns)


def gradients(
    launch: GradientKernel,
    tile: TileArrays,
    config: KernelConfig,
    cotangent: Cotangent,
    addends: Mapping[str, Sequence[Array]],
    dtypes: Mapping[str, DTypeLike],
    thread_blocks: int,
    interpret: bool,
) -> dict[str, Array]:
    """Launches one kernel on a tile whose lengths and head sizes are whole blocks. Each gradient
    that it gives is added to its ``addends``, earlier tiles' sums, and cast to its dtype."""
    kernel_type, names, blocks = launch
    rows_are_keys = launch.rows_are_keys
    queries = {K_OR_Q: tile.query, V_OR_DO: cotangent.out, "lse": cotangent.lse * LOG2_E}
    keys = {K_OR_Q: tile.key}
    if names != ("value",):
        queries["delta"] = cotangent.delta
        keys[V_OR_DO] = tile.value
    rows, columns = (keys, queries) if rows_are_keys else (queries, keys)
    of_rows, of_columns = token_vectors(tile, config, rows_are_keys)
    inputs = KernelInputs(
        rows | of_rows,
        (columns | of_columns,),
        work_lists.build(tile, config, blocks, rows_are_keys),
        scalars(tile),
    )
    inputs = table_bits.added_to(inputs, tile, config, blocks, rows_are_keys)
    splits = _splits(tile, blocks, thread_blocks) if rows_are_keys else 1
    results: dict[str, Result] = {}
    # The addends that the kernel itself adds. With splits, XLA adds them to the splits' sum.
    inside: list[dict[str, Array]] = [{} for _ in range(max(1, *map(len, addends.values())))]
    for name in names:
        like = getattr(tile, name)
        if name == "query" and rows_are_keys:
            results[name] = Result(like.shape[-1], of_columns=True)
            [inside[0][name]] = addends[name]
        elif splits > 1:
            results[name] = Result(like.shape[-1])
        else:
            results[name] = Result(like.shape[-1], dtypes[name])
            for sums, addend in zip(inside, addends[name], strict=False):
                sums[name] = addend
    title = f"charm_{'_'.join(names)}_gradient"
    heads = rows[K_OR_Q].shape[2] * splits
    found = kernel_type(title, config, blocks, heads, results, interpret)(inputs, inside)
    for name, x in found.items():
        if name != "query" and splits > 1:
            found[name] = sum(addends[name], x.reshape(*x.shape[:2], -1, splits, x.shape[3]).sum(3))
    return {name: x.astype(dtypes[name]) for name, x in found.items()}


def _splits(tile: TileArrays, blocks: Blocks, fewest: int) -> int:
    """Among how many thread blocks to share a key head's query heads, when there are too few
    key heads and keys to fill the GPU."""
    batch, length, key_heads, _ = tile.key.shape
    group = tile.query.shape[2] // key_heads
    if varies_by_head(tile):  # A thread block has one work list.
        return group
    thread_blocks = batch * key_heads * (length // blocks.rows)
    divisors = (n for n in range(1, group + 1) if group % n == 0)
    return next((n for n in divisors if n * thread_blocks >= fewest), group)


class BackwardPass(FlashKernel):
    """What the backward kernels of every architecture share."""

    epilogue_reuses: ClassVar = OPERAND_OF
    multiplied_by: ClassVar = {K_OR_Q: K_OR_Q, V_OR_DO: V_OR_DO}
    operand_of: ClassVar = OPERAND_OF

    def write_without_steps(self, warpgroup_tile: WarpgroupTile) -> None:
        epilogue(warpgroup_tile, initial_state(warpgroup_tile))


def initial_state(warpgroup_tile: WarpgroupTile) -> dict[str, Array]:
    """An accumulator of zeros for each gradient."""
    return {
        name: filled(x.shape, 0.0, warpgroup_tile.work.kernel.layout)
        for name, x in warpgroup_tile.results.items()
    }


class Weights(NamedTuple):
    after_dropout: Array  # P after dropout, not yet scaled up for it
    times_cap_slope: Array  # P times the soft cap's slope
    dropout_mask: Array | None


def weights(
    block: ScoreBlock, products: Array, masked: bool, register_bound: bool = False
) -> Weights:
    """Recomputes P from a block's dot products. ``register_bound`` asks for a form that does not
    hold the mask and the soft cap's slope at once, which would spill Hopper's fused kernel."""
    logits, factor, tanh = block.logits(products)
    plain = jnp.exp2(logits * factor - block.either("lse"))

    def with_slope(x: Array) -> Array:
        return x if tanh is None else x * (1 - tanh * tanh)

    if masked and register_bound and tanh is not None:
        plain = keep_where(block.visible(), plain)
        times_cap_slope = keep_where(
            plain != 0, with_slope(plain)
        )  # A hidden product may overflow to NaN.
    else:
        times_cap_slope = with_slope(plain)
        visible = block.visible() if masked else None
        plain, times_cap_slope = keep_where(visible, plain), keep_where(visible, times_cap_slope)
    dropout_mask = block.dropout_mask()
    return Weights(keep_where(dropout_mask, plain), times_cap_slope, dropout_mask)


def logit_gradients(block: ScoreBlock, weights: Weights, d_weights: Array, masked: bool) -> Array:
    """dS, from dP."""
    if weights.dropout_mask is not None:
        d_weights = keep_where(
            weights.dropout_mask, d_weights * (1 / (1 - block.config.dropout_rate))
        )
    d_logits = weights.times_cap_slope * (d_weights - block.either("delta"))
    # A hidden pair may hold inf or NaN. Its zero weight marks it, so the mask need not be kept.
    return keep_where(weights.times_cap_slope != 0, d_logits) if masked else d_logits


def rounded(block: ScoreBlock, factor: Array) -> Array:
    """A left factor in the inputs' 16 bits, as the tensor cores take it."""
    # Without the barrier LLVM selects after rounding, on halves of registers.
    return lax.optimization_barrier(factor).astype(block.dtype)


def factors(
    block: ScoreBlock, product_of: Callable[[str], Array], masked: bool, names: Iterable[str]
) -> dict[str, Array]:
    """A step's left factors for the gradients of these ``names``, by the columns' matrix that each
    multiplies: dS for K_OR_Q, and P for V_OR_DO. ``product_of`` gives the rows' matrix of a name
    times the columns'."""
    wanted = {OPERAND_OF[name] for name in names}
    of_block = weights(block, product_of(K_OR_Q), masked)
    found = {V_OR_DO: of_block.after_dropout} if V_OR_DO in wanted else {}
    if K_OR_Q in wanted:
        found[K_OR_Q] = logit_gradients(block, of_block, product_of(V_OR_DO), masked)
    return {operand: rounded(block, factor) for operand, factor in found.items()}


def epilogue(warpgroup_tile: WarpgroupTile, sums: Mapping[str, Array]) -> None:
    """Applies the softmax scale to dQ and dK, and dropout's to dV, and stores them."""
    dropout_scale = 1 / (1 - warpgroup_tile.work.kernel.config.dropout_rate)
    for name, total in sums.items():
        warpgroup_tile.add(
            name,
            total * (dropout_scale if name == "value" else warpgroup_tile.work.gradient_scale()),
        )
