"""The flags of XLA's GPU scheduler that overlap depends on, as ``XLA_FLAGS`` gives them."""

import os
import re

import jax

from charm_jax._base import compat

LATENCY_HIDING = "xla_gpu_enable_latency_hiding_scheduler"
OVERLAP_LIMIT = "xla_gpu_experimental_parallel_collective_overlap_limit"
# The peers that a device has in one step of any schedule on up to 32 devices.
USUAL_OVERLAP_LIMIT = 32
# No flag, but a variable that XLA reads as JAX starts: the most GiB of pinned host memory a GPU.
PINNED_LIMIT, DEFAULT_PINNED_GIB = "XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB", 64


def value(name: str) -> str | None:
    """A flag's value in ``XLA_FLAGS``, or ``None``. The last that is given counts, and a bare flag
    means "true"."""
    given = re.findall(rf"--{name}(?:=(\S*))?(?!\S)", os.environ.get("XLA_FLAGS", ""))
    return (given[-1].strip("\"'").lower() or "true") if given else None


def asks_for_latency_hiding() -> bool:
    level = str(jax.config.values["jax_optimization_level"])
    return value(LATENCY_HIDING) in ("true", "1") or level.endswith(("O1", "O2", "O3"))


def overlap_limit() -> int:
    """How many collectives XLA keeps in flight at once."""
    given = value(OVERLAP_LIMIT) or ""
    return int(given) if given.isdecimal() else 1


def for_overlap() -> dict[str, bool | int]:
    """The flags that let every GPU overlap transfers on this jax, as a mapping that serves as
    ``compiler_options`` too."""
    limit = {} if compat.GROUPS_OVERLAP else {OVERLAP_LIMIT: USUAL_OVERLAP_LIMIT}
    return {LATENCY_HIDING: True, **limit}
