"""A step with its gradient, which is a step too: what was reduced is loaded, and the reverse."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values

from cais_jax.matmuls import local, steps
from cais_jax.matmuls.arguments import Arrays, DTypes, MatmulOptions
from cais_jax.matmuls.local import Load, Reduce
from charm_jax._base import compat
from charm_jax._base.compat import equations, spmd_vmap


@dataclasses.dataclass(frozen=True)
class StepOptions:
    """What is static in a step: each pass's options, and the dtypes of its results."""

    forward: MatmulOptions
    backward: MatmulOptions
    total: jnp.dtype | None = None
    total_cotangent: jnp.dtype | None = None  # In which it is gathered; by default the total's.
    products: DTypes = ()


# The sum's terms, and the rows to gather with their weights. Either may be absent.
_Operands = tuple[Reduce | None, Array | None, Arrays]
_Results = tuple[Array | None, Arrays]
# The operands, with the rows gathered, and an array whose length is 2 if every weight is trained.
# A static leaf would go stale: JAX keeps one tree of residuals for all the ways in which a cached
# call was differentiated. It chooses only between schedules, and no gradient depends on it.
_Saved = tuple[Reduce | None, Array | None, Arrays, Array]


# Jitted, since a `shard_map` that runs eagerly refuses a custom VJP with symbolic zeros.
@functools.partial(jax.jit, static_argnums=0)
def step(options: StepOptions, reduce: Reduce | None, shard: Array | None, ws: Arrays) -> _Results:
    """This device's rows of the sum, and the gathered ``shard`` times each of ``ws``."""
    operands = reduce, shard, () if shard is None else ws
    return spmd_vmap.call_custom_vjp(functools.partial(_step, options), operands)


def _worth_joining(options: StepOptions, gathered_rows: int, ws: Arrays) -> bool:
    """XLA joins the weights of matmuls that share their rows, and would do so in every turn."""
    if len(ws) < 2 or len(set(zip((w.dtype for w in ws), options.products, strict=True))) > 1:
        return False
    mode = options.forward.mode
    return mode == "overlap" or (mode == "auto" and gathered_rows >= len(ws[0]))


def _join(arrays: Arrays) -> Arrays:
    return (jnp.concatenate(arrays, axis=-1),)


def _split(wide: Array, ws: Arrays) -> Arrays:
    return tuple(lax.split(wide, [w.shape[1] for w in ws], axis=wide.ndim - 1))


def _run(options: StepOptions, operands: _Operands, keep: bool) -> _Results:
    reduce, shard, ws = operands
    load, joined = None, False
    if shard is not None:
        joined = _worth_joining(options, math.prod(shard.shape[:-1]) * options.forward.devices, ws)
        dtypes = options.products[:1] if joined else options.products
        load = Load(shard, _join(ws) if joined else ws, dtypes, keep)
    total, outputs = steps.run(options.forward, reduce, load)
    if joined:
        outputs = (*_split(outputs[0], ws), *outputs[1:])
    return None if total is None else total.astype(options.total), outputs


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _step(options: StepOptions, operands: _Operands) -> _Results:
    return _run(options, operands, keep=False)


def _forward(options: StepOptions, primals: Any) -> tuple[_Results, _Saved]:
    trained = jnp.zeros(1 + all(w.perturbed for w in primals[2]), bool)
    reduce, _, ws = operands = custom_vjp_primal_tree_values(primals)
    total, outputs = _run(options, operands, keep=True)
    return (total, outputs[: len(ws)]), (reduce, outputs[-1] if ws else None, ws, trained)


def _backward(static: StepOptions, saved: _Saved, cotangents: Any) -> tuple[_Operands]:
    (reduce, gathered, ws, flag), options = saved, static.backward
    dtotal, dys = jax.tree.map(_instantiate, cotangents)
    trained = len(flag) == 2
    joined = gathered is not None and _worth_joining(static, math.prod(gathered.shape[:-1]), ws)
    wide_dys, wide_ws = (_join(dys), _join(ws)) if joined else (dys, ws)
    back = Reduce(wide_dys, local.transposed(wide_ws)) if ws else None

    def weight_gradients(wide_dys: Arrays) -> Arrays:
        assert gathered is not None
        gradient = functools.partial(local.weight_gradient, options, gathered)
        if not trained:  # One by one, so that JAX can drop those of frozen weights.
            return tuple(map(gradient, dys, ws))
        dws = tuple(map(gradient, wide_dys, wide_ws))
        return _split(dws[0], ws) if joined else dws

    dreduce = load = None
    if reduce:
        rows = dtotal.astype(static.total_cotangent or dtotal.dtype)
        load = Load(rows, local.transposed(reduce.ws), tuple(x.dtype for x in reduce.xs), keep=True)
    dshard: Array | None
    if back and trained and not load:
        dshard, dws = steps.reduced_beside(options, back, weight_gradients)
    else:
        dshard, outputs = steps.run(options, back, load)
        dws = weight_gradients(wide_dys) if ws else ()
        if reduce:
            *dxs, dsum = outputs
            gradients = (
                local.weight_gradient(options, x, dsum, w) for x, w in zip(*reduce, strict=True)
            )
            dreduce = Reduce(tuple(dxs), tuple(gradients))
    if dshard is not None and gathered is not None:
        dshard = dshard.astype(gathered.dtype)
    return ((dreduce, dshard, dws),)


def _instantiate(x: Array | SymbolicZero) -> Array:
    if not isinstance(x, SymbolicZero):
        return x
    return compat.vary(jnp.zeros(x.shape, x.dtype), equations.varying_axes_of(x.aval))


_step.defvjp(_forward, _backward, symbolic_zeros=True)
