"""Checks the arguments of an attention call, and brings them to one form."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from charm_jax import masks, schedules
from charm_jax._base import integers
from charm_jax._base.checks import flag, positive_number, real_number
from charm_jax._base.options import check_head_groups, checked_dtype, uncut_window, window
from charm_jax._base.overlap import AxisName
from charm_jax._base.promotion import wide
from charm_jax.attention.keywords import Implementation, SegmentIds, WindowSize
from charm_jax.cluster.topology import Topology
from charm_jax.executor.job import Context, Operands
from charm_jax.kernels import table
from charm_jax.kernels.interface import KernelConfig
from charm_jax.layouts import Layout
from charm_jax.masks import Bias, Mask
from charm_jax.masks.bias import widened
from charm_jax.masks.mask import broadcast_to_call, check_block_tables, with_known_tables
from charm_jax.schedules import Schedule, ScheduleLike
from charm_jax.sharding.meshes import AnyMesh


@dataclass(frozen=True, kw_only=True, eq=False)
class Arguments:
    """What comes with query, key and value, as the caller gave it. See `dot_product_attention`."""

    bias: ArrayLike | Bias | None = None
    mask: ArrayLike | Mask | None = None
    scale: ArrayLike | None = None
    is_causal: bool = False
    query_seq_lengths: ArrayLike | None = None
    key_value_seq_lengths: ArrayLike | None = None
    local_window_size: WindowSize | None = None
    implementation: Implementation = None
    return_residual: bool = False
    segment_ids: SegmentIds | None = None
    query_offset: ArrayLike = 0
    logits_soft_cap: float | None = None
    alibi_slopes: ArrayLike | None = None
    sinks: ArrayLike | None = None
    dropout_rate: float = 0.0
    dropout_rng: Array | None = None
    mesh: AnyMesh | None = None
    axis_name: AxisName | None = None
    batch_axis_name: AxisName | None = None
    head_axis_name: AxisName | None = None
    schedule: ScheduleLike = "auto"
    layout: Layout = "contiguous"
    topology: Topology | None = None
    broadcast_dropout: bool = False  # One mask for all of batch and heads, as Flax's default is.

    @property
    def axis_names(self) -> tuple[AxisName | None, AxisName | None, AxisName | None]:
        return self.axis_name, self.batch_axis_name, self.head_axis_name


@dataclass(frozen=True)
class StaticArguments:
    """The checked arguments that a compiled program depends on."""

    config: KernelConfig  # Its mask is filled in later, from `Context.visibility`.
    # The offset, where it is one number known now. Only then can a plan be pruned.
    offset: int | None
    implementation: Implementation
    return_residual: bool
    schedule: Schedule | None
    layout: Layout
    broadcast_dropout: bool


class Call(NamedTuple):
    """A call's checked arguments."""

    operands: Operands
    context: Context
    static: StaticArguments
    unbatched: bool  # Whether a batch axis was added, which the results must lose.


def check(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    given: Arguments,
    shards: int = 1,
    key_shards: int = 1,
) -> Call:
    """Raises ValueError for a bad argument, and sorts the rest into arrays and static values.

    Inside ``shard_map`` the arrays are one of ``shards`` shards, and a dense bias or mask spans the
    keys of ``key_shards`` of them.
    """
    query, key, value = _array("query", query), _array("key", key), _array("value", value)
    _check_main_arrays(query, key, value)
    unbatched = query.ndim == 3
    if unbatched:
        query, key, value = query[None], key[None], value[None]
    batch, queries, heads, head_dim = query.shape
    keys = key.shape[1]

    scale, traced_scale, sums = given.scale, None, wide(query.dtype)
    if isinstance(scale, jax.core.Tracer) and scale.ndim == 0:
        traced_scale, scale = scale.astype(sums), 1.0
    cap, rate = given.logits_soft_cap, real_number("dropout_rate", given.dropout_rate)
    function = widened(given.bias) if isinstance(given.bias, Bias) else None
    config = KernelConfig(
        head_dim**-0.5 if scale is None else real_number("scale", scale),
        soft_cap=None if cap is None else positive_number("logits_soft_cap", cap),
        dropout_rate=rate,
        bias=None if function is None else function.formula,
    )

    scores = (batch, heads, queries, keys * key_shards)
    operands = Operands(
        query,
        key,
        value,
        None if function else _dense("bias", given.bias, scores),
        _per_head("alibi_slopes", given.alibi_slopes, heads, sums),
        _per_head("sinks", given.sinks, heads, sums),
        traced_scale,
        function,
    )
    offset = _offset(given, batch, (queries + keys) * shards)
    static_offset = int(offset) if isinstance(given.query_offset, int | np.integer) else None
    if isinstance(given.mask, Mask):
        whole = (batch, heads, queries * key_shards, keys * shards)
        check_block_tables(given.mask, whole, static_offset)
    context = Context(
        _visibility(given, batch, queries, keys),
        None if isinstance(given.mask, Mask) else _dense("mask", given.mask, scores),
        offset=None if static_offset == 0 else _for_each_row(jnp.asarray(offset), batch),
        seeds=_dropout_seeds(rate, given.dropout_rng),
    ).within(
        _lengths("query_seq_lengths", given.query_seq_lengths, batch),
        _lengths("key_value_seq_lengths", given.key_value_seq_lengths, batch),
    )
    static = StaticArguments(
        config,
        static_offset,
        _implementation(given.implementation),
        flag("return_residual", given.return_residual),
        schedules.parse(given.schedule),
        given.layout,
        given.broadcast_dropout,
    )
    return Call(operands, context, static, unbatched)


