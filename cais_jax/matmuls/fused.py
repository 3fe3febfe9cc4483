"""GEMM-RS, residual, norm and AG-GEMM as one pipeline, in the dataflow optimiser's order."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from cais_jax import dataflow
from cais_jax._base import axes
from cais_jax._base.dtypes import widen
from cais_jax.matmuls import arguments, steps
from cais_jax.matmuls.steps import Arrays, Load, Options, Reduce
from cais_jax.modes import DEFAULT_TILES
from cais_jax.norms import NORMS, Norm, normalise
from cais_jax.switch.settings import Switch
from charm_jax._base.overlap import AxisName


def matmul_norm_matmul(
    x: Array,
    w_in: Array,
    residual: Array,
    w_out: Array | Sequence[Array],
    *,
    axis_name: AxisName,
    scatter_axis: int,
    norm: Norm = "layer",
    scale: Array | None = None,
    offset: Array | None = None,
    epsilon: float = 1e-5,
    bias_in: Array | None = None,
    bias_out: Array | Sequence[Array | None] | None = None,
    tiles: int | None = None,
    mode: str = "overlap",
    switch: Switch | None = None,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    partial_dtype: DTypeLike | None = None,
) -> tuple[Any, Array]:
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
    options = steps.options_for(axis_name, axis, mode, switch, precision, partial_dtype)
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
        epsilon=float(epsilon),
        tiles=_tile_count(tiles, mode, residual.shape[axis]),
        normed_dtype=jnp.result_type(x, *ws_out),
        dtypes=tuple(arguments.result_dtype(x, w, preferred_element_type) for w in ws_out),
    )
    operands = axes.vary_together((x, w_in, residual, vectors, ws_out), axis_name)
    ys, stream = _apply(fused, *operands)
    ys = tuple(y if b is None else y + b.astype(y.dtype) for y, b in zip(ys, biases, strict=True))
    return (ys if arguments.is_many(w_out) else ys[0]), stream


def _check_stream(options: Options, x: Array, w_in: Array, residual: Array, ws: Arrays) -> None:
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


def _vector(name: str, value: Any, width: int) -> Array | None:
    if value is None:
        return None
    value = jnp.asarray(value)
    if value.shape != (width,):
        raise ValueError(f"{name} has shape {value.shape} on each device; make it ({width},)")
    return value if jnp.issubdtype(value.dtype, jnp.floating) else value.astype(jnp.float32)


def _output_biases(bias: Any, ws: Arrays, many: bool) -> list[Array | None]:
    if bias is None:
        return [None] * len(ws)
    if arguments.is_many(bias) != many or (many and len(bias) != len(ws)):
        wanted = f"a tuple of {len(ws)} biases or Nones" if many else "one array"
        raise ValueError(f"bias_out does not match w_out; pass {wanted}")
    biases = bias if many else (bias,)
    return [_vector("bias_out", b, w.shape[1]) for b, w in zip(biases, ws, strict=True)]


def _tile_count(tiles: int | None, mode: str, rows: int) -> int:
    if tiles is None:
        return 1 if mode == "barrier" else max(1, min(DEFAULT_TILES, rows))
    if mode == "barrier" and tiles != 1:
        raise ValueError(f"mode='barrier' runs whole matmuls, not tiles={tiles}; pass tiles=None")
    if not isinstance(tiles, int) or not 1 <= tiles <= rows:
        raise ValueError(f"tiles={tiles!r} can't cut a device's {rows} rows; use 1 to {rows}")
    return tiles


class _Vectors(NamedTuple):
    bias: Array | None
    scale: Array | None
    offset: Array | None


@dataclasses.dataclass(frozen=True)
class _Fused:
    options: Options
    norm: Norm
    epsilon: float
    tiles: int
    normed_dtype: jnp.dtype
    dtypes: tuple[jnp.dtype, ...]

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


class _Piped(NamedTuple):
    products: Arrays
    gathered: Any
    extras: list[Any]


def _pipeline(
    fused: _Fused,
    reduce: Reduce,
    middle: Callable[[int, Array], tuple[Array, Any]],
    load: Callable[[Array], Load],
) -> _Piped:
    """Runs the order. ``middle(band, sum)`` gives the rows to gather, and an extra to keep."""
    devices = fused.options.devices
    shards: dict[int, Array] = {}
    sums, extras, loaded = {}, {}, {}
    for step in dataflow.optimise(dataflow.sublayer(fused.tiles)).steps:
        reducing = loading = None
        if step.reduce:
            xs = tuple(fused.band(x, step.reduce.band, devices) for x in reduce.xs)
            reducing = Reduce(xs, reduce.ws)
        if step.load:
            loading = load(shards[step.load.band])
        result = steps.run(fused.options, reducing, loading)
        if step.reduce:
            sums[step.reduce.band] = result.total
        if step.load:
            loaded[step.load.band] = (result.products, result.gathered)
        for tile in step.local:
            shards[tile.band], extras[tile.band] = middle(tile.band, sums[tile.band])
    bands = range(fused.tiles)
    products, gathered = jax.tree.map(
        lambda *parts: fused.join(parts, devices), *(loaded[band] for band in bands)
    )
    return _Piped(products, gathered, [extras[band] for band in bands])


def _forward(
    fused: _Fused,
    x: Array,
    w_in: Array,
    residual: Array,
    vectors: _Vectors,
    ws_out: Arrays,
    keep: bool = True,
) -> tuple[tuple[Arrays, Array], Any]:
    def middle(band: int, total: Array) -> tuple[Array, Array]:
        total = total if vectors.bias is None else total + vectors.bias
        stream = (total + fused.band(residual, band)).astype(residual.dtype)
        normed = fused.normalise(stream, vectors.scale, vectors.offset)
        return normed.astype(fused.normed_dtype), stream

    ys, gathered, streams = _pipeline(
        fused, Reduce((x,), (w_in,)), middle, lambda rows: Load(rows, ws_out, fused.dtypes, keep)
    )
    stream = fused.join(streams)
    return (ys, stream), (x, w_in, stream, vectors, ws_out, gathered)


def _backward(fused: _Fused, saved: Any, cotangents: tuple[Arrays, Array]) -> tuple[Any, ...]:
    x, w_in, stream, vectors, ws_out, normed = saved
    dys, dstream = cotangents
    wide = jax.tree.map(widen, vectors)

    def middle(band: int, dnormed: Array) -> tuple[Array, Any]:
        rows = widen(fused.band(stream, band))
        output, pull_back = jax.vjp(fused.normalise, rows, wide.scale, wide.offset)
        drows, dscale, doffset = pull_back(dnormed.astype(output.dtype))
        drows += fused.band(dstream, band)
        dbias = None if vectors.bias is None else drows.sum(tuple(range(drows.ndim - 1)))
        extra = drows.astype(stream.dtype), _Vectors(dbias, dscale, doffset)
        return drows.astype(jnp.result_type(x, w_in)), extra

    (dx,), dsum, extras = _pipeline(
        fused,
        Reduce(dys, steps.transposed(ws_out)),
        middle,
        lambda rows: Load(rows, (w_in.T,), (x.dtype,), keep=True),
    )
    dresiduals, dvectors = zip(*extras, strict=True)
    gradient = functools.partial(steps.weight_gradient, fused.options)
    return (
        dx,
        gradient(x, dsum, w_in),
        fused.join(dresiduals),
        jax.tree.map(lambda v, *terms: jnp.stack(terms).sum(0).astype(v.dtype), vectors, *dvectors),
        tuple(gradient(normed, dy, w) for dy, w in zip(dys, ws_out, strict=True)),
    )


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _apply(
    fused: _Fused, x: Array, w_in: Array, residual: Array, vectors: _Vectors, ws_out: Arrays
) -> tuple[Arrays, Array]:
    return _forward(fused, x, w_in, residual, vectors, ws_out, keep=False)[0]


_apply.defvjp(_forward, _backward)
