"""How a kernel reaches the other devices of its axis, and waits for them.

A peer is named by its *distance*: how many places after this device it is on the axis. The host
makes TMA's descriptors, and can make one only for a distance that is known at trace time.

Signals are sent one by one, since ``semaphore_signal_parallel`` fences after it signals.
"""

from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from charm_jax._base.compat.mosaic import Ref
from charm_jax._base.overlap import AxisName
from charm_jax.kernels.pallas.tile_scheduler import Index


@dataclass(frozen=True)
class Peers:
    axis_name: AxisName
    count: int  # With this device.

    def rank(self, distance: Index = 0) -> Array:
        if self.count == 1:
            return jnp.int32(0)
        own = lax.axis_index(self.axis_name)
        return lax.rem(own + distance, jnp.int32(self.count))

    def memory(self, ref: Ref, distance: int) -> Ref:
        """The same part of the same array, on the device at that distance."""
        if distance % self.count == 0:
            return ref
        return plgpu.remote_ref(ref, {self.axis_name: self.rank(distance)})

    def signal(self, semaphore: Ref, distance: int) -> None:
        pl.semaphore_signal(semaphore, device_id={self.axis_name: self.rank(distance)})


def await_stores() -> None:
    """Until this thread's TMA stores have landed. To await only their reads would be a race."""
    plgpu.wait_smem_to_gmem(0, wait_read_only=False)


def await_own_blocks(semaphore: Ref, signals: int) -> None:
    plgpu.semaphore_wait(semaphore, signals, decrement=False, memory_scope="gpu")


def await_peers(semaphore: Ref, signals: int) -> None:
    """A kernel lasts as long as its last thread block, so only one has to wait."""
    first = lax.axis_index("block") == 0
    pl.when(first)(lambda: pl.semaphore_wait(semaphore, signals, decrement=False))
