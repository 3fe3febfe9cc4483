"""The backward kernels: one whose rows are queries, for dQ, and one whose rows are keys.

Both recompute a block's weights P and the gradient dS of its logits, the second transposed. So
each gradient is summed in one thread's registers, in a fixed order and without atomics.
"""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from charm_jax.kernels.interface import Cotangent, Gradients, Rules, Tile
from charm_jax.kernels.pallas.pending_compat import gpu_transposed
from charm_jax.kernels.pallas.pipeline import Inputs, Sweep, Warpgroup, accumulator, finished
from charm_jax.kernels.pallas.scores import LOG2_E, Block, filled, only, token_vectors
from charm_jax.kernels.pallas.tuning import Tuning
from charm_jax.kernels.pallas.work import work_lists


def backward(
    tile: Tile,
    rules: Rules,
    cotangent: Cotangent,
    carry: Gradients,
    tuning: Tuning,
    interpret: bool,
) -> Gradients:
    """The tile's lengths and head sizes must be whole blocks."""

    def gradients(*names: str) -> dict[str, Array]:
        sums = {name: x for name in names if (x := getattr(carry, name)) is not None}
        return _gradients(tile, rules, cotangent, names, sums, tuning, interpret)

    if tuning.joint:
        return Gradients(**gradients("query"), **gradients("key", "value"))
    return Gradients(**gradients("query"), **gradients("key"), **gradients("value"))


def _gradients(
    tile: Tile,
    rules: Rules,
    cotangent: Cotangent,
    names: tuple[str, ...],
    carry: Mapping[str, Array],
    tuning: Tuning,
    interpret: bool,
) -> dict[str, Array]:
    rows_are_keys = "query" not in names
    blocks = tuning.key_gradient if rows_are_keys else tuning.query_gradient
    # The two sides' "inner" matrices multiply to the logits, and their "outer" ones to dP.
    queries = {"inner": tile.query, "outer": cotangent.out, "lse": cotangent.lse * LOG2_E}
    keys = {"inner": tile.key}
    if names != ("value",):
        queries["delta"] = cotangent.delta
        keys["outer"] = tile.value
    rows, columns = (keys, queries) if rows_are_keys else (queries, keys)
    of_rows, of_columns = token_vectors(tile, rules, rows_are_keys)
    inputs = Inputs(
        rows | of_rows,
        (columns | of_columns,),
        work_lists(tile, rules, blocks, rows_are_keys),
        None if tile.slopes is None else tile.slopes[None],
    )
    splits = _splits(tile, tuning) if rows_are_keys else 1
    heads = rows["inner"].shape[2] * splits
    results = {name: (getattr(tile, name).shape[-1], 0.0) for name in names}
    title = f"charm_{'_'.join(names)}_gradient"
    sweep = Sweep(
        title, _differentiate, rules, blocks, heads, results, interpret, reads_carry_last=True
    )
    if splits == 1:
        return sweep(inputs, carry)
    return {
        name: x.reshape(*x.shape[:2], -1, splits, x.shape[3]).sum(3) + carry.get(name, 0.0)
        for name, x in sweep(inputs, {}).items()
    }


def _splits(tile: Tile, tuning: Tuning) -> int:
    """Among how many thread blocks to share a key head's query heads, when there are too few
    key heads and keys to fill the GPU."""
    batch, length, key_heads, _ = tile.key.shape
    group = tile.query.shape[2] // key_heads
    thread_blocks = batch * key_heads * (length // tuning.key_gradient.rows)
    divisors = (n for n in range(1, group + 1) if group % n == 0)
    return next((n for n in divisors if n * thread_blocks >= tuning.thread_blocks), group)


def _differentiate(group: Warpgroup) -> None:
    [ring] = group.scratch.rings
    rules = group.sweep.rules

    def step(index: Array, sums: dict[str, Array], masked: bool) -> dict[str, Array]:
        block = group.block(index, ring.wait(index))
        factors = _factors(block, masked, with_weights="value" in sums)

        def accumulate(refs: dict[str, Any]) -> None:
            for name, ref in refs.items():
                side = "outer" if name == "value" else "inner"
                plgpu.wgmma(ref, factors[side], block.columns[side])

        sums = pl.run_state(accumulate)({name: plgpu.ACC.init(x) for name, x in sums.items()})
        ring.release(index)
        return sums

    group.wait_for_rows()
    sums = group.loop(step, 0, {name: filled(x.shape, 0.0) for name, x in group.results.items()})
    for name, total in lax.optimization_barrier(sums).items():
        total *= 1 / (1 - rules.dropout_rate) if name == "value" else rules.scale
        group.add(name, total)


def _factors(block: Block, masked: bool, with_weights: bool) -> dict[str, Array]:
    """What multiplies the columns' matrices: dS the inner one, and P the outer one."""
    sides = [side for side in ("inner", "outer") if side in block.rows]
    dtype = block.rows["inner"].dtype

    def of_queries(name: str) -> Array:
        return block.row(name) if name in block.rows else block.column(name)

    def compute(*products: Any) -> dict[str, Array]:
        for product, side in zip(products, sides, strict=True):
            plgpu.wgmma(product, block.rows[side], gpu_transposed(block.columns[side]))
        logits, unit, squashed = block.logits(finished(products[0], len(sides) - 1))
        weights = jnp.exp2(logits * unit - of_queries("lse"))
        survivors = block.survivors()
        factors = {"outer": only(survivors, weights)} if with_weights else {}
        if "outer" in sides:
            if squashed is not None:
                weights *= 1 - squashed * squashed
            upstream = finished(products[1], 0)
            if survivors is not None:
                upstream = only(survivors, upstream * (1 / (1 - block.rules.dropout_rate)))
            factors["inner"] = weights * (upstream - of_queries("delta"))
        if masked:  # selected away, not multiplied by zero: a hidden pair may hold inf or NaN
            visible = block.visible()
            factors = {side: only(visible, x) for side, x in factors.items()}
        # Without the barrier LLVM selects after rounding, on halves of registers.
        return {side: x.astype(dtype) for side, x in lax.optimization_barrier(factors).items()}

    return pl.run_scoped(compute, *(accumulator(block.shape) for _ in sides))
