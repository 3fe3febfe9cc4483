"""The forward and backward passes, joined by a VJP that keeps only inputs, output and residual."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values

from charm_jax._base import compat
from charm_jax.executor import buffers
from charm_jax.executor.job import Context, Job, Operands
from charm_jax.executor.run import Data, Message, Run
from charm_jax.kernels import interface
from charm_jax.kernels.interface import Cotangent, Gradients, Partial
from charm_jax.plans.plan import Side, Tile, Transfer

CHECKPOINT_NAMES = ("charm_attention_output", "charm_attention_residual")


class Forward(Run):
    merged_by_kernels = Side.QUERY

    def __init__(self, job: Job, operands: Operands, context: Context) -> None:
        plan = job.plans.forward()
        super().__init__(job, plan, operands, context, Data(operands[:1], context.query_segments))
        if operands.sinks is not None:  # A sink is a partial with a logit and no value.
            out, lse = self.nothing(Side.QUERY)
            sinks = jnp.broadcast_to(operands.sinks[:, None], lse.shape)
            self.results[Side.QUERY] = Partial(out, sinks)

    def compute(self, tile: Tile, arrays: interface.Tile, queries: Data) -> None:
        carry, arrival, last = self.take(tile, Side.QUERY)
        last &= not self.job.decoding  # The caller has yet to merge the devices' outputs.
        found = self.job.kernel.forward(arrays, self.rules, carry, arrival, last)
        self.give(tile, Side.QUERY, found)

    def combine(self, total: Partial | None, results: Partial) -> Partial:
        return interface.merge(total, results)

    def nothing(self, side: Side) -> Partial:
        batch, tokens, heads, _ = self.operands.query.shape
        empty = Partial(
            jnp.zeros((batch, tokens, heads, self.operands.value.shape[3]), jnp.float32),
            jnp.full((batch, heads, tokens), -jnp.inf, jnp.float32),
        )
        return compat.vary(empty, compat.varying_axes(self.operands))

    def received(self, results: Partial, transfer: Transfer) -> Partial:
        # A device that no one sends to gets zeros, and a log-sum-exp of zero is not empty.
        is_receiver = self.is_receiver(transfer)
        if is_receiver is True:
            return results
        return results._replace(lse=jnp.where(is_receiver, results.lse, -jnp.inf))


class Backward(Run):
    """Results are tuples of gradients, shaped like a piece's arrays."""

    merged_by_kernels = Side.KEY  # The fastest kernel adds to dQ without reading it.

    def __init__(
        self,
        job: Job,
        operands: Operands,
        context: Context,
        cotangent: Cotangent,
        wanted: frozenset[str],
    ) -> None:
        plan = job.plans.backward()
        queries = Data(operands[:1], context.query_segments, cotangent)
        super().__init__(job, plan, operands, context, queries)
        self.kernel = job.choice.backward_kernel(slopes="slopes" in wanted)
        for name in sorted(wanted & {"bias", "slopes"}):
            self.results[name] = _zeros(getattr(operands, name))

    def compute(self, tile: Tile, arrays: interface.Tile, queries: Data) -> None:
        assert queries.cotangent is not None
        of_queries, of_keys = (self.take(tile, side) for side in Side)
        (d_query,), (d_key, d_value) = of_queries.carry or (None,), of_keys.carry or (None, None)
        arrival = Gradients(None, *(of_keys.arrival or ()))
        last = frozenset(("query",) * of_queries.last + ("key", "value") * of_keys.last)
        carry = Gradients(
            d_query,
            d_key,
            d_value,
            _zeros(arrays.bias) if "bias" in self.results else None,
            _zeros(arrays.slopes) if "slopes" in self.results else None,
        )
        sums = self.kernel.backward(arrays, self.rules, queries.cotangent, carry, arrival, last)
        self.give(tile, Side.QUERY, (sums.query,))
        self.give(tile, Side.KEY, (sums.key, sums.value))
        if sums.bias is not None:
            self._return_bias(tile, sums.bias)
        if sums.slopes is not None:
            total = self.results["slopes"]
            starts, sizes = self.window(tile.queries[0]).box(total, None, 0, None)
            added = buffers.read_box(total, starts, sizes) + sums.slopes
            self.results["slopes"] = buffers.write_box(total, added, starts)

    def _return_bias(self, tile: Tile, gradient: Array) -> None:
        for strip in self.dense["bias"].strips(tile):

            def deliver(rows: Array, strip: Any = strip) -> None:
                self.results["bias"] = strip.add_to(self.results["bias"], rows)

            rows, gradient = jnp.split(gradient, [strip.rows], axis=2)
            if strip.piece is None:
                deliver(rows)
            else:
                self.mail.append(Message(rows, strip.piece.holder, deliver))

    def combine(self, total: Any, results: Any) -> Any:
        results = tuple(x.astype(jnp.float32) for x in results)
        return results if total is None else jax.tree.map(jnp.add, total, results)

    def nothing(self, side: Side) -> Any:
        return tuple(map(_zeros, self.operands[:1] if side is Side.QUERY else self.operands[1:3]))


