"""Keeps an offset that all keys share, such as a large key bias, out of the queries' gradient.

dQ is ``dS @ K``, where dS is the gradient of the logits. A row of dS sums to zero, so an offset in
K cancels. In 16 bits dS and the saved output are rounded, the row no longer sums to zero, and the
offset multiplies what is left. The backward pass therefore runs on keys less a center ``c``:

    dQ = dS @ (K - c) + rowsum(dS) * c

The row's true sum is known without a kernel. ``c`` is chosen so that ``K - c`` is exact in 16 bits
and nowhere larger than K: the logits are those of the forward pass, and no input comes off worse.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from charm_jax._base import overlap
from charm_jax.executor import tokens
from charm_jax.executor.job import Context, Job, Operands
from charm_jax.kernels.interface import Cotangent, per_token
from charm_jax.kernels.xla import XlaKernel


class Centered(NamedTuple):
    """What the backward pass runs on."""

    operands: Operands
    cotangent: Cotangent
    key_center: Array | None = None  # for `TileArrays.key_center`


def key_center(job: Job, key: Array, context: Context, cotangent: Cotangent) -> Array | None:
    """``[B, K, H]``, the same on every device: a query must meet one center in all its tiles.

    None in float32, which has bits to spare. None too for a soft cap on a kernel that can't add the
    center back, since capped logits depend on it.
    """
    if key.dtype.itemsize > 2 or (job.config.soft_cap is not None and not _adds_it_back(job)):
        return None
    key, (_, in_use) = lax.stop_gradient(key), tokens.slots_in_use(job, context)
    counted = None if in_use is None else in_use[:, :, None, None]
    ends = jnp.stack(
        [key.max(1, where=counted, initial=-jnp.inf), -key.min(1, where=counted, initial=jnp.inf)]
    )
    ends = jnp.where(jnp.isnan(ends), jnp.inf, ends)  # Such a channel stays as it is.
    if job.sizes.devices > 1:
        # Unfenced, XLA would run it during a forward step, and leave that step's transfer exposed.
        ends, *_ = overlap.fence([ends, cotangent.out, cotangent.lse])
        with jax.named_scope("key_range"):
            ends = lax.pmax(ends, job.axis_name)
    highest, lowest = ends[0], -ends[1]
    return _exact_center(lowest, highest) - _exact_center(-highest, -lowest)


def _adds_it_back(job: Job) -> bool:
    return isinstance(job.kernel, XlaKernel)


def _exact_center(lowest: Array, highest: Array) -> Array:
    """Near the middle of a range of positive numbers, and zero for any other range. It is at most
    twice the lowest, and a multiple of the highest's last bit, so subtracting it never rounds."""
    low, high, last_bit = (x.astype(jnp.float32) for x in (lowest, highest, jnp.spacing(highest)))
    center = jnp.floor(jnp.minimum(low / 2 + high / 2, 2 * low) / last_bit) * last_bit
    return jnp.where((low > 0) & jnp.isfinite(center), center, 0).astype(lowest.dtype)


def centered(job: Job, operands: Operands, cotangent: Cotangent, center: Array | None) -> Centered:
    """Centered keys lower all of a query's logits alike, so its log-sum-exp is lowered to match.

    The XLA kernel restores the keys for the logits instead. It alone takes a bias, and a large one
    would round lowered logits differently.
    """
    if center is None:
        return Centered(operands, cotangent)
    operands = operands._replace(key=operands.key - center[:, None])
    if _adds_it_back(job):
        return Centered(operands, cotangent, center)
    lse = cotangent.lse - _logits_of(center, job, operands)
    return Centered(operands, cotangent._replace(lse=lse))


def missing_gradient(job: Job, operands: Operands, center: Array, row_sums: Array) -> Array:
    """The term ``rowsum(dS) * c`` of dQ, before the scale. ``row_sums`` are ``[B, N, T]``."""
    if (cap := job.config.soft_cap) is not None:  # The kernel has seen to how the slope varies.
        row_sums *= 1 - jnp.tanh(_logits_of(center, job, operands) / cap) ** 2
    return per_token(row_sums) * _for_each_query_head(center, operands)


def _logits_of(center: Array, job: Job, operands: Operands) -> Array:
    """``[B, N, T]``, before any cap. A faulty query is left to `kernels.confinement`."""
    products = operands.query.astype(jnp.float32) * _for_each_query_head(center, operands)
    scale = job.config.scale * (1.0 if operands.scale is None else operands.scale)
    logits = scale * products.sum(-1).swapaxes(1, 2)
    return jnp.where(jnp.isfinite(logits), logits, 0)


def _for_each_query_head(center: Array, operands: Operands) -> Array:
    """``[B, K, H] -> [B, 1, N, H]``, in float32."""
    group = operands.query.shape[2] // center.shape[1]
    return center.astype(jnp.float32).repeat(group, 1)[:, None]
