"""Checks a call's arguments once, and gives them one form."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from charm_jax._base import integers
from charm_jax._base.checks import real_number
from charm_jax._base.promotion import wide
from charm_jax.layouts import Layout, check_layout
from charm_jax.linear.kernels import table


class Operands(NamedTuple):
    """A call's arrays, each with a batch axis."""

    query: Array
    key: Array
    value: Array
    log_decay: Array | None  # [B, T, N, 1 or H]
    beta: Array | None
    ids: tuple[Array, ...]  # The segment ids' int32 words; none without ids.
    state: Array | None


@dataclass(frozen=True)
class StaticArguments:
    scale: float
    implementation: str | None
    layout: Layout
    return_state: bool


def check(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    log_decay: ArrayLike | None,
    beta: ArrayLike | None,
    segment_ids: ArrayLike | None,
    initial_state: ArrayLike | None,
) -> tuple[Operands, bool]:
    """The arrays, and whether they came without a batch axis."""
    q, k, v = _floats("query", query), _floats("key", key), _floats("value", value)
    _check_heads(q, k, v)
    *rows, heads, value_size = v.shape
    size = k.shape[-1]

    def fitted(name: str, given: ArrayLike | None, shapes: dict[str, list[int]]) -> Array | None:
        if given is None:
            return None
        x = _floats(name, given)
        if list(x.shape) not in shapes.values():
            options = " or ".join(f"{axes} = {tuple(shape)}" for axes, shape in shapes.items())
            raise ValueError(f"{name} has shape {x.shape}; give {options}")
        return x.astype(wide(q.dtype))

    per_head = {"[B, T, N]": [*rows, heads]}
    decay = fitted("log_decay", log_decay, per_head | {"[B, T, N, H]": [*rows, heads, size]})
    operands = Operands(
        q,
        k,
        v,
        decay[..., None] if decay is not None and decay.ndim < v.ndim else decay,
        fitted("beta", beta, per_head),
        () if segment_ids is None else _id_words(segment_ids, tuple(rows)),
        fitted(
            "initial_state", initial_state, {"[B, N, H, V]": [*rows[:-1], heads, size, value_size]}
        ),
    )
    unbatched = v.ndim == 3
    return jax.tree.map(lambda x: x[None], operands) if unbatched else operands, unbatched


def check_static(
    operands: Operands,
    scale: float | None,
    implementation: str | None,
    layout: Layout,
    return_state: bool,
) -> StaticArguments:
    if implementation is not None and implementation not in table.NAMES:
        names = ", ".join(f'"{name}"' for name in table.NAMES)
        raise ValueError(f"implementation is {implementation!r}; use {names} or None")
    check_layout(layout, 0, 1)
    number = operands.key.shape[3] ** -0.5 if scale is None else real_number("scale", scale)
    return StaticArguments(number, implementation, layout, return_state)


def _floats(name: str, given: ArrayLike) -> Array:
    try:
        x = jnp.asarray(given)
    except (TypeError, ValueError):
        raise ValueError(f"{name} is a {type(given).__name__}; give an array") from None
    if not jnp.issubdtype(x.dtype, jnp.floating) or x.dtype.itemsize < 2:
        raise ValueError(f"{name} is {x.dtype}; give floats of 16 bits or more")
    return x


def _check_heads(q: Array, k: Array, v: Array) -> None:
    shapes = f"query has shape {q.shape}, key {k.shape} and value {v.shape}"
    if q.ndim not in (3, 4) or q.shape != k.shape or v.shape[:-2] != k.shape[:-2]:
        raise ValueError(f"{shapes}; give [B, T, K, H], [B, T, K, H] and [B, T, N, V]")
    if 0 in (*k.shape[-2:], *v.shape[-2:]):
        raise ValueError(f"{shapes}; give at least one head, of at least one channel")
    if v.shape[-2] % k.shape[-2]:
        raise ValueError(f"{shapes}; the {k.shape[-2]} key heads must divide the value heads")
    if not q.dtype == k.dtype == v.dtype:
        raise ValueError(
            f"query is {q.dtype}, key {k.dtype} and value {v.dtype}; cast them to one dtype"
        )


def _id_words(segment_ids: ArrayLike, shape: tuple[int, ...]) -> tuple[Array, ...]:
    ids = integers.checked("segment_ids", segment_ids)
    if ids.shape != shape:
        raise ValueError(f"segment_ids have shape {ids.shape}; give [B, T] = {shape}")
    return tuple(integers.id_words("segment_ids", ids)[0])
