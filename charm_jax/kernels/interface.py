"""What a tile kernel takes and gives. A kernel knows nothing of devices.

Shapes: B batch, T queries, S keys, N query heads, K key heads (query head n reads key head
``n // (N // K)``), H the head size of queries and keys, V that of values. Where the inputs are
float64, so is all that is called float32 here.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from charm_jax._base.promotion import wide
from charm_jax.kernels.table_runs import Spacing
from charm_jax.masks.rule import EVERYTHING, Rule
from charm_jax.masks.terms import Term


@dataclass(frozen=True)
class KernelConfig:
    """What a kernel is compiled for: all of a call that is not an array.

    A logit is ``scale * q·k``, then soft-capped, then shifted by the biases and by ALiBi.
    """

    scale: float
    mask: Rule = EVERYTHING
    soft_cap: float | None = None
    dropout_rate: float = 0.0
    in_order: bool = False  # A promise that both sides' positions are 0, 1, 2 and so on.
    # A hint: queries and keys come in short runs of consecutive positions, of these lengths.
    runs: tuple[int, int] | None = None
    bias: Term | None = None  # The formula of a bias from a function.
    # For a kernel that needs positions at trace time, as cuDNN and XLA's do: gives the tile's query
    # and key positions on each device in turn. If they are not long runs, the next field says why.
    static_positions: Callable[[], Iterable[tuple[np.ndarray, np.ndarray]]] | None = None
    why_not_static: str | None = None
    residual_has_gradient: bool = False  # Whether the log-sum-exp has a gradient of its own.
    faults_confined: bool = False  # A promise that the arrays have been through `confinement`.
    # What to add to the queries' `static_positions`; None if it is known only when the call runs.
    query_offset: int | None = None
    # For a block-sparse mask, a promise of how the queries' and the keys' positions lie.
    spacing: tuple[Spacing, Spacing] | None = None


class Tokens(NamedTuple):
    """One side's tokens, in any order. The two sides have ``noise`` or lack it together."""

    positions: Array  # int32 [B or 1, tokens], global, possibly negative
    data: tuple[Array, ...] = ()  # each [B or 1, tokens]: what the mask reads of these tokens
    valid: Array | None = None  # bool [B or 1, tokens]: False sees nothing and is seen by nothing
    noise: Array | None = None  # uint32 [B, N, T] for queries, [S] for keys; see `dropout.keep`


class TileArrays(NamedTuple):
    """Some queries against some keys and values."""

    query: Array  # [B, T, N, H]
    key: Array  # [B, S, K, H]
    value: Array  # [B, S, K, V]
    queries: Tokens
    keys: Tokens
    slopes: Array | None = None  # float32 [N]: adds -slope * |query position - key position|
    bias: Array | None = None  # [B or 1, N or 1, T or 1, S or 1]
    mask: Array | None = None  # bool, shaped like a bias
    # float32 [2]: traced factors on `KernelConfig.scale`, in the logits and in the gradients dQ and
    # dK
    scales: Array | None = None
    row_data: tuple[Array, ...] = ()  # the rest of what the mask reads: see `Inputs`
    tables: tuple[Array, ...] = ()
    heads: Array | None = None  # int32 [N], global; with the next, what `KernelConfig.bias` reads
    bias_tables: tuple[Array, ...] = ()
    device_index: Array | None = (
        None  # int32 []: which entry of `KernelConfig.static_positions` holds
    )
    # [B, K, H], for the XLA kernel's backward: it has been taken off the keys, to keep rounding
    # out of dQ, and is added back for the logits
    key_center: Array | None = None
    block_tables: tuple[Array, ...] = ()  # of a block-sparse mask, for this batch and these heads


class Partial(NamedTuple):
    """Softmax attention over some of the keys. A query that saw none has zeros and -inf.

    Partials over different keys combine by `merge`. Where `splits_lse` says so, the log-sum-exp
    comes in two parts: ``lse`` is then the largest logit, and ``low`` the logarithm of the
    softmax's sum.
    """

    out: Array  # float32 [B, T, N, V], normalised
    lse: Array  # float32 [B, N, T], natural logarithm, before dropout
    low: Array | None = None

    @property
    def residual(self) -> Array:
        return self.lse if self.low is None else self.lse + self.low

    def mass(self, peak: Array) -> Array:
        """The sum of ``exp(logit - peak)``."""
        return jnp.exp(self.lse - peak if self.low is None else self.lse - peak + self.low)


