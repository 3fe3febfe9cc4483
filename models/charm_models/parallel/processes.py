"""Small collectives among the processes of a multi-host run. One process exchanges nothing."""

import jax
import numpy as np
from jax.experimental import multihost_utils


def all_gather(value: int) -> list[int]:
    """Every process's value, in order."""
    if jax.process_count() == 1:
        return [int(value)]
    halves = np.array([value], np.int64).view(np.int32)  # JAX would cut 64 bits to 32.
    return multihost_utils.process_allgather(halves).view(np.int64).ravel().tolist()


def all_max(value: int) -> int:
    return max(all_gather(value))


def barrier() -> None:
    all_gather(0)
