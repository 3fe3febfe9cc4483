"""A multistage pipeline in shared memory: a producer fills slots by TMA ahead of their
consumers."""

from collections.abc import Callable
from typing import NamedTuple

from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from charm_jax._base.compat.mosaic import Ref
from charm_jax.kernels.pallas.arrays import (
    Arrays,
    slot_of,
)
from charm_jax.kernels.pallas.tile_scheduler import Index, quotient_and_remainder


class SmemPipeline(NamedTuple):
    """A circular buffer, with two barriers for each slot. Step s is in slot
    ``s % stages``. The producer calls `refill`, and each consumer `wait` and then `release`."""

    buffers: Arrays
    loaded: Ref  # completes when all of a slot's copies have landed
    freed: Ref  # completes when every reader has released the slot

    def slot(self, step: Index) -> Array:
        return quotient_and_remainder(step, self.loaded.shape[0])[1]

    def view(self, step: Index) -> dict[str, Ref]:
        return slot_of(self.buffers, self.slot(step))

    def wait(self, step: Index) -> dict[str, Ref]:
        plgpu.barrier_wait(self.loaded.at[self.slot(step)])
        return self.view(step)

    def release(self, step: Index) -> None:
        """Hands the slot back. Every wgmma that reads it must have been waited for."""
        plgpu.barrier_arrive(self.freed.at[self.slot(step)])

    def refill(self, step: Array, sources: Arrays, fence: Callable[[], None] | None) -> None:
        """Waits until the slot is free, and starts its copies. If consumers read it by plain loads,
        give a proxy ``fence``: nothing else orders those before TMA's writes."""
        slot = self.slot(step)

        @pl.when(step >= self.loaded.shape[0])
        def _() -> None:
            plgpu.barrier_wait(self.freed.at[slot])
            if fence:
                fence()

        for name, source in sources.items():
            plgpu.copy_gmem_to_smem(source, self.buffers[name].at[slot], self.loaded.at[slot])
