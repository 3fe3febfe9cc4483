"""Detects set-ups in which communication is *exposed*: XLA runs it between kernels, and not at the
same time as them."""

import jax

from charm_jax._base import compat, xla_flags
from charm_jax.cluster.chips import Chip

# The major compute capabilities for which XLA's latency-hiding scheduler is on by default.
HIDE_LATENCY_UNASKED = (9, 10)


def why_exposed(chip: Chip, routes: int) -> str | None:
    """A warning that names the cause and the XLA flags that fix it, or ``None`` if transfers will
    overlap compute. ``routes`` is the most permutations that are to be in flight during one kernel.
    """
    if not routes or chip.platform not in ("cuda", "rocm"):
        return None
    causes, flags = [], []
    by_default = chip.capability is not None and chip.capability[0] in HIDE_LATENCY_UNASKED
    if not by_default and not xla_flags.asks_for_latency_hiding():
        causes.append(f"XLA's latency-hiding scheduler is off by default on {chip.kind}")
        flags.append(f"--{xla_flags.LATENCY_HIDING}=true")
    if not compat.GROUPS_OVERLAP and routes > xla_flags.overlap_limit():
        causes.append(
            f"jax {jax.__version__}, unlike 0.11.2 and later, hides too few of a step's transfers"
            " where they go to several peers"
        )
        flags.append(f"--{xla_flags.OVERLAP_LIMIT}={max(routes, xla_flags.USUAL_OVERLAP_LIMIT)}")
    if not causes:
        return None
    return (
        f"transfers may not overlap compute, because {', and '.join(causes)};"
        f" add {' '.join(flags)} to XLA_FLAGS before JAX starts"
    )