def _array(name: str, x: ArrayLike) -> Array:
    if isinstance(x, np.ndarray | np.generic) and x.dtype.kind in "iu":
        return integers.on_device(name, x)
    try:
        return x if isinstance(x, Array) else jnp.asarray(x)
    except (TypeError, ValueError, OverflowError):
        raise ValueError(f"{name} is a {type(x).__name__}; give an array") from None


def _check_main_arrays(query: Array, key: Array, value: Array) -> None:
    for name, x in (("query", query), ("key", key), ("value", value)):
        if x.ndim not in (3, 4) or x.ndim != query.ndim:
            raise ValueError(
                f"{name} has shape {x.shape}; give query, key and value all as"
                " [batch, length, heads, head size], or all without batch"
            )
        if 0 in x.shape[-2:]:
            raise ValueError(f"{name} has shape {x.shape}; give at least one head, of size ≥ 1")
        checked_dtype(f"{name}'s dtype", x.dtype)
        if x.dtype != query.dtype:
            raise ValueError(f"{name} is {x.dtype} and query is {query.dtype}; cast them to one")
    if (key.shape[:-3], key.shape[-1]) != (query.shape[:-3], query.shape[-1]):
        raise ValueError(
            f"key has shape {key.shape} and query {query.shape};"
            " give them the same batch and head size"
        )
    if value.shape[:-1] != key.shape[:-1]:
        raise ValueError(
            f"value has shape {value.shape} and key {key.shape};"
            " give them the same batch, length and heads"
        )
    check_head_groups(query.shape[-2], key.shape[-2])


def _dense(name: str, given: Any, scores: tuple[int, ...]) -> Array | None:
    if given is None:
        return None
    if isinstance(given, Mask | Bias) or callable(given):
        maker = "from_function" if name == "mask" else "bias_from_function"
        raise ValueError(
            f"{name} is a {type(given).__name__}; give an array, or what charm_jax.masks.{maker}"
            " gives"
        )
    x = _array(name, given)
    shape = (1,) * (4 - x.ndim) + x.shape
    if x.ndim > 4 or any(size not in (1, full) for size, full in zip(shape, scores, strict=True)):
        raise ValueError(
            f"{name} has shape {x.shape}, which does not broadcast to [batch, heads, queries, keys]"
            f" = {scores}; give each axis that size or 1"
        )
    if name == "mask" and x.dtype != bool:
        raise ValueError(f"mask is {x.dtype}; give a bool mask, or pass added values as bias")
    if name == "bias" and not jnp.issubdtype(x.dtype, jnp.floating):
        if not jnp.issubdtype(x.dtype, jnp.integer):
            raise ValueError(f"bias is {x.dtype}; give real numbers, or pass a bool array as mask")
        x = x.astype(jnp.float32)
    return x.reshape(shape)


def _per_head(name: str, given: ArrayLike | None, heads: int, dtype: np.dtype) -> Array | None:
    if given is None:
        return None
    x = _array(name, given)
    if x.shape != (heads,):
        raise ValueError(f"{name} has shape {x.shape}; give one for each query head, ({heads},)")
    return x.astype(dtype)


def _per_row(name: str, given: ArrayLike, batch: int) -> integers.Integers:
    x = integers.checked(name, given)
    if x.shape not in ((), (batch,)):
        raise ValueError(f"{name} has shape {x.shape}; give one for each batch row, ({batch},)")
    return x


def _for_each_row(x: Array, batch: int) -> Array:
    return x if x.ndim else jnp.broadcast_to(x, (batch,))


def _lengths(name: str, given: ArrayLike | None, batch: int) -> Array | None:
    if given is None:
        return None
    return _for_each_row(integers.clipped(_per_row(name, given, batch), least=0), batch)


def _offset(given: Arguments, batch: int, tokens: int) -> integers.Integers:
    x = _per_row("query_offset", given.query_offset, batch)
    reach = integers.Reach(*uncut_window(given.is_causal, given.local_window_size), tokens)
    readers = {
        "ALiBi's distances": given.alibi_slopes is not None,
        "a mask's positions": isinstance(given.mask, Mask),
        "a bias function's positions": isinstance(given.bias, Bias),
    }
    if any(readers.values()):
        integers.check_offset(x, reach, max(readers, key=readers.__getitem__))
    return integers.offset(x, reach)


def _visibility(given: Arguments, batch: int, queries: int, keys: int) -> Mask:
    """Joins the call's masks by "and". Sequence lengths are left out, since a query's length
    depends on the offset: `Context.within` adds them."""
    mask = masks.window(*window(given.is_causal, given.local_window_size))
    if given.segment_ids is not None:
        mask &= masks.segments(given.segment_ids)
    if isinstance(given.mask, Mask):
        mask &= with_known_tables(given.mask)
    return broadcast_to_call(mask, batch, queries, keys)


def _dropout_seeds(rate: float, rng: Array | None) -> Array | None:
    if not 0 <= rate < 1:
        raise ValueError(f"dropout_rate is {rate}; give a rate from 0 up to, but not, 1")
    if rate == 0:
        return None
    if rng is None:
        raise ValueError(
            f"dropout_rate is {rate} and dropout_rng is missing; pass a key from jax.random.key"
        )
    try:
        return jax.random.bits(rng, (2,), jnp.uint32)
    except (TypeError, ValueError):
        raise ValueError(f"dropout_rng is {rng!r}; pass one key from jax.random.key") from None


def _implementation(given: Implementation) -> Implementation:
    if given in (None, *table.NAMES) or hasattr(given, "refusal"):
        return given
    names = ", ".join(f'"{name}"' for name in table.NAMES)
    raise ValueError(
        f"unknown implementation {given!r}; use {names}, or None for the fastest that fits"
    )
