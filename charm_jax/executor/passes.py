"""The two passes. Forward, results are partial outputs, merged by their log-sum-exps. Backward,
they are gradients, and are summed."""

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
from charm_jax.executor.runner import PieceData, PlanRunner, Send
from charm_jax.kernels import confinement, interface
from charm_jax.kernels.interface import Gradients, KernelConfig, Partial, TileArrays
from charm_jax.masks.bias import is_parameter
from charm_jax.plans.plan import Side, Tile, Transfer

Sums = tuple[Array, ...]  # (dQ,) or (dK, dV)


def _confines_at_home(job: Job) -> bool:
    """Whether to confine faults to their documents once, in each shard, which spares the kernel a
    pass over its operands in every tile."""
    needed = job.choice.entry.uses_confinement and job.config.mask.separates_documents
    return needed and job.sizes.devices > 1


class ForwardRunner(PlanRunner[Partial]):
    merged_by_kernels = Side.QUERY

    def __init__(self, job: Job, operands: Operands, context: Context) -> None:
        plan = job.plans.forward()
        if confined := _confines_at_home(job):
            key, value = confinement.for_forward(operands.key, operands.value)
            operands = operands._replace(key=key, value=value)
        queries = PieceData(operands[:1], context.visibility.query_data)
        super().__init__(job, plan, operands, context, queries)
        self.config = replace(self.config, faults_confined=confined)
        if operands.sinks is not None:  # A sink is a partial with a logit and no value.
            empty = self.empty_results(Side.QUERY)
            sinks = jnp.broadcast_to(operands.sinks[:, None], empty.lse.shape)
            self.results[Side.QUERY] = empty._replace(lse=sinks)

    def compute(
        self, tile: Tile, arrays: TileArrays, config: KernelConfig, queries: PieceData
    ) -> None:
        carry, arrival, last = self.take_accumulators(tile, Side.QUERY)
        last &= not self.job.decoding  # The caller has yet to merge the devices' outputs.
        found = self.job.kernel.forward(arrays, config, carry, arrival, last)
        self.store_results(tile, Side.QUERY, found)

    def combine(self, total: Partial | None, results: Partial) -> Partial:
        return interface.merge(total, results)

    def empty_results(self, side: Side) -> Partial:
        biased = self.operands.bias is not None or self.config.bias is not None
        empty = interface.empty_partial(self.operands.query, self.operands.value, biased)
        return compat.vary(empty, compat.varying_axes(self.operands))

    def mend_unreceived(self, results: Partial, transfer: Transfer) -> Partial:
        # A device that no one sends to gets zeros, and a log-sum-exp of zero is not empty.
        is_receiver = self.is_receiver(transfer)
        if is_receiver is True:
            return results
        return results._replace(lse=jnp.where(is_receiver, results.lse, -jnp.inf))


class BackwardRunner(PlanRunner[Sums]):
    merged_by_kernels = Side.KEY  # The fastest kernel adds to dQ without reading it.

    def __init__(
        self,
        job: Job,
        inputs: Centered,
        context: Context,
        wanted: frozenset[str],
        residual_has_gradient: bool,
    ) -> None:
        operands, cotangent, self.key_center = inputs
        plan = job.plans.backward()
        self.kernel = job.choice.backward_kernel(slopes="slopes" in wanted)
        if confined := _confines_at_home(job) and self.kernel is job.kernel:
            query, key, value, cotangent = confinement.for_backward(*operands[:3], cotangent)
            operands = operands._replace(query=query, key=key, value=value)
        queries = PieceData(operands[:1], context.visibility.query_data, cotangent)
        super().__init__(job, plan, operands, context, queries)
        self.needs_static_positions |= self.kernel is not job.kernel  # It is then XLA's.
        self.config = replace(
            self.config, residual_has_gradient=residual_has_gradient, faults_confined=confined
        )
        for name in sorted(wanted & {"bias", "slopes"}):
            self.parameter_gradients[name] = self._zeros(getattr(operands, name))
        if operands.bias_function is not None and "bias_function" in wanted:
            parameters = filter(is_parameter, operands.bias_function.tables)
            self.parameter_gradients["bias_tables"] = tuple(map(jnp.zeros_like, parameters))

    def compute(
        self, tile: Tile, arrays: TileArrays, config: KernelConfig, queries: PieceData
    ) -> None:
        assert queries.cotangent is not None
        if self.key_center is not None:
            center = self.shard_slice(tile.keys[0]).take(self.key_center, batch=0, heads=1)
            arrays = arrays._replace(key_center=center)
        of_queries, of_keys = (self.take_accumulators(tile, side) for side in Side)
        (d_query,), (d_key, d_value) = of_queries.carry or (None,), of_keys.carry or (None, None)
        arrival = Gradients(None, *(of_keys.arrival or ()))
        last = frozenset(("query",) * of_queries.last + ("key", "value") * of_keys.last)
        carry = Gradients(
            d_query,
            d_key,
            d_value,
            self._zeros(arrays.bias) if "bias" in self.parameter_gradients else None,
            self._zeros(arrays.slopes) if "slopes" in self.parameter_gradients else None,
            self.parameter_gradients.get("bias_tables"),
        )
        sums = self.kernel.backward(arrays, config, queries.cotangent, carry, arrival, last)
        assert sums.query is not None and sums.key is not None and sums.value is not None
        self.store_results(tile, Side.QUERY, (sums.query,))
        self.store_results(tile, Side.KEY, (sums.key, sums.value))
        if sums.bias is not None:
            self._return_bias(tile, sums.bias)
        if sums.bias_tables is not None:
            self.parameter_gradients["bias_tables"] = sums.bias_tables
        if sums.slopes is not None:
            total = self.parameter_gradients["slopes"]
            starts, sizes = self.shard_slice(tile.queries[0]).box(total, None, 0, None)
            added = buffers.read_box(total, starts, sizes) + sums.slopes
            self.parameter_gradients["slopes"] = buffers.write_box(total, added, starts)

    def _return_bias(self, tile: Tile, gradient: Array) -> None:
        for strip in self.dense["bias"].strips(tile):

            def deliver(rows: Array, strip: Strip = strip) -> None:
                self.parameter_gradients["bias"] = strip.add_to(
                    self.parameter_gradients["bias"], rows
                )

            rows, gradient = jnp.split(gradient, [strip.rows], axis=2)
            if strip.piece is None:
                deliver(rows)
            else:
                self.outbox.append(Send(rows, strip.piece.holder, deliver))

    def combine(self, total: Sums | None, results: Sums) -> Sums:
        results = tuple(x.astype(wide(x.dtype)) for x in results)
        return results if total is None else jax.tree.map(jnp.add, total, results)

    def empty_results(self, side: Side) -> Sums:
        return tuple(
            map(self._zeros, self.operands[:1] if side is Side.QUERY else self.operands[1:3])
        )

    def _zeros(self, like: Array | None) -> Array:
        assert like is not None
        return jnp.zeros_like(like, wide(self.operands.query.dtype))
