"""GEMM-RS, residual, norm and AG-GEMM as one pipeline, in the dataflow optimiser's order."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar, Unpack, overload

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from cais_jax import dataflow
from cais_jax._base import axes
from cais_jax._base.dtypes import common, plus, widen
from cais_jax.matmuls import arguments, steps
from cais_jax.matmuls.arguments import Arrays, DTypes, Keywords, MatmulOptions, Weights
from cais_jax.matmuls.steps import Load, Reduce
from cais_jax.modes import DEFAULT_TILES, Mode
from cais_jax.norms import NORMS, Norm, for_rows, normalise
from cais_jax.switch.settings import Switch
from charm_jax._base.checks import positive_number, whole_number
from charm_jax._base.overlap import AxisName

Biases = ArrayLike | Sequence[ArrayLike | None] | None
Extra = TypeVar("Extra")


class _NormKeywords(Keywords, total=False):
    norm: Norm
    scale: ArrayLike | None
    offset: ArrayLike | None
    epsilon: float
    bias_in: ArrayLike | None
    bias_out: Biases
    tiles: int | None


@overload
def matmul_norm_matmul(
    x: ArrayLike,
    w_in: ArrayLike,
    residual: ArrayLike,
    w_out: ArrayLike,
    *,
    axis_name: AxisName,
    scatter_axis: int,
    **options: Unpack[_NormKeywords],
) -> tuple[Array, Array]: ...
@overload
def matmul_norm_matmul(
    x: ArrayLike,
    w_in: ArrayLike,
    residual: ArrayLike,
    w_out: Sequence[ArrayLike],
    *,
    axis_name: AxisName,
    scatter_axis: int,
    **options: Unpack[_NormKeywords],
) -> tuple[Arrays, Array]: ...
def matmul_norm_matmul(
    x: ArrayLike,
    w_in: ArrayLike,
    residual: ArrayLike,
    w_out: Weights,
    *,
    axis_name: AxisName,
    scatter_axis: int,
    norm: Norm = "layer",
    scale: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    epsilon: float = 1e-5,
    bias_in: ArrayLike | None = None,
    bias_out: Biases = None,
    tiles: int | None = None,
    mode: Mode = "overlap",
    switch: Switch | None = None,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    partial_dtype: DTypeLike | None = None,
) -> tuple[Array | Arrays, Array]:
    """The end of one tensor-parallel sub-layer and the start of the next. Returns ``(y, stream)``::

        stream = residual + matmul_reduce_scatter(x, w_in) + bias_in     # [T/t, D]
        y = all_gather_matmul(norm(stream) * scale + offset, w_out) + bias_out    # [T, F/t]

    Each device's rows are cut into ``tiles`` bands. A band is normalised and gathered as soon as it
    is summed, while the next is being reduced. The backward pass is the same pipeline.

    Args:
        x: ``[..., K/t]``, with all the rows of ``scatter_axis``.
        w_in: ``[K/t, D]``.
        residual: ``[..., D]``, with this device's rows. ``stream`` has its shape and dtype.
        w_out: ``[D, F/t]``, or a tuple of such weights, which makes ``y`` a tuple.
        scatter_axis: The axis that is scattered and gathered again: any of ``x`` but the last.
        norm: ``"layer"`` or ``"rms"``, over the last axis. It is computed in float32 and gathered
            in the dtype of ``x @ w_out``.
        scale, offset: The norm's parameters, ``[D]``, the same on every device of the axis.
        epsilon: Added to the variance; a Python number.
        bias_in: ``[D]``, the same on every device of the axis; added once, after the sum.
        bias_out: ``[F/t]``, or for a tuple of weights a tuple of biases or Nones.
        tiles: By default 2. ``mode="barrier"`` has only 1.
        preferred_element_type: The dtype of ``y``.

    The other arguments are `all_gather_matmul`'s.
    """
    x, residual = jnp.asarray(x), jnp.asarray(residual)
    axis = arguments.leading_axis("scatter_axis", scatter_axis, x)
    options = arguments.options_for(axis_name, axis, mode, switch, precision, partial_dtype)
    axes.check_divides(x, axis, axis_name)
    if norm not in NORMS:
        raise ValueError(f"unknown norm {norm!r}; use 'layer' or 'rms'")
    if arguments.is_many(w_in):
        raise ValueError("w_in is a tuple, but there is one residual stream; pass one weight")
    (w_in,) = arguments.weight_tuple("w_in", w_in, x.shape[-1])
    width = w_in.shape[1]
    ws_out = arguments.weight_tuple("w_out", w_out, width)
    _check_stream(options, x, w_in, residual, ws_out)
    vectors = _Vectors(
        _vector("bias_in", bias_in, width),
        _vector("scale", scale, width),
        _vector("offset", offset, width),
    )
    biases = _output_biases(bias_out, ws_out, arguments.is_many(w_out))
    fused = _Fused(
        options,
        norm=norm,
        epsilon=positive_number("epsilon", epsilon, or_zero=True),
        tiles=_tile_count(tiles, mode, residual.shape[axis]),
        normed_dtype=common(x, *ws_out),
        dtypes=tuple(arguments.result_dtype(x, w, preferred_element_type) for w in ws_out),
    )
    operands = axes.vary_together((x, w_in, residual, vectors, ws_out), axis_name)
    ys, stream = _apply(fused, operands)
    ys = tuple(y if b is None else y + for_rows(b, y) for y, b in zip(ys, biases, strict=True))
    return (ys if arguments.is_many(w_out) else ys[0]), stream


def _check_stream(
    options: MatmulOptions, x: Array, w_in: Array, residual: Array, ws: Arrays
) -> None:
    shape = [*x.shape[:-1], w_in.shape[1]]
    shape[options.axis] //= options.devices
    if residual.shape != tuple(shape):
        raise ValueError(
            f"residual has shape {residual.shape} but this device's rows of x @ w_in have "
            f"{tuple(shape)}; shard its axis {options.axis} over {options.axis_name!r}"
        )
    for array in (x, w_in, residual, *ws):
        if not jnp.issubdtype(array.dtype, jnp.floating):
            raise ValueError(f"a norm needs floats, not {array.dtype}; cast to jnp.float32")


def _vector(name: str, value: ArrayLike | None, width: int) -> Array | None:
    if value is None:
        return None
    value = jnp.asarray(value)
    if value.shape != (width,):
        raise ValueError(f"{name} has shape {value.shape} on each device; make it ({width},)")
    return value if jnp.issubdtype(value.dtype, jnp.floating) else value.astype(jnp.float32)


def _output_biases(bias: Biases, ws: Arrays, many: bool) -> list[Array | None]:
    if bias is None:
        return [None] * len(ws)
    biases = bias if isinstance(bias, Sequence) else (bias,)
    if arguments.is_many(bias) != many or len(biases) != len(ws):
        wanted = f"a tuple of {len(ws)} biases or Nones" if many else "one array"
        raise ValueError(f"bias_out does not match w_out; pass {wanted}")
    return [_vector("bias_out", b, w.shape[1]) for b, w in zip(biases, ws, strict=True)]


def _tile_count(tiles: int | None, mode: Mode, rows: int) -> int:
    if tiles is None:
        return 1 if mode == "barrier" else max(1, min(DEFAULT_TILES, rows))
    # With no rows any count is as good as another, so that an empty batch needs no other call.
    tiles = whole_number("tiles", tiles, 1, rows or None)
    if mode == "barrier" and tiles != 1:
        raise ValueError(f"mode='barrier' runs whole matmuls, not tiles={tiles}; pass tiles=None")
    return tiles if rows else 1


class _Vectors(NamedTuple):
    bias: Array | None
    scale: Array | None
    offset: Array | None


@dataclasses.dataclass(frozen=True)
class _Fused:
    options: MatmulOptions
    norm: Norm
    epsilon: float
    tiles: int
    normed_dtype: jnp.dtype
    dtypes: DTypes

    def normalise(self, stream: Array, scale: Array | None, offset: Array | None) -> Array:
        return normalise(stream, scale, offset, norm=self.norm, epsilon=self.epsilon)

    def band(self, x: Array, band: int, shards: int = 1) -> Array:
        """One band of each of the ``shards`` devices' rows that ``x`` holds."""
        axis = self.options.axis
        rows = x.shape[axis] // shards
        by_shard = x.reshape(*x.shape[:axis], shards, rows, *x.shape[axis + 1 :])
        start, stop = dataflow.band_rows(band, self.tiles, rows)
        return lax.collapse(lax.slice_in_dim(by_shard, start, stop, axis=axis + 1), axis, axis + 2)

    def join(self, bands: Sequence[Array], shards: int = 1) -> Array:
        """The inverse of `band`."""
        axis = self.options.axis
        by_shard = [
            x.reshape(*x.shape[:axis], shards, x.shape[axis] // shards, *x.shape[axis + 1 :])
            for x in bands
        ]
        return lax.collapse(jnp.concatenate(by_shard, axis + 1), axis, axis + 2)


# x, w_in, the residual or the stream, the vectors and ws_out; or the cotangents of those.
_Operands = tuple[Array, Array, Array, _Vectors, Arrays]


def _pipeline(
    fused: _Fused,
    reduce: Reduce,
    middle: Callable[[int, Array], tuple[Array, Extra]],
    load: Callable[[Array], Load],
) -> tuple[Arrays, list[Extra]]:
    """Runs the order. ``middle(band, sum)`` gives the rows to gather, and an extra to keep."""
    devices = fused.options.devices
    shards: dict[int, Array] = {}
    sums: dict[int, Array] = {}
    loaded: dict[int, Arrays] = {}
    extras: dict[int, Extra] = {}
    for step in dataflow.optimise(dataflow.sublayer(fused.tiles)).steps:
        reducing = loading = None
        if step.reduce:
            xs = tuple(fused.band(x, step.reduce.band, devices) for x in reduce.xs)
            reducing = Reduce(xs, reduce.ws)
        if step.load:
            loading = load(shards[step.load.band])
        total, outputs = steps.run(fused.options, reducing, loading)
        if step.reduce and total is not None:
            sums[step.reduce.band] = total
        if step.load:
            loaded[step.load.band] = outputs
        for tile in step.local:
            shards[tile.band], extras[tile.band] = middle(tile.band, sums[tile.band])
    bands = range(fused.tiles)
    by_output = zip(*(loaded[band] for band in bands), strict=True)
    return tuple(fused.join(parts, devices) for parts in by_output), [
        extras[band] for band in bands
    ]


def _project(fused: _Fused, operands: _Operands, keep: bool) -> tuple[Arrays, Array]:
    """The products, followed with ``keep`` by the gathered norm, and the stream."""
    x, w_in, residual, vectors, ws_out = operands

    def middle(band: int, total: Array) -> tuple[Array, Array]:
        total = total if vectors.bias is None else total + for_rows(vectors.bias, total)
        stream = plus(total, fused.band(residual, band)).astype(residual.dtype)
        normed = fused.normalise(stream, vectors.scale, vectors.offset)
        return normed.astype(fused.normed_dtype), stream

    outputs, streams = _pipeline(
        fused, Reduce((x,), (w_in,)), middle, lambda rows: Load(rows, ws_out, fused.dtypes, keep)
    )
    return outputs, fused.join(streams)


def _forward(
    fused: _Fused, operands: _Operands
) -> tuple[tuple[Arrays, Array], tuple[_Operands, Array]]:
    x, w_in, _, vectors, ws_out = operands
    (*ys, normed), stream = _project(fused, operands, keep=True)
    return (tuple(ys), stream), ((x, w_in, stream, vectors, ws_out), normed)


def _backward(
    fused: _Fused, saved: tuple[_Operands, Array], cotangents: tuple[Arrays, Array]
) -> tuple[_Operands]:
    (x, w_in, stream, vectors, ws_out), normed = saved
    dys, dstream = cotangents
    wide = jax.tree.map(widen, vectors)

    def middle(band: int, dnormed: Array) -> tuple[Array, tuple[Array, _Vectors]]:
        rows = widen(fused.band(stream, band))
        output, pull_back = jax.vjp(fused.normalise, rows, wide.scale, wide.offset)
        drows, dscale, doffset = pull_back(dnormed.astype(output.dtype))
        drows += widen(fused.band(dstream, band))
        dbias = None if vectors.bias is None else drows.sum(tuple(range(drows.ndim - 1)))
        extra = drows.astype(stream.dtype), _Vectors(dbias, dscale, doffset)
        return drows.astype(common(x, w_in)), extra

    (dx, dsum), extras = _pipeline(
        fused,
        Reduce(dys, steps.transposed(ws_out)),
        middle,
        lambda rows: Load(rows, (w_in.T,), (x.dtype,), keep=True),
    )
    dresiduals, dvectors = zip(*extras, strict=True)
    gradient = functools.partial(steps.weight_gradient, fused.options)
    gradients = (
        dx,
        gradient(x, dsum, w_in),
        fused.join(dresiduals),
        jax.tree.map(lambda v, *terms: jnp.stack(terms).sum(0).astype(v.dtype), vectors, *dvectors),
        tuple(gradient(normed, dy, w) for dy, w in zip(dys, ws_out, strict=True)),
    )
    return (gradients,)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _apply(fused: _Fused, operands: _Operands) -> tuple[Arrays, Array]:
    return _project(fused, operands, keep=False)


_apply.defvjp(_forward, _backward)
