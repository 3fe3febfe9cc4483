"""The forward and backward passes, as runs of a plan."""

from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import Array

from charm_jax._base import compat
from charm_jax._base.promotion import wide
from charm_jax.executor import buffers
from charm_jax.executor.centering import Centered
from charm_jax.executor.dense import Strip
from charm_jax.executor.job import Context, Job, Operands
from charm_jax.executor.run import Data, Message, Run
from charm_jax.kernels import interface
from charm_jax.kernels.interface import Gradients, Partial, Rules, TileArrays
from charm_jax.masks.bias import is_parameter
from charm_jax.plans.plan import Side, Tile, Transfer

Sums = tuple[Array, ...]  # (dQ,) or (dK, dV)


class ForwardRun(Run[Partial]):
    merged_by_kernels = Side.QUERY

    def __init__(self, job: Job, operands: Operands, context: Context) -> None:
        plan = job.plans.forward()
        queries = Data(operands[:1], context.visibility.query_data)
        super().__init__(job, plan, operands, context, queries)
        if operands.sinks is not None:  # A sink is a partial with a logit and no value.
            empty = self.nothing(Side.QUERY)
            sinks = jnp.broadcast_to(operands.sinks[:, None], empty.lse.shape)
            self.results[Side.QUERY] = empty._replace(lse=sinks)

    def compute(self, tile: Tile, arrays: TileArrays, rules: Rules, queries: Data) -> None:
        carry, arrival, last = self.take(tile, Side.QUERY)
        last &= not self.job.decoding  # The caller has yet to merge the devices' outputs.
        found = self.job.kernel.forward(arrays, rules, carry, arrival, last)
        self.give(tile, Side.QUERY, found)

    def combine(self, total: Partial | None, results: Partial) -> Partial:
        return interface.merge(total, results)

    def nothing(self, side: Side) -> Partial:
        biased = self.operands.bias is not None or self.rules.bias is not None
        empty = interface.empty_partial(self.operands.query, self.operands.value, biased)
        return compat.vary(empty, compat.varying_axes(self.operands))

    def received(self, results: Partial, transfer: Transfer) -> Partial:
        # A device that no one sends to gets zeros, and a log-sum-exp of zero is not empty.
        is_receiver = self.is_receiver(transfer)
        if is_receiver is True:
            return results
        return results._replace(lse=jnp.where(is_receiver, results.lse, -jnp.inf))


class BackwardRun(Run[Sums]):
    merged_by_kernels = Side.KEY  # The fastest kernel adds to dQ without reading it.

    def __init__(
        self,
        job: Job,
        inputs: Centered,
        context: Context,
        wanted: frozenset[str],
        pulls_residual: bool,
    ) -> None:
        operands, cotangent, self.key_center = inputs
        plan = job.plans.backward()
        queries = Data(operands[:1], context.visibility.query_data, cotangent)
        super().__init__(job, plan, operands, context, queries)
        self.rules = replace(self.rules, pulls_residual=pulls_residual)
        self.kernel = job.choice.backward_kernel(slopes="slopes" in wanted)
        for name in sorted(wanted & {"bias", "slopes"}):
            self.unsharded[name] = self._zeros(getattr(operands, name))
        if operands.bias_function is not None and "bias_function" in wanted:
            parameters = filter(is_parameter, operands.bias_function.tables)
            self.unsharded["bias_tables"] = tuple(map(jnp.zeros_like, parameters))

    def compute(self, tile: Tile, arrays: TileArrays, rules: Rules, queries: Data) -> None:
        assert queries.cotangent is not None
        if self.key_center is not None:
            center = self.window(tile.keys[0]).take(self.key_center, batch=0, heads=1)
            arrays = arrays._replace(key_center=center)
        of_queries, of_keys = (self.take(tile, side) for side in Side)
        (d_query,), (d_key, d_value) = of_queries.carry or (None,), of_keys.carry or (None, None)
        arrival = Gradients(None, *(of_keys.arrival or ()))
        last = frozenset(("query",) * of_queries.last + ("key", "value") * of_keys.last)
        carry = Gradients(
            d_query,
            d_key,
            d_value,
            self._zeros(arrays.bias) if "bias" in self.unsharded else None,
            self._zeros(arrays.slopes) if "slopes" in self.unsharded else None,
            self.unsharded.get("bias_tables"),
        )
        sums = self.kernel.backward(arrays, rules, queries.cotangent, carry, arrival, last)
        assert sums.query is not None and sums.key is not None and sums.value is not None
        self.give(tile, Side.QUERY, (sums.query,))
        self.give(tile, Side.KEY, (sums.key, sums.value))
        if sums.bias is not None:
            self._return_bias(tile, sums.bias)
        if sums.bias_tables is not None:
            self.unsharded["bias_tables"] = sums.bias_tables
        if sums.slopes is not None:
            total = self.unsharded["slopes"]
            starts, sizes = self.window(tile.queries[0]).box(total, None, 0, None)
            added = buffers.read_box(total, starts, sizes) + sums.slopes
            self.unsharded["slopes"] = buffers.write_box(total, added, starts)

    def _return_bias(self, tile: Tile, gradient: Array) -> None:
        for strip in self.dense["bias"].strips(tile):

            def deliver(rows: Array, strip: Strip = strip) -> None:
                self.unsharded["bias"] = strip.add_to(self.unsharded["bias"], rows)

            rows, gradient = jnp.split(gradient, [strip.rows], axis=2)
            if strip.piece is None:
                deliver(rows)
            else:
                self.mail.append(Message(rows, strip.piece.holder, deliver))

    def combine(self, total: Sums | None, results: Sums) -> Sums:
        results = tuple(x.astype(wide(x.dtype)) for x in results)
        return results if total is None else jax.tree.map(jnp.add, total, results)

    def nothing(self, side: Side) -> Sums:
        return tuple(
            map(self._zeros, self.operands[:1] if side is Side.QUERY else self.operands[1:3])
        )

    def _zeros(self, like: Array | None) -> Array:
        assert like is not None
        return jnp.zeros_like(like, wide(self.operands.query.dtype))