def _zeros(like: Any) -> Array:
    return jnp.zeros_like(like, jnp.float32)


def _forward(job: Job, operands: Operands, context: Context) -> tuple[Array, Array]:
    with jax.named_scope("attention_forward"):
        run = Forward(job, operands, context)
        run.play()
        out, lse = run.total(Side.QUERY)
    return out if job.decoding else out.astype(operands.query.dtype), lse


# ``(out [B, T, N, V], lse [B, N, T])``. All inputs must vary over the same mesh axes.
attend = jax.custom_vjp(_forward, nondiff_argnums=(0,))


@jax.tree_util.register_static
class _Wanted(frozenset[str]):
    """The operands whose gradients are asked for."""


def _attend_forward(job: Job, operands: Any, context: Any) -> tuple[Any, Any]:
    wanted = _Wanted(name for name, x in operands._asdict().items() if x and x.perturbed)
    operands, context = custom_vjp_primal_tree_values((operands, context))
    outputs = tuple(map(checkpoint_name, _forward(job, operands, context), CHECKPOINT_NAMES))
    return outputs, (operands, context, outputs, wanted)


def _attend_backward(job: Job, saved: Any, cotangents: Any) -> tuple[Operands, None]:
    operands, context, (out, lse), wanted = saved
    d_out, d_lse = cotangents
    d_out = jnp.zeros_like(out) if isinstance(d_out, SymbolicZero) else d_out
    with jax.named_scope("attention_backward"), compat.vmapped_axes(dict(job.vmapped)):
        d_out = d_out.astype(operands.query.dtype)
        delta = (d_out.astype(jnp.float32) * out.astype(jnp.float32)).sum(-1).swapaxes(1, 2)
        if not isinstance(d_lse, SymbolicZero):
            delta -= d_lse
        delta = jnp.where(jnp.isneginf(lse), 0.0, delta)
        run = Backward(job, operands, context, Cotangent(d_out, lse, delta), wanted)
        run.play()
        sinks = None
        if "sinks" in wanted:
            weights = jnp.exp(operands.sinks[:, None] - jnp.where(jnp.isneginf(lse), 0.0, lse))
            sinks = -(weights * delta).sum((0, 2))
        extras = (run.results.get("bias"), run.results.get("slopes"), sinks)
        sums = (*run.total(Side.QUERY), *run.total(Side.KEY), *extras)
    cast: Any = (
        x if x is None else x.astype(like.dtype) for x, like in zip(sums, operands, strict=True)
    )
    return compat.vary(Operands(*cast), compat.varying_axes(operands)), None


attend.defvjp(_attend_forward, _attend_backward, symbolic_zeros=True)
