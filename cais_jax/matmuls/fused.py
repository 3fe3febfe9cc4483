"""`matmul_norm_matmul`: two collective matmuls and the norm between them, as one pipeline."""

import functools
from collections.abc import Sequence
from typing import Unpack, overload

import jax
import jax.numpy as jnp
from jax import Array, P, lax
from jax.typing import ArrayLike, DTypeLike

from cais_jax._base import axes
from cais_jax._base.dtypes import accumulator, common, plus
from cais_jax.matmuls import arguments, global_arrays, pipeline
from cais_jax.matmuls.arguments import Keywords, Weights
from cais_jax.matmuls.local import ScatterOperands
from cais_jax.matmuls.modes.table import Mode
from cais_jax.matmuls.options import Arrays, MatmulOptions
from cais_jax.matmuls.step import StepOptions
from cais_jax.norms import NORMS, Norm, for_rows, normalise
from cais_jax.switch.settings import Switch
from charm_jax._base.checks import positive_number, whole_number
from charm_jax._base.overlap import AxisName

Biases = ArrayLike | Sequence[ArrayLike | None] | None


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
    leading_spec: P | None = None,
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
        tiles: By default 2 in ``mode="switch"`` and otherwise 1, which is all that
            ``mode="barrier"`` takes.
        preferred_element_type: The dtype of ``y``.

    The other arguments are `all_gather_matmul`'s.
    """
    x, residual = jnp.asarray(x), jnp.asarray(residual)
    axis = arguments.leading_axis("scatter_axis", scatter_axis, x)
    if norm not in NORMS:
        raise ValueError(f"unknown norm {norm!r}; use 'layer' or 'rms'")
    if arguments.is_many(w_in):
        raise ValueError("w_in is a tuple, but there is one residual stream; pass one weight")
    (w_in,) = arguments.weight_tuple("w_in", w_in, x.shape[-1])
    width = w_in.shape[1]
    ws_out = arguments.weight_tuple("w_out", w_out, width)
    named = {"bias_in": bias_in, "scale": scale, "offset": offset}
    vectors = [_vector(name, value, width) for name, value in named.items()]
    biases = _output_biases(bias_out, ws_out, arguments.is_many(w_out))
    epsilon = positive_number("epsilon", epsilon, or_zero=True)
    if sharding := global_arrays.find(axis_name, leading_spec, x, (w_in, residual, ws_out)):
        if residual.shape != (shape := (*x.shape[:-1], width)):
            raise ValueError(
                f"residual has shape {residual.shape}; give it that of x @ w_in, {shape}"
            )
        _, rows = sharding.rows(residual, axis)
        operands: global_arrays.Operands = {
            "x": (x, sharding.columns()),
            "w_in": sharding.weights("w_in", w_in, x.shape[-1], split=0),
            "residual": (residual, rows),
            "w_out": sharding.weights("w_out", w_out, width, split=1),
            "bias_out": (
                tuple(biases) if arguments.is_many(w_out) else biases[0],
                P(sharding.names),
            ),
            **{name: (vector, P()) for name, vector in zip(named, vectors, strict=True)},
        }
        return sharding.call(
            matmul_norm_matmul,
            operands,
            (sharding.columns(), rows),
            scatter_axis=axis,
            norm=norm,
            epsilon=epsilon,
            tiles=None if tiles is None else whole_number("tiles", tiles),
            **arguments.keywords(mode, switch, precision, preferred_element_type, partial_dtype),
        )
    options = arguments.options_for(axis_name, axis, mode, switch, precision, partial_dtype)
    axes.check_divides(x, axis, axis_name)
    _check_stream(options, x, w_in, residual, ws_out)
    bands = pipeline.Bands(arguments.tile_count(tiles, mode, residual.shape[axis]))
    static = StepOptions(
        options,
        options,
        total=accumulator(common(x, w_in)),
        total_cotangent=common(x, w_in),
        products=tuple(arguments.result_dtype(x, w, preferred_element_type) for w in ws_out),
    )
    scatter, residual, (bias, *parameters), ws_out = axes.vary_together(
        (ScatterOperands((x,), (w_in,)), residual, vectors, ws_out), axis_name
    )
    residuals, normed_dtype = bands.cut(residual, axis), common(x, *ws_out)
    # The backward pass starts again from the stream, which is smaller than the norm's float32.
    norm_of = jax.checkpoint(
        functools.partial(normalise, norm=norm, epsilon=epsilon), prevent_cse=False
    )

    def between(band: int, total: Array) -> tuple[Array, Arrays]:
        total = total if bias is None else total + for_rows(bias, total)
        stream = plus(total, residuals[band]).astype(residual.dtype)
        return norm_of(stream, *parameters).astype(normed_dtype), (stream,)

    ys, (streams,) = pipeline.run(static, bands, scatter, between, ws_out)
    stream = bands.join(streams, axis)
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
        raise ValueError(f"{name} has shape {value.shape}; make it ({width},)")
    return value if jnp.issubdtype(value.dtype, jnp.floating) else value.astype(jnp.float32)


def _output_biases(bias: Biases, ws: Arrays, many: bool) -> list[Array | None]:
    if bias is None:
        return [None] * len(ws)
    biases = bias if isinstance(bias, Sequence) else (bias,)
    if arguments.is_many(bias) != many or len(biases) != len(ws):
        wanted = f"a tuple of {len(ws)} biases or Nones" if many else "one array"
        raise ValueError(f"bias_out does not match w_out; pass {wanted}")
    return [_vector("bias_out", b, w.shape[1]) for b, w in zip(biases, ws, strict=True)]