class Cotangent(NamedTuple):
    """What a tile's backward needs from the whole softmax."""

    out: Array  # [B, T, N, V] in the inputs' dtype: the gradient of the final output
    lse: Array  # float32 [B, N, T]: the final log-sum-exp, -inf where a query saw no key
    delta: Array  # float32 [B, N, T]: rowsum(dO * O) - d(log-sum-exp)
    low: Array | None = None  # as in a `Partial`


class Gradients(NamedTuple):
    """Float32, shaped like the tile's arrays. As running sums to add to, any may be ``None``
    (``key`` and ``value`` together), which stands for zero. The last three are computed only
    where a sum is given for them, and only by the XLA kernel."""

    query: Array | None = None
    key: Array | None = None
    value: Array | None = None
    bias: Array | None = None
    slopes: Array | None = None
    bias_tables: Any = None  # a tuple, for those that hold floats


NO_GRADIENTS = Gradients()


@dataclass(frozen=True)
class Refusal:
    """Why a kernel can't serve a call, and what the caller could change so that it can."""

    reason: str
    fix: str | None = None

    def __str__(self) -> str:
        return self.reason


class Kernel(Protocol):
    """Hashable, and equal to another kernel that does the same."""

    def refusal(self, tile: TileArrays, config: KernelConfig) -> Refusal | None:
        """Why this kernel can't serve such a tile, or ``None``. Reads shapes and dtypes only."""

    def forward(
        self,
        tile: TileArrays,
        config: KernelConfig,
        carry: Partial | None,
        arrival: Partial | None = None,
        last: bool = False,
    ) -> Partial:
        """The tile's partial, merged with ``carry``, this device's float32 partial so far, and with
        ``arrival``, another device's, which may be in the inputs' dtype. If this is the ``last``
        tile for these queries, the output is rounded to that dtype."""

    def backward(
        self,
        tile: TileArrays,
        config: KernelConfig,
        cotangent: Cotangent,
        carry: Gradients,
        arrival: Gradients = NO_GRADIENTS,
        last: frozenset[str] = frozenset(),
    ) -> Gradients:
        """The sum of the tile's gradients, ``carry`` and ``arrival``. Those that ``last`` names are
        final, and are rounded to the inputs' dtype."""


def is_biased(tile: TileArrays, config: KernelConfig) -> bool:
    return tile.bias is not None or config.bias is not None


def splits_lse(query: Array, biased: bool) -> bool:
    """Whether the log-sum-exp comes in two parts. Added to a logit of -1e9, as a padding bias
    gives, the logarithm of the mass would be rounded away, and gradients would be too large by
    that mass. 16-bit products are too coarse for it to matter without a bias."""
    return biased or query.dtype.itemsize > 2


def empty_partial(query: Array, value: Array, biased: bool) -> Partial:
    (batch, tokens, heads, _), dtype = query.shape, wide(query.dtype)
    lse = jnp.full((batch, heads, tokens), -jnp.inf, dtype)
    low = jnp.zeros_like(lse) if splits_lse(query, biased) else None
    return Partial(jnp.zeros((batch, tokens, heads, value.shape[3]), dtype), lse, low)


def finite_base(peak: Array) -> Array:
    """What to subtract from logits, which is zero where there are none."""
    return jnp.where(jnp.isneginf(peak), 0.0, peak)


def normalised(out: Array, peak: Array, mass: Array, split: bool) -> Partial:
    """From the sums of values and of ones, both weighted by ``exp(logit - peak)``."""
    mass = jnp.where(mass == 0, 1.0, mass)
    out, low = out / per_token(mass), jnp.log(mass)
    return Partial(out, peak, low) if split else Partial(out, peak + low)


@jax.jit
def merge(a: Partial | None, b: Partial) -> Partial:
    """The softmax over the keys of both, in float32. Either may be empty."""
    if a is None:
        return b._replace(out=b.out.astype(b.lse.dtype))
    peak = jnp.maximum(a.lse, b.lse)
    mass_a, mass_b = (partial.mass(finite_base(peak)) for partial in (a, b))
    out = per_token(mass_a) * a.out + per_token(mass_b) * b.out
    return normalised(out, peak, mass_a + mass_b, split=b.low is not None)


def per_token(statistic: Array) -> Array:
    """``[B, N, T] -> [B, T, N, 1]``, to scale an output by."""
    return jnp.swapaxes(statistic, 1, 2)[..., None]
