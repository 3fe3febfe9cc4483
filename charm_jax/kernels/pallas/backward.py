"""The backward pass: a kernel whose rows are queries, for dQ, and one whose rows are keys.

Both recompute a block's weights P and the gradient dS of its logits, the second transposed. So
each gradient is summed in one thread's registers, in a fixed order and without atomics.
"""

from collections.abc import Callable, Mapping

import jax.numpy as jnp
from jax import Array, lax

from charm_jax.kernels.interface import Cotangent, Gradients, Rules, Tile
from charm_jax.kernels.pallas.scores import LOG2_E, Block, filled, only, token_vectors
from charm_jax.kernels.pallas.sweep import Inputs, Result, Share, Sweep
from charm_jax.kernels.pallas.tuning import Tuning
from charm_jax.kernels.pallas.work import work_lists

# The two sides' "inner" matrices (Q, K) multiply to the logits, and their "outer" ones (dO, V)
# to dP. Each gradient is a sum of factors times one of the columns' matrices.
SIDE = {"query": "inner", "key": "inner", "value": "outer"}


def backward(
    kernel: type[Sweep],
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
        return _gradients(kernel, tile, rules, cotangent, names, sums, tuning, interpret)

    if tuning.joint:
        return Gradients(**gradients("query"), **gradients("key", "value"))
    return Gradients(**gradients("query"), **gradients("key"), **gradients("value"))


def _gradients(
    kernel: type[Sweep],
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
    results = {name: Result(getattr(tile, name).shape[-1], 0.0) for name in names}
    title = f"charm_{'_'.join(names)}_gradient"
    sweep = kernel(title, rules, blocks, heads, results, interpret)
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


def start(share: Share) -> dict[str, Array]:
    return {name: filled(x.shape, 0.0) for name, x in share.results.items()}


def factors(
    block: Block, product_of: Callable[[str], Array], masked: bool, with_weights: bool
) -> dict[str, Array]:
    """What multiplies the columns' matrices: dS the inner one, and P the outer one."""

    def of_queries(name: str) -> Array:
        return block.row(name) if name in block.rows else block.column(name)

    logits, unit, squashed = block.logits(product_of("inner"))
    weights = jnp.exp2(logits * unit - of_queries("lse"))
    survivors = block.survivors()
    found = {"outer": only(survivors, weights)} if with_weights else {}
    if "outer" in block.rows:
        if squashed is not None:
            weights *= 1 - squashed * squashed
        upstream = product_of("outer")
        if survivors is not None:
            upstream = only(survivors, upstream * (1 / (1 - block.rules.dropout_rate)))
        found["inner"] = weights * (upstream - of_queries("delta"))
    if masked:  # selected away, not multiplied by zero: a hidden pair may hold inf or NaN
        visible = block.visible()
        found = {side: only(visible, x) for side, x in found.items()}
    # Without the barrier LLVM selects after rounding, on halves of registers.
    dtype = block.rows["inner"].dtype
    return {side: x.astype(dtype) for side, x in lax.optimization_barrier(found).items()}


def finish(share: Share, sums: Mapping[str, Array]) -> None:
    rules = share.task.sweep.rules
    for name, total in sums.items():
        share.add(name, total * (1 / (1 - rules.dropout_rate) if name == "value" else rules.scale))
