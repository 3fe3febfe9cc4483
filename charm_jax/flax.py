"""An ``attention_fn`` for ``nnx.MultiHeadAttention`` and linen's attention modules."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NoReturn, Unpack

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from charm_jax import layouts, schedules
from charm_jax._base import integers
from charm_jax._base.checks import positive_number
from charm_jax._base.promotion import standard_promotion
from charm_jax._base.rotary import frequencies, rotation
from charm_jax.attention import dispatch
from charm_jax.attention.arguments import Arguments
from charm_jax.attention.keywords import FlaxKeywords, SegmentIds
from charm_jax.masks import Bias, Mask
from charm_jax.sharding import tokens

__all__ = ["Segments", "attention_fn", "rotary"]

# Takes ``[B, T, N, H]`` and each token's position, ``[B or 1, T]``.
Rotary = Callable[[Array, Array], Array]

_FROM_FLAX = ("query", "key", "value", "mask", "dropout_rate", "dropout_rng", "return_residual")


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Segments:
    """Packed documents, passed as a module's ``mask``: ids ``[B, T]``, or a (query, key) pair."""

    ids: SegmentIds

    @property
    def ndim(self) -> NoReturn:
        """Flax reads this only to combine a mask with its own."""
        raise ValueError("Segments can't be combined with Flax's decode mask; pass a dense mask")


def rotary(base: float = 10_000.0) -> Rotary:
    """Rotary positions that pair each channel with the one half a head away, as Llama's do."""
    base = positive_number("base", base)

    def rotate(x: Array, positions: Array) -> Array:
        return rotation(positions, frequencies(x.shape[-1], base))(x)

    return rotate


def attention_fn(
    *, rotary: Rotary | None = None, **options: Unpack[FlaxKeywords]
) -> Callable[..., Array]:
    """``options`` are `dot_product_attention`'s. The module supplies mask, dropout and dtype.

    ``rotary(x, positions)`` is applied to queries and keys, with each token's natural position.
    One query against more keys, under a mask, is taken for a step of Flax's decode mode: the
    query stands at the last key that the mask allows, and the cache is in natural order.
    """
    allowed = sorted(FlaxKeywords.__optional_keys__)
    if unknown := [name for name in options if name not in allowed]:
        fix = "the module supplies it" if unknown[0] in _FROM_FLAX else f"use {', '.join(allowed)}"
        raise ValueError(f"attention_fn has no option {unknown[0]!r}; {fix}")
    if rotary is not None and not callable(rotary):
        raise ValueError(f"rotary is {rotary!r}; pass a function, such as charm_jax.flax.rotary()")
    options["schedule"] = schedules.parse(options.get("schedule", "auto")) or "auto"
    fixed = Arguments(**options)
    layouts.check_layout(fixed.layout, 0, 1)

    # linen passes only the arguments that are named here, so each of its own must be.
    def attend(
        query: Array,
        key: Array,
        value: Array,
        bias: Array | Bias | None = None,
        mask: Array | Mask | Segments | None = None,
        broadcast_dropout: bool = True,
        dropout_rng: Array | None = None,
        dropout_rate: float = 0.0,
        deterministic: bool = False,
        dtype: DTypeLike | None = None,
        precision: lax.PrecisionLike = None,
        module: object = None,
        force_fp32_for_softmax: bool = False,  # It always is.
        qk_attn_weights_einsum: Callable[..., Array] | None = None,
        attn_weights_value_einsum: Callable[..., Array] | None = None,
        is_causal: bool = False,
        input_positions: Array | None = None,
    ) -> Array:
        _refuse_unsupported(precision, module, qk_attn_weights_einsum or attn_weights_value_einsum)
        if input_positions is not None and rotary is None:
            raise ValueError("input_positions would have no effect; pass rotary= to attention_fn")
        batch_shape = query.shape[:-3]
        with standard_promotion():
            dtype = dtype or jnp.result_type(query, key, value)
        query, key, value = (
            _one_batch_axis(x.astype(dtype), batch_shape, 3) for x in (query, key, value)
        )
        given = replace(
            _masked(fixed, mask, query, key, batch_shape),
            bias=_summed(bias, fixed.bias, batch_shape),
            is_causal=is_causal or fixed.is_causal,
            dropout_rate=0.0 if deterministic else dropout_rate,
            dropout_rng=dropout_rng,
            broadcast_dropout=broadcast_dropout,
        )
        if rotary is not None:
            if input_positions is not None:
                input_positions = integers.on_device("input_positions", input_positions)
                input_positions = _one_batch_axis(input_positions, batch_shape, 1)
            rows, columns = _positions(query, key, given, input_positions)
            query, key = rotary(query, rows), rotary(key, columns)
        out, _ = dispatch.on_global_arrays(query, key, value, given)
        return out.reshape(*batch_shape, *out.shape[1:])

    return attend


