"""One step of a collective matmul, with its gradient.

The transpose of a reduce-scatter is an all-gather, and the reverse. So a step's backward pass is
another step, and a mode has to implement only the forward one.
"""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values

from cais_jax.matmuls import local
from cais_jax.matmuls.local import GatherOperands, ScatterOperands
from cais_jax.matmuls.modes.interface import StepResults
from cais_jax.matmuls.modes.table import implementation
from cais_jax.matmuls.options import Arrays, DTypes, MatmulOptions
from charm_jax._base import compat
from charm_jax._base.compat import equations, spmd_vmap


@dataclasses.dataclass(frozen=True)
class StepOptions:
    """The static arguments of a step.

    Attributes:
        forward, backward: The options of each pass, which may send partial sums in different
            dtypes.
        total: The dtype of the scattered sum.
        total_cotangent: The dtype in which that sum's cotangent is gathered; by default ``total``.
        products: The dtype of the gathered rows' product with each weight.
    """

    forward: MatmulOptions
    backward: MatmulOptions
    total: jnp.dtype | None = None
    total_cotangent: jnp.dtype | None = None
    products: DTypes = ()


# The reduce-scatter's operands, the shard to gather, and its weights. Either half may be absent.
_Operands = tuple[ScatterOperands | None, Array | None, Arrays]
# The residuals: those operands with the shard gathered, and a flag that says whether all of the
# gather's weights are differentiated. The flag is an array's length (2 for yes), because a static
# leaf would go stale: JAX keeps one tree of residuals for all the ways in which a cached call was
# differentiated. It only chooses how to schedule the backward pass, and changes no gradient.
_Saved = tuple[ScatterOperands | None, Array | None, Arrays, Array]


# Jitted, since a `shard_map` that runs eagerly refuses a custom VJP with symbolic zeros.
@functools.partial(jax.jit, static_argnums=0)
def run_step(
    options: StepOptions, scatter: ScatterOperands | None, shard: Array | None, ws: Arrays
) -> StepResults:
    """This device's rows of ``scatter``'s sum, and ``all_gather(shard) @ w`` for each ``w``.

    Either ``scatter`` or ``shard`` may be None. It is differentiable in reverse mode.
    """
    operands = scatter, shard, () if shard is None else ws
    results = [dtype for dtype in (options.total, *options.products) if dtype is not None]
    for each in (options.forward, options.backward):
        implementation(each.mode).check(each, jax.tree.leaves(operands), results)
    return spmd_vmap.call_custom_vjp(functools.partial(_step, options), operands)


def _worth_joining(options: StepOptions, gathered_rows: int, ws: Arrays) -> bool:
    """Whether to concatenate the weights once, here, and multiply by them as one."""
    if len(ws) < 2 or len(set(zip((w.dtype for w in ws), options.products, strict=True))) > 1:
        return False
    return implementation(options.forward.mode).concatenates_weights(gathered_rows, len(ws[0]))


def _join(arrays: Arrays) -> Arrays:
    return (jnp.concatenate(arrays, axis=-1),)


def _split(wide: Array, ws: Arrays) -> Arrays:
    return tuple(lax.split(wide, [w.shape[1] for w in ws], axis=wide.ndim - 1))


def _run(options: StepOptions, operands: _Operands, keep: bool) -> StepResults:
    scatter, shard, ws = operands
    gather, joined = None, False
    if shard is not None:
        joined = _worth_joining(options, math.prod(shard.shape[:-1]) * options.forward.devices, ws)
        dtypes = options.products[:1] if joined else options.products
        gather = GatherOperands(shard, _join(ws) if joined else ws, dtypes, keep)
    total, outputs = implementation(options.forward.mode).step(options.forward, scatter, gather)
    if joined:
        outputs = (*_split(outputs[0], ws), *outputs[1:])
    return None if total is None else total.astype(options.total), outputs


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _step(options: StepOptions, operands: _Operands) -> StepResults:
    return _run(options, operands, keep=False)


def _forward(options: StepOptions, primals: Any) -> tuple[StepResults, _Saved]:
    flag = jnp.zeros(1 + all(w.perturbed for w in primals[2]), bool)
    scatter, _, ws = operands = custom_vjp_primal_tree_values(primals)
    total, outputs = _run(options, operands, keep=True)
    return (total, outputs[: len(ws)]), (scatter, outputs[-1] if ws else None, ws, flag)


def _backward(static: StepOptions, saved: _Saved, cotangents: Any) -> tuple[_Operands]:
    (scatter, gathered, ws, flag), options = saved, static.backward
    dtotal, dys = jax.tree.map(_instantiate, cotangents)
    mode, trained = implementation(options.mode), len(flag) == 2
    joined = gathered is not None and _worth_joining(static, math.prod(gathered.shape[:-1]), ws)
    wide_dys, wide_ws = (_join(dys), _join(ws)) if joined else (dys, ws)
    # The gather's gradient is a scatter, and below the scatter's is a gather.
    back = ScatterOperands(wide_dys, local.transposed(wide_ws)) if ws else None

    def weight_gradients(wide_dys: Arrays) -> Arrays:
        assert gathered is not None
        gradient = functools.partial(local.weight_gradient, options, gathered)
        if not trained:  # One by one, so that JAX can drop those of frozen weights.
            return tuple(map(gradient, dys, ws))
        dws = tuple(map(gradient, wide_dys, wide_ws))
        return _split(dws[0], ws) if joined else dws

    dscatter = gather = None
    if scatter:
        rows = dtotal.astype(static.total_cotangent or dtotal.dtype)
        gather = GatherOperands(
            rows, local.transposed(scatter.ws), tuple(x.dtype for x in scatter.xs), keep=True
        )
    dshard: Array | None
    if back and trained and not gather:
        dshard, dws = mode.scatter_beside(options, back, weight_gradients)
    else:
        dshard, outputs = mode.step(options, back, gather)
        dws = weight_gradients(wide_dys) if ws else ()
        if scatter:
            *dxs, dsum = outputs
            gradients = (
                local.weight_gradient(options, x, dsum, w) for x, w in zip(*scatter, strict=True)
            )
            dscatter = ScatterOperands(tuple(dxs), tuple(gradients))
    if dshard is not None and gathered is not None:
        dshard = dshard.astype(gathered.dtype)
    return ((dscatter, dshard, dws),)


def _instantiate(x: Array | SymbolicZero) -> Array:
    if not isinstance(x, SymbolicZero):
        return x
    return compat.vary(jnp.zeros(x.shape, x.dtype), equations.varying_axes_of(x.aval))


_step.defvjp(_forward, _backward, symbolic_zeros=True)
