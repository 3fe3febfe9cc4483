"""The three collective matmuls. The all-gather and the reduce-scatter are each other's gradient."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Unpack, overload

import jax
import jax.numpy as jnp
from jax import Array, P, lax
from jax.typing import ArrayLike, DTypeLike

from cais_jax._base import axes
from cais_jax._base.dtypes import common, widen
from cais_jax.matmuls import arguments, global_arrays, local
from cais_jax.matmuls.arguments import Keywords, Weights
from cais_jax.matmuls.local import GatherOperands, ScatterOperands
from cais_jax.matmuls.modes.table import Mode, implementation
from cais_jax.matmuls.options import Arrays, DTypes, MatmulOptions
from cais_jax.matmuls.step import StepOptions, run_step
from cais_jax.switch.settings import Switch
from charm_jax._base import compat
from charm_jax._base.compat import spmd_vmap
from charm_jax._base.overlap import AxisName

_Pair = tuple[Array, Array]


@overload
def all_gather_matmul(
    x: ArrayLike,
    w: ArrayLike,
    *,
    axis_name: AxisName,
    gather_axis: int,
    **options: Unpack[Keywords],
) -> Array: ...
@overload
def all_gather_matmul(
    x: ArrayLike,
    w: Sequence[ArrayLike],
    *,
    axis_name: AxisName,
    gather_axis: int,
    **options: Unpack[Keywords],
) -> Arrays: ...
def all_gather_matmul(
    x: ArrayLike,
    w: Weights,
    *,
    axis_name: AxisName,
    gather_axis: int,
    mode: Mode = "overlap",
    switch: Switch | None = None,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    partial_dtype: DTypeLike | None = None,
    leading_spec: P | None = None,
) -> Array | Arrays:
    """``[T/t, K] @ [K, F/t] -> [T, F/t]``: gathers ``x`` over ``t`` devices and multiplies.

    Inside ``jax.shard_map``, with ``check_vma`` on or off, values and reverse-mode gradients are
    those of ``lax.all_gather(x, axis_name, axis=gather_axis, tiled=True) @ w``. Outside it the
    arrays are global, they are sharded as the shapes above say, and the result is ``x @ w``.

    Args:
        x: ``[..., K]``, this device's rows.
        w: ``[K, F]``, or a tuple of such weights, which share one gather and give a tuple.
        axis_name: The mesh axis, or a tuple of them.
        gather_axis: Any axis of ``x`` but the last.
        mode: ``"barrier"`` runs XLA's collective and a whole matmul in turn. ``"overlap"`` hides
            ``ppermute``s behind tiles of the matmul. ``"switch"`` sends every remote line through
            an emulated merge unit, for study rather than speed. ``"auto"`` takes ``"overlap"`` for
            each pass in which a model says that it gains, and otherwise ``"barrier"``.
            ``"nvlink"`` is one Pallas kernel that reaches its peers' memory, for 16-bit operands on
            one node of Hopper GPUs.
        switch: The settings of ``mode="switch"``; an error in the other modes.
        precision: As in ``jnp.matmul``.
        preferred_element_type: The result's dtype, by default that of ``x @ w``. Products are
            accumulated in at least float32 whatever it is.
        partial_dtype: The dtype in which partial sums travel, here in the backward pass. The
            default is float32; ``jnp.bfloat16`` halves the bytes and rounds each device's term.
        leading_spec: For global arrays, how the mesh's other axes shard the leading axes of ``x``,
            as in ``P("data")``. Explicit axes show this themselves, and Auto ones don't.
    """
    x = jnp.asarray(x)
    axis = arguments.leading_axis("gather_axis", gather_axis, x)
    if sharding := global_arrays.find(axis_name, leading_spec, x, w):
        keywords = arguments.keywords(
            mode, switch, precision, preferred_element_type, partial_dtype
        )
        operands = {
            "x": sharding.rows(x, axis),
            "w": sharding.weights("w", w, x.shape[-1], split=1),
        }
        return sharding.call(
            all_gather_matmul, operands, sharding.columns(), gather_axis=axis, **keywords
        )
    options = arguments.options_for(axis_name, axis, mode, switch, precision, partial_dtype)
    x, ws, dtypes = _operands(x, w, axis_name, preferred_element_type)
    _, products = run_step(StepOptions(options, options, products=dtypes), None, x, ws)
    return products if arguments.is_many(w) else products[0]


@overload
def matmul_reduce_scatter(
    x: ArrayLike,
    w: ArrayLike,
    *,
    axis_name: AxisName,
    scatter_axis: int,
    **options: Unpack[Keywords],
) -> Array: ...
@overload
def matmul_reduce_scatter(
    x: ArrayLike,
    w: Sequence[ArrayLike],
    *,
    axis_name: AxisName,
    scatter_axis: int,
    **options: Unpack[Keywords],
) -> Arrays: ...
def matmul_reduce_scatter(
    x: ArrayLike,
    w: Weights,
    *,
    axis_name: AxisName,
    scatter_axis: int,
    mode: Mode = "overlap",
    switch: Switch | None = None,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    partial_dtype: DTypeLike | None = None,
    leading_spec: P | None = None,
) -> Array | Arrays:
    """``[T, K/t] @ [K/t, F] -> [T/t, F]``: multiplies, sums over devices and keeps a share.

    Equals ``lax.psum_scatter(x @ w, axis_name, scatter_dimension=scatter_axis, tiled=True)``,
    summed in float32. ``scatter_axis`` is any axis of ``x`` but the last, and must divide among the
    devices. A tuple of weights gives a tuple. The other arguments are `all_gather_matmul`'s.
    """
    x = jnp.asarray(x)
    axis = arguments.leading_axis("scatter_axis", scatter_axis, x)
    if sharding := global_arrays.find(axis_name, leading_spec, x, w):
        keywords = arguments.keywords(
            mode, switch, precision, preferred_element_type, partial_dtype
        )
        operands = {
            "x": (x, sharding.columns()),
            "w": sharding.weights("w", w, x.shape[-1], split=0),
        }
        _, rows = sharding.rows(x, axis)
        return sharding.call(matmul_reduce_scatter, operands, rows, scatter_axis=axis, **keywords)
    options = arguments.options_for(axis_name, axis, mode, switch, precision, partial_dtype)
    axes.check_divides(x, axis, axis_name)
    x, ws, dtypes = _operands(x, w, axis_name, preferred_element_type)
    sums = _as_one_weight(functools.partial(_scatter, options), x, ws, dtypes)
    return sums if arguments.is_many(w) else sums[0]


@overload
def matmul_all_reduce(
    x: ArrayLike, w: ArrayLike, *, axis_name: AxisName, **options: Unpack[Keywords]
) -> Array: ...
@overload
def matmul_all_reduce(
    x: ArrayLike, w: Sequence[ArrayLike], *, axis_name: AxisName, **options: Unpack[Keywords]
) -> Arrays: ...
def matmul_all_reduce(
    x: ArrayLike,
    w: Weights,
    *,
    axis_name: AxisName,
    mode: Mode = "overlap",
    switch: Switch | None = None,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    partial_dtype: DTypeLike | None = None,
    leading_spec: P | None = None,
) -> Array | Arrays:
    """``[..., K/t] @ [K/t, F] -> [..., F]``: multiplies and sums over devices.

    Equals ``lax.psum(x @ w, axis_name)``, summed in float32, and like it is typed as equal on all
    devices. Any number of rows will do. A tuple of weights gives a tuple. The other arguments are
    `all_gather_matmul`'s.
    """
    x = jnp.asarray(x)
    if x.ndim == 0:
        raise ValueError("x is a scalar; make it [..., K]")
    if sharding := global_arrays.find(axis_name, leading_spec, x, w):
        keywords = arguments.keywords(
            mode, switch, precision, preferred_element_type, partial_dtype
        )
        operands = {
            "x": (x, sharding.columns()),
            "w": sharding.weights("w", w, x.shape[-1], split=0),
        }
        return sharding.call(matmul_all_reduce, operands, sharding.whole(), **keywords)
    options = arguments.options_for(axis_name, 0, mode, switch, precision, partial_dtype)
    x, ws, dtypes = _operands(x, w, axis_name, preferred_element_type)
    rows = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
    check_vma = bool(axes.checked_axes(axis_name))

    def reduction(dtype: jnp.dtype, x: Array, w: Array) -> Array:
        summed = functools.partial(_all_reduce, options, check_vma, dtype)
        return spmd_vmap.call_custom_vjp(summed, x, w)

    sums = _as_one_weight(reduction, rows, ws, dtypes)
    sums = tuple(y.reshape(*x.shape[:-1], y.shape[-1]) for y in sums)
    return sums if arguments.is_many(w) else sums[0]


def _operands(
    x: Array, w: Weights, axis_name: AxisName, preferred: DTypeLike | None
) -> tuple[Array, Arrays, DTypes]:
    ws = arguments.weight_tuple("w", w, x.shape[-1])
    dtypes = tuple(arguments.result_dtype(x, weight, preferred) for weight in ws)
    x, *rest = arguments.differentiable((x, *ws), dtypes)
    x, ws = axes.vary_together((x, tuple(rest)), axis_name)
    return x, ws, dtypes


def _as_one_weight(
    reduction: Callable[[jnp.dtype, Array, Array], Array], x: Array, ws: Arrays, dtypes: DTypes
) -> Arrays:
    """Runs ``reduction`` once on the weights concatenated, so that they share their transfers."""
    if len(ws) == 1:
        return (reduction(dtypes[0], x, ws[0]),)
    wide = reduction(
        common(*dtypes), x, jnp.concatenate([w.astype(common(*ws)) for w in ws], axis=1)
    )
    parts = lax.split(wide, [w.shape[1] for w in ws], axis=wide.ndim - 1)
    return tuple(part.astype(dtype) for part, dtype in zip(parts, dtypes, strict=True))


def _scatter(options: MatmulOptions, dtype: jnp.dtype, x: Array, w: Array) -> Array:
    total, _ = run_step(StepOptions(options, options, dtype), ScatterOperands((x,), (w,)), None, ())
    assert total is not None
    return total


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1, 2))
def _all_reduce(
    options: MatmulOptions, check_vma: bool, dtype: jnp.dtype, x: Array, w: Array
) -> Array:
    return _all_reduce_forward(options, check_vma, dtype, x, w)[0]


def _all_reduce_forward(
    options: MatmulOptions, check_vma: bool, dtype: jnp.dtype, x: Array, w: Array
) -> tuple[Array, _Pair]:
    mode = implementation(options.mode)
    mode.check(options, (x, w), [dtype])
    if not mode.splits_all_reduce(options, ScatterOperands((x,), (w,))):
        total = lax.psum(local.partial_sum(options, (x,), (w,)), options.axis_name)
        return total.astype(dtype), (x, w)
    shard, _ = mode.step(options, ScatterOperands((_pad_rows(options, x),), (w,)), None)
    assert shard is not None
    return mode.all_gather(options, shard.astype(dtype), check_vma)[: len(x)], (x, w)


def _all_reduce_backward(
    options: MatmulOptions, check_vma: bool, _dtype: jnp.dtype, saved: _Pair, dy: Array
) -> _Pair:
    x, w = saved
    if check_vma:
        dy = compat.vary(dy, compat.varying_axes(x))
        dx = local.matmul(options, dy, w.T).astype(x.dtype)
        return dx, local.weight_gradient(options, x, dy, w)
    # Without check_vma each device holds a term of the cotangent, as in the transpose of psum.
    mode = implementation(options.mode)
    shard = mode.reduce_scatter(options, widen(_pad_rows(options, dy))).astype(dy.dtype)
    _, (dx, dy) = mode.step(options, None, GatherOperands(shard, (w.T,), (x.dtype,), keep=True))
    return dx[: len(x)], local.weight_gradient(options, x, dy[: len(x)], w)


_all_reduce.defvjp(_all_reduce_forward, _all_reduce_backward)


def _pad_rows(options: MatmulOptions, x: Array) -> Array:
    """Pads the rows to a multiple of the devices. XLA gathers no empty axis, so each gets one."""
    missing = -len(x) % options.devices if len(x) else options.devices
    return jnp.pad(x, ((0, missing), (0, 0)))
