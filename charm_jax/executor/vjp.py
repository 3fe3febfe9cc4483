"""Attention's custom VJP. As in flash attention, it saves only the inputs, the output and the
log-sum-exp, and the backward pass recomputes the weights."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name
from jax.custom_derivatives import CustomVJPPrimal, SymbolicZero, custom_vjp_primal_tree_values

from charm_jax._base import compat
from charm_jax._base.promotion import standard_promotion
from charm_jax.executor import centering
from charm_jax.executor.job import Context, Job, Operands
from charm_jax.executor.passes import BackwardRunner, ForwardRunner
from charm_jax.kernels.interface import Cotangent, Partial, finite_base
from charm_jax.masks.bias import is_parameter
from charm_jax.plans.plan import Side

CHECKPOINT_NAMES = ("charm_attention_output", "charm_attention_residual")


@standard_promotion()
def _forward(job: Job, operands: Operands, context: Context) -> Partial:
    with jax.named_scope("attention_forward"):
        runner = ForwardRunner(job, operands, context)
        runner.run()
        found = runner.total(Side.QUERY)
    return found if job.decoding else found._replace(out=found.out.astype(operands.query.dtype))


# All inputs must vary over the same mesh axes. Only the sum of the result's `lse` and `low` may be
# used, so that one of their cotangents stands for both.
attend = jax.custom_vjp(_forward, nondiff_argnums=(0,))


# Gradients that cost something, and so are computed only when they are asked for.
OPTIONAL = ("bias", "slopes", "sinks", "bias_function")

Saved = tuple[Operands, Context, Partial, Array | None]


def _encode_wanted(operands: Any) -> Array | None:
    """Encodes which of the `OPTIONAL` gradients are wanted in an array's shape: axis i has size 2
    if the i-th is. A static value among the residuals would go stale, since JAX keeps one tree of
    residuals for all the ways in which a cached call was differentiated."""
    given = [
        jax.tree.leaves(getattr(operands, name), lambda x: isinstance(x, CustomVJPPrimal))
        for name in OPTIONAL
    ]
    sizes = [1 + any(x.perturbed for x in arrays) for arrays in given]
    return jnp.zeros(sizes, bool) if any(given) else None


def _decode_wanted(flags: Array | None) -> frozenset[str]:
    sizes = () if flags is None else flags.shape
    return frozenset(name for name, size in zip(OPTIONAL, sizes, strict=False) if size == 2)


def _attend_forward(job: Job, operands: Any, context: Any) -> tuple[Partial, Saved]:
    flags = _encode_wanted(operands)
    operands, context = custom_vjp_primal_tree_values((operands, context))
    out, *residual = _forward(job, operands, context)
    residual = jax.tree.map(lambda x: checkpoint_name(x, CHECKPOINT_NAMES[1]), residual)
    # Saved as [B, T, N·H]. With an axis of heads, a scan over layers and its backward scan choose
    # different layouts for the saved outputs, and XLA copies them all from one to the other.
    flat = checkpoint_name(lax.collapse(out, 2), CHECKPOINT_NAMES[0])
    found = Partial(flat.reshape(out.shape), *residual)
    return found, (operands, context, found, flags)


@standard_promotion()
def _attend_backward(job: Job, saved: Saved, upstream: Partial) -> tuple[Operands, None]:
    operands, context, found, flags = saved
    wanted = _decode_wanted(flags)
    with jax.named_scope("attention_backward"), compat.vmapped_axes(dict(job.vmapped)):
        cotangent = _cotangent(found, upstream, operands.query.dtype)
        residual_has_gradient = not isinstance(upstream.lse, SymbolicZero)
        center = centering.key_center(job, operands.key, context, cotangent)
        inputs = centering.centered(job, operands, cotangent, center)
        runner = BackwardRunner(
            job, inputs, context, wanted, residual_has_gradient=residual_has_gradient
        )
        runner.run()
        (d_query,), (d_key, d_value) = runner.total(Side.QUERY), runner.total(Side.KEY)
        if center is not None and (residual_has_gradient or operands.sinks is not None):
            row_sums = _row_sums(operands.sinks, cotangent, upstream)
            scale = job.config.scale * (1.0 if runner.scales is None else runner.scales[1])
            missing = centering.missing_gradient(job, operands, center, row_sums)
            d_query = d_query.astype(missing.dtype) + scale * missing
        sums = Operands(
            d_query,
            d_key,
            d_value,
            runner.parameter_gradients.get("bias"),
            runner.parameter_gradients.get("slopes"),
        )
        if operands.sinks is not None and "sinks" in wanted:
            sums = sums._replace(sinks=_sink_logit_gradients(operands.sinks, cotangent).sum((0, 2)))
        if runner.scales is not None:
            sums = _with_scale_gradient(sums, operands.query, runner.scales)
    cast = jax.tree.map(
        lambda x, like: x if x is None else x.astype(like.dtype),
        sums,
        operands,
        is_leaf=lambda x: x is None,
    )
    if operands.bias_function is not None and "bias_function" in wanted:
        summed = iter(runner.parameter_gradients["bias_tables"])
        tables = (next(summed) if is_parameter(x) else None for x in operands.bias_function.tables)
        cast = cast._replace(bias_function=replace(operands.bias_function, tables=tuple(tables)))
    return compat.vary(cast, compat.varying_axes(operands)), None


attend.defvjp(_attend_forward, _attend_backward, symbolic_zeros=True)


def _cotangent(found: Partial, upstream: Partial, dtype: jnp.dtype) -> Cotangent:
    """dO, and what every tile needs of each whole softmax: its log-sum-exp and its ``delta``."""
    d_out = jnp.zeros_like(found.out) if isinstance(upstream.out, SymbolicZero) else upstream.out
    d_out = d_out.astype(dtype)
    delta = _dot(d_out, found.out, found.lse.dtype).sum(-1).swapaxes(1, 2)
    if not isinstance(upstream.lse, SymbolicZero):
        delta -= upstream.lse
    return Cotangent(d_out, found.lse, jnp.where(jnp.isneginf(found.lse), 0.0, delta), found.low)


def _dot(anything: Array, factor: Array, dtype: jnp.dtype) -> Array:
    """The terms of a product in which a zero factor, as in a padded row, overrides NaN."""
    ignored = (factor == 0) & ~jnp.isfinite(anything)
    return jnp.where(ignored, 0, anything).astype(dtype) * factor.astype(dtype)


def _sink_logit_gradients(sinks: Array, cotangent: Cotangent) -> Array:
    """``[B, N, T]``: each query's gradient of its sink's logit."""
    logits = sinks[:, None] - finite_base(cotangent.lse)
    weights = jnp.exp(logits if cotangent.low is None else logits - cotangent.low)
    return -weights * cotangent.delta


def _row_sums(sinks: Array | None, cotangent: Cotangent, upstream: Partial) -> Array:
    """``[B, N, T]``: the gradients of a query's logits, summed over its keys. Raising all its
    logits, the sink's too, raises the log-sum-exp by as much and leaves the output as it is."""
    total = jnp.zeros_like(cotangent.lse)
    if not isinstance(upstream.lse, SymbolicZero):
        total = jnp.where(jnp.isneginf(cotangent.lse), 0.0, upstream.lse)
    return total if sinks is None else total - _sink_logit_gradients(sinks, cotangent)


def _with_scale_gradient(sums: Operands, query: Array, scales: Array) -> Operands:
    """The logits are linear in the scale and in the queries alike."""
    d_scale = _dot(query, sums.query, scales.dtype).sum() / scales[1]
    d_query, d_key = (jnp.where(scales[0] == 0, 0, x) for x in sums[:2])
    return sums._replace(query=d_query, key=d_key, scale=d_scale)