def _refuse_unsupported(precision: lax.PrecisionLike, module: object, einsum: object) -> None:
    if module is not None:
        raise ValueError("sharded attention never forms the weights to sow; use sow_weights=False")
    if einsum is not None:
        raise ValueError(
            "sharded attention can't use a custom einsum; drop the *_einsum_cls fields"
        )
    # Products are exact and sums are float32, which meets every level of `lax.Precision`.
    if isinstance(precision, lax.DotAlgorithm | lax.DotAlgorithmPreset):
        raise ValueError(f"precision {precision} names an algorithm; use a lax.Precision, or None")


def _one_batch_axis(x: Array, batch_shape: tuple[int, ...], rank: int) -> Array:
    """Flax takes any number of batch axes, before ``rank`` others."""
    if len(batch_shape) == 1 and x.ndim == rank + 1:
        return x
    rest = ((1,) * rank + x.shape)[x.ndim :]
    if math.prod(x.shape[: max(x.ndim - rank, 0)]) == 1:
        return x.reshape(1, *rest)
    xp: Any = np if isinstance(x, np.ndarray) else jnp  # On the host, ids keep their 64 bits.
    return xp.broadcast_to(x, batch_shape + rest).reshape(math.prod(batch_shape), *rest)


@standard_promotion()
def _summed(
    own: Array | Bias | None, option: ArrayLike | Bias | None, batch_shape: tuple[int, ...]
) -> ArrayLike | Bias | None:
    if own is not None and not isinstance(own, Bias):
        own = _one_batch_axis(own, batch_shape, 3)
    if own is None or option is None:
        return option if own is None else own
    if isinstance(own, Bias) or isinstance(option, Bias):
        raise ValueError("bias is both an option and the module's, and one is a function; give one")
    return own + option


@standard_promotion()
def _masked(
    given: Arguments,
    mask: Array | Mask | Segments | None,
    query: Array,
    key: Array,
    batch_shape: tuple[int, ...],
) -> Arguments:
    if mask is None:
        return given
    if isinstance(mask, Mask):
        if len(batch_shape) < 2:
            return replace(given, mask=mask)
        arrays: dict[str, Any] = {
            name: tuple(_one_batch_axis(x, batch_shape, rank) for x in getattr(mask, name))
            for name, rank in (
                ("query_data", 1),
                ("key_data", 1),
                ("row_data", 0),
                ("block_tables", 3),
            )
        }
        return replace(given, mask=replace(mask, **arrays))
    if isinstance(mask, Segments):
        if given.segment_ids is not None:
            raise ValueError("segment_ids is both an option and a Segments mask; give only one")
        ids = jax.tree.map(lambda x: _one_batch_axis(x, batch_shape, 1), mask.ids)
        return replace(given, segment_ids=ids)
    mask = _one_batch_axis(jnp.asarray(mask), batch_shape, 3).astype(bool)
    keys, offset = key.shape[1], given.query_offset
    if not query.shape[1] == 1 < keys == mask.shape[3]:
        return replace(given, mask=mask)
    if isinstance(offset, int) and offset == 0:
        last = jnp.where(mask, jnp.arange(keys), 0).max((1, 2, 3))
        offset = last if len(last) != 1 else last[0]
    return replace(given, mask=mask, layout="contiguous", query_offset=offset)


@standard_promotion()
def _positions(
    query: Array, key: Array, given: Arguments, of_queries: Array | None
) -> tuple[Array, Array]:
    """The queries' and the keys' natural positions. ``of_queries`` are the module's, if any."""
    shards = tokens.find(
        [query, key], given.layout, given.mesh, given.axis_name, dispatch.IF_MAPPED
    ).shards
    rows, columns = (
        jnp.asarray(layouts.positions(x.shape[1], given.layout, shards))[None] for x in (query, key)
    )
    offset = integers.checked("query_offset", given.query_offset)
    reach = integers.Reach(None, None, query.shape[1] + key.shape[1])
    integers.check_offset(offset, reach, "rotary positions")
    within = integers.offset(offset, reach)
    rows = rows + within.reshape(within.size, 1)
    if of_queries is None:
        return rows, columns
    if query.shape[1] == key.shape[1]:
        return of_queries, of_queries
    if query.shape[1] == 1:  # The cache holds the tokens just before this one.
        return of_queries, columns + (of_queries - rows)
    return of_queries, columns
