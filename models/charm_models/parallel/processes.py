"""Agreement among the processes of a run. With one process, nothing is exchanged."""

import jax
import numpy as np
from jax.experimental import multihost_utils


def gather(value: int) -> list[int]:
    """Every process's value, in order."""
    if jax.process_count() == 1:
        return [int(value)]
    halves = np.array([value], np.int64).view(np.int32)  # JAX would cut 64 bits to 32.
    return multihost_utils.process_allgather(halves).view(np.int64).ravel().tolist()


def largest(value: int) -> int:
    return max(gather(value))


def wait_for_all() -> None:
    gather(0)
