"""The forward kernel: rows are queries, and keys and values stream past them.

Each step multiplies the queries by its own keys and the previous step's weights by their values,
so the tensor cores run the second product while the softmax of the first is computed.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from charm_jax.kernels.interface import Partial, Rules, Tile
from charm_jax.kernels.pallas.launch import quotient_and_remainder
from charm_jax.kernels.pallas.pending_compat import gpu_accumulate, gpu_transposed
from charm_jax.kernels.pallas.pipeline import Inputs, Sweep, Warpgroup, accumulator, finished
from charm_jax.kernels.pallas.scores import LOG2_E, Block, filled, only, spread, token_vectors
from charm_jax.kernels.pallas.tuning import WARPGROUP_ROWS, Blocks
from charm_jax.kernels.pallas.work import work_lists

# Weights are 2^(logit - peak + HEADROOM). A carried peak is a whole log-sum-exp, which would
# leave the weights of a long sequence among float16's subnormals.
HEADROOM = {jnp.dtype(jnp.float16): 12.0, jnp.dtype(jnp.bfloat16): 0.0}


class Softmax(NamedTuple):
    """Each row's running softmax: its mass is ``total * 2^base``."""

    base: Array
    total: Array


# The new softmax, the factor by which it shrinks the old one, and a block's weights.
Absorbed = tuple[Softmax, Array, Array]


def forward(
    tile: Tile, rules: Rules, carry: Partial | None, blocks: Blocks, interpret: bool
) -> Partial:
    """The tile's lengths and head sizes must be whole blocks."""
    of_queries, of_keys = token_vectors(tile, rules, rows_are_keys=False)
    inputs = Inputs(
        {"query": tile.query, **of_queries},
        ({"key": tile.key, **of_keys}, {"value": tile.value}),
        work_lists(tile, rules, blocks, rows_are_keys=False),
        None if tile.slopes is None else tile.slopes[None],
    )
    results = {"out": (tile.value.shape[-1], 0.0), "lse": (None, -jnp.inf)}
    heads = tile.query.shape[2]
    sweep = Sweep("charm_forward", _attend, rules, blocks, heads, results, interpret)
    return Partial(**sweep(inputs, {} if carry is None else carry._asdict()))


def _attend(group: Warpgroup) -> None:
    keys, values = group.scratch.rings
    query = group.scratch.rows["query"].at[group.index]
    scores_type = accumulator((WARPGROUP_ROWS, group.sweep.blocks.columns))

    def absorb(index: Any, products: Array, softmax: Softmax, masked: bool) -> Absorbed:
        block = group.block(index, keys.view(index))
        absorbed = lax.optimization_barrier(_absorb(block, products, softmax, masked))
        keys.release(index)

        # Waiting here ends the basic block. Otherwise ptxas moves the wait for the second product
        # above the softmax, and the two no longer overlap.
        @pl.when(index + 1 < group.steps)
        def _() -> None:
            keys.wait(index + 1)

        return absorbed

    def first(scores: Any, softmax: Softmax) -> Absorbed:
        plgpu.wgmma(scores, query, gpu_transposed(keys.view(0)["key"]))
        _pass_turn(group)
        return absorb(0, finished(scores, 0), softmax, group.boundary_steps is not None)

    def step(index: Array, state: tuple[Array, Softmax, Array], masked: bool) -> Any:
        out, softmax, weights = state
        columns = keys.view(index)

        def overlapped(total: Any, scores: Any) -> Absorbed:
            plgpu.wgmma(scores, query, gpu_transposed(columns["key"]))
            plgpu.wgmma(total, weights, values.wait(index - 1)["value"])
            _pass_turn(group)
            return absorb(index, finished(scores, 1), softmax, masked)

        _wait_for_turn(group)
        out, (softmax, decay, fresh) = gpu_accumulate(
            overlapped, out, scores_type, interpret=group.sweep.interpret
        )
        out = lax.optimization_barrier(out)
        values.release(index - 1)
        return out * spread(decay, out.shape), softmax, fresh.astype(query.dtype)

    out, softmax = _start(group)
    _start_turns(group)
    group.wait_for_rows()
    keys.wait(0)
    _wait_for_turn(group)
    softmax, decay, weights = pl.run_scoped(lambda scores: first(scores, softmax), scores_type)
    state = (out * spread(decay, out.shape), softmax, weights.astype(query.dtype))
    out, softmax, weights = group.loop(step, 1, state)
    value = values.wait(group.steps - 1)["value"]
    out = pl.run_state(lambda ref: plgpu.wgmma(ref, weights, value))(plgpu.ACC.init(out))
    values.release(group.steps - 1)
    _finish(group, lax.optimization_barrier(out), softmax)


def _start(group: Warpgroup) -> tuple[Array, Softmax]:
    """A carried partial is a softmax already under way, so merging it costs only its load."""
    rows = (WARPGROUP_ROWS,)
    if not group.carried:
        return filled(group.results["out"].shape, 0.0), Softmax(
            filled(rows, -jnp.inf), filled(rows, 0.0)
        )
    headroom = HEADROOM[group.scratch.rows["query"].dtype]
    out = group.read("out") * (2**headroom * (1 - group.sweep.rules.dropout_rate))
    return out, Softmax(group.read("lse") * LOG2_E - headroom, filled(rows, 2**headroom))


def _absorb(block: Block, products: Array, softmax: Softmax, masked: bool) -> Absorbed:
    logits, unit, _ = block.logits(products)
    if masked:
        logits = only(block.visible(), logits, -jnp.inf)
    peak = logits.max(axis=1) * unit - HEADROOM[block.columns["key"].dtype]
    base = jnp.maximum(softmax.base, peak)
    finite_base = only(base != -jnp.inf, base)
    decay = jnp.exp2(softmax.base - finite_base)
    weights = jnp.exp2(logits * unit - spread(finite_base, block.shape))
    total = softmax.total * decay + weights.sum(axis=1)
    return Softmax(base, total), decay, only(block.survivors(), weights)


def _finish(group: Warpgroup, out: Array, softmax: Softmax) -> None:
    divisor = only(softmax.total != 0, softmax.total, 1.0) * (1 - group.sweep.rules.dropout_rate)
    group.write("out", out * spread(1 / divisor, out.shape))
    group.write("lse", (softmax.base + jnp.log2(softmax.total)) / LOG2_E)


# Warpgroups start their products in turn, so that one's softmax runs under another's products.


def _start_turns(group: Warpgroup) -> None:
    pl.when(group.index == group.sweep.blocks.warpgroups - 1)(lambda: _pass_turn(group))


def _wait_for_turn(group: Warpgroup) -> None:
    plgpu.barrier_wait(group.scratch.turns.at[group.index])


def _pass_turn(group: Warpgroup) -> None:
    _, following = quotient_and_remainder(group.index + 1, group.sweep.blocks.warpgroups)
    plgpu.barrier_arrive(group.scratch.turns.at[following])
