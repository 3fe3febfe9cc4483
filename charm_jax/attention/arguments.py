"""Checks the arguments of an attention call, and brings them to one form."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from charm_jax import schedules
from charm_jax._base.checks import flag, positive_number, real_number
from charm_jax._base.options import check_head_groups, checked_dtype, window
from charm_jax.executor.job import Context, Operands
from charm_jax.kernels import table
from charm_jax.kernels.interface import Kernel, Rules
from charm_jax.schedules import Schedule


@dataclass(frozen=True)
class Options:
    rules: Rules
    # The offset, where it is one number known now. Only then can a plan be pruned.
    static_offset: int | None
    implementation: str | Kernel | None
    return_residual: bool
    schedule: Schedule | None
    layout: str
    broadcast_dropout: bool  # One mask for all of batch and heads, as Flax draws by default.


class Call(NamedTuple):
    operands: Operands
    context: Context
    options: Options
    unbatched: bool


def check(given: dict[str, Any], key_shards: int = 1) -> Call:
    """``given`` has the entry points' common arguments by name.

    A bias or mask spans the keys of ``key_shards`` shards.
    """
    query, key, value = (_array(name, given[name]) for name in ("query", "key", "value"))
    _check_main_arrays(query, key, value)
    unbatched = query.ndim == 3
    if unbatched:
        query, key, value = query[None], key[None], value[None]
    batch, queries, heads, head_dim = query.shape
    keys = key.shape[1]

    scale = given["scale"]
    if isinstance(scale, jax.core.Tracer) and scale.ndim == 0:
        query, scale = (query * scale.astype(jnp.float32)).astype(query.dtype), 1.0
    cap, rate = given["logits_soft_cap"], real_number("dropout_rate", given["dropout_rate"])
    rules = Rules(
        head_dim**-0.5 if scale is None else real_number("scale", scale),
        *window(given["is_causal"], given["local_window_size"]),
        soft_cap=None if cap is None else positive_number("logits_soft_cap", cap),
        dropout_rate=rate,
    )

    scores = (batch, heads, queries, keys * key_shards)
    operands = Operands(
        query,
        key,
        value,
        _dense("bias", given["bias"], scores),
        *(_per_head(name, given[name], heads) for name in ("alibi_slopes", "sinks")),
    )
    offset = given["query_offset"]
    static_offset = int(offset) if isinstance(offset, int | np.integer) else None
    context = Context(
        _dense("mask", given["mask"], scores),
        *_segments(given["segment_ids"], batch, queries, keys),
        _per_row("query_seq_lengths", given["query_seq_lengths"], batch),
        _per_row("key_value_seq_lengths", given["key_value_seq_lengths"], batch),
        offset=None if static_offset == 0 else _per_row("query_offset", offset, batch),
        seeds=_dropout_seeds(rate, given["dropout_rng"]),
    )
    options = Options(
        rules,
        static_offset,
        _implementation(given["implementation"]),
        flag("return_residual", given["return_residual"]),
        schedules.parse(given["schedule"]),
        given["layout"],
        given.get("broadcast_dropout", False),
    )
    return Call(operands, context, options, unbatched)


def _array(name: str, x: Any) -> Array:
    try:
        return x if isinstance(x, Array) else jnp.asarray(x)
    except (TypeError, ValueError):
        raise ValueError(f"{name} is a {type(x).__name__}; give an array") from None


def _check_main_arrays(query: Array, key: Array, value: Array) -> None:
    for name, x in (("query", query), ("key", key), ("value", value)):
        if x.ndim not in (3, 4) or x.ndim != query.ndim:
            raise ValueError(
                f"{name} has shape {x.shape}; give query, key and value all as"
                " [batch, length, heads, head size], or all without batch"
            )
        if 0 in x.shape:
            raise ValueError(f"{name} has shape {x.shape}, with an empty axis; give each size ≥ 1")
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


def _per_head(name: str, given: Any, heads: int) -> Array | None:
    if given is None:
        return None
    x = _array(name, given)
    if x.shape != (heads,):
        raise ValueError(f"{name} has shape {x.shape}; give one for each query head, ({heads},)")
    return x.astype(jnp.float32)


def _integers(name: str, given: Any) -> Array:
    on_host = isinstance(given, np.ndarray) and given.dtype.kind in "iu" and given.size
    if on_host and (given.min() < -(2**31) or given.max() >= 2**32):
        raise ValueError(f"{name} holds {np.abs(given).max()}; give values that fit 32 bits")
    x = _array(name, given)
    if not jnp.issubdtype(x.dtype, jnp.integer):
        raise ValueError(f"{name} is {x.dtype}; give integers")
    return x.astype(jnp.int32)


def _per_row(name: str, given: Any, batch: int) -> Array | None:
    if given is None:
        return None
    x = _integers(name, given)
    if x.shape not in ((), (batch,)):
        raise ValueError(f"{name} has shape {x.shape}; give one for each batch row, ({batch},)")
    return x if x.ndim else jnp.broadcast_to(x, (batch,))


def _segments(given: Any, batch: int, queries: int, keys: int) -> tuple[Array | None, Array | None]:
    if given is None:
        return None, None
    is_pair = isinstance(given, tuple) or (
        isinstance(given, list) and all(hasattr(x, "shape") for x in given)
    )
    if not is_pair and queries != keys:
        raise ValueError(
            f"segment_ids is one array for {queries} queries and {keys} keys;"
            " give a (query ids, key ids) pair"
        )
    if is_pair and len(given) != 2:
        raise ValueError(f"segment_ids has {len(given)} parts; give a (query ids, key ids) pair")

    def side(ids: Any, tokens: int) -> Array:
        x = _integers("segment_ids", ids)
        if x.shape not in ((batch, tokens), (1, tokens), (tokens,)):
            raise ValueError(
                f"segment_ids has shape {x.shape}; give [batch, length] = {(batch, tokens)}"
            )
        return x if x.shape == (batch, tokens) else jnp.broadcast_to(x, (batch, tokens))

    of_queries, of_keys = given if is_pair else (given, given)
    return side(of_queries, queries), side(of_keys, keys)


def _dropout_seeds(rate: float, rng: Any) -> Array | None:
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


def _implementation(given: Any) -> str | Kernel | None:
    if given in (None, *table.NAMES) or hasattr(given, "refusal"):
        return given
    names = ", ".join(f'"{name}"' for name in table.NAMES)
    raise ValueError(
        f"unknown implementation {given!r}; use {names}, or None for the fastest that fits"
    )
