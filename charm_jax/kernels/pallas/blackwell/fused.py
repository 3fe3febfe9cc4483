"""Blackwell's one-kernel backward pass, in five products a block.

Rows are keys. dS goes to shared memory, from where it can be multiplied transposed, and a warpgroup
of its own adds each block's dQ to global memory by TMA. The kernel here is for heads of 64, and
that for heads of 128 is in `fused_in_place.py`.
"""

import abc
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from charm_jax._base.compat.mosaic import (
    Ref,
    gpu_proxy_fence,
    gpu_store_swizzled,
    gpu_wait_for_tensor_memory,
)
from charm_jax.kernels.pallas.arrays import (
    Arrays,
    swizzled,
)
from charm_jax.kernels.pallas.backward import K_OR_Q, V_OR_DO
from charm_jax.kernels.pallas.blackwell.backward import Backward, TensorMemory
from charm_jax.kernels.pallas.blackwell.warp_specialization import (
    Scratch,
    each_step,
    tensor_core_barrier,
    tmem_matrix,
    wait_to_multiply,
)
from charm_jax.kernels.pallas.tuning import TENSOR_ROWS
from charm_jax.kernels.pallas.work_tile import KernelInputs, WorkTile


class Exchange(NamedTuple):
    d_logits: Ref  # dS in shared memory: [keys, queries]
    product: Ref  # a block's dQ in tensor memory
    product_read: Ref  # completes when that is in registers
    d_query_smem: Ref  # dQ in shared memory: [queries, channels]


class FusedBase(Backward):
    """Has one more warpgroup, for dQ."""

    producer_warpgroups = 2

    @abc.abstractmethod
    def store_d_query(self, work: WorkTile, scratch: Scratch) -> None:
        """That warpgroup's loop, which adds each step's dQ to global memory."""

    def run(self, get_work: Callable[[], WorkTile], warpgroup: Array, scratch: Scratch) -> None:
        super().run(get_work, warpgroup, scratch)

        @pl.when(warpgroup == self.consumer_warpgroups + 1)
        def _() -> None:
            own = get_work()
            pl.when(own.steps > 0)(lambda: self.store_d_query(own, scratch))


class Fused(FusedBase):
    def tmem(self, inputs: KernelInputs) -> TensorMemory:
        tmem, keys, queries = super().tmem(inputs), inputs.rows[K_OR_Q], self.blocks.columns
        exchange = Exchange(
            swizzled((TENSOR_ROWS, queries), keys.dtype),
            tmem_matrix(keys.shape[-1]),
            tensor_core_barrier(),
            swizzled((queries, keys.shape[-1]), jnp.float32),
        )
        # Tensor memory has no room for dS, so dK reads it from shared memory too.
        return tmem._replace(factors={V_OR_DO: tmem.factors[V_OR_DO]}, exchange=exchange)

    def factor(self, tmem: TensorMemory, operand: str) -> Ref:
        return tmem.factors.get(operand, tmem.exchange.d_logits)

    def store(
        self, tmem: TensorMemory, columns: slice | pl.Slice, factors: dict[str, Array]
    ) -> None:
        super().store(tmem, columns, factors)
        gpu_store_swizzled(tmem.exchange.d_logits.at[:, columns], factors[K_OR_Q], self.layout)
        gpu_proxy_fence()

    def accumulate(self, scratch: Scratch, warpgroup: int, columns: Arrays, step: Array) -> None:
        super().accumulate(scratch, warpgroup, columns, step)
        exchange, keys = scratch.tmem.exchange, scratch.rows[K_OR_Q].at[0]
        wait_to_multiply(exchange.product_read)
        plgpu.tcgen05_mma(
            exchange.product, exchange.d_logits.transpose((1, 0)), keys, accumulate=False
        )

    def store_d_query(self, work: WorkTile, scratch: Scratch) -> None:
        exchange, factors_read = scratch.tmem.exchange, scratch.barriers.factors_read.at[0]
        scale = work.gradient_scale()
        plgpu.barrier_wait(factors_read)  # The arrival that stands for the step before the first.
        plgpu.barrier_arrive(exchange.product_read)

        @each_step(work)
        def _(step: Array) -> None:
            target = work.columns(work.column_results, step)["query"]
            plgpu.barrier_wait(factors_read)
            product = self.load(exchange.product)
            gpu_wait_for_tensor_memory("load")
            plgpu.barrier_arrive(exchange.product_read)
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)
            gpu_store_swizzled(exchange.d_query_smem, product * scale, self.layout)
            plgpu.commit_smem()
            plgpu.copy_smem_to_gmem(exchange.d_query_smem, target, reduction_op="add")

        plgpu.wait_smem_to_gmem(0, wait_read_only=True)
