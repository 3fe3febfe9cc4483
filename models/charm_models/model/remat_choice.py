"""Picks the fastest remat policy whose `Footprint` fits the device, and refuses a step that none
fits."""

import bisect
import dataclasses
from collections.abc import Callable

from jax import Array

from charm_jax._base.xla_flags import PINNED_LIMIT
from charm_models.model.footprint import Footprint, Model
from charm_models.parallel import capacity, remat
from charm_models.parallel.parallelism import Parallelism
from charm_models.parallel.remat import RematPolicy

# A pinned policy is refused only if its estimate is this far over, so that none that fits is.
PINNED_DOUBT = 1.25


def choose_policy(step: Footprint) -> RematPolicy:
    """The model's pinned policy, or the fastest that fits, or else the leanest."""
    parallel = step.parallel
    if pinned := remat.pinned_policy(parallel.remat):
        return pinned
    if (available := capacity.capacity(parallel.mesh)) is None:
        return remat.RECOMPUTE
    fitting = (each for each in remat.FASTEST_FIRST if step.under(each).fits(available))
    return next(fitting, remat.FASTEST_FIRST[-1])


def policy_on_shards(model: Model, tokens: Array) -> RematPolicy:
    """`choose_policy` inside ``shard_map``, from one device's ``[B/d, T/(s·t)]`` tokens."""
    (rows, length), size = tokens.shape, model.parallel.size
    return choose_policy(Footprint(model, rows * size("data"), length * size("seq", "tensor")))


def fitted(step: Footprint, refuses: bool = True) -> Parallelism:
    """The step's options, with `choose_policy`'s policy. If that does not fit, attention takes its
    leanest schedule too. A step that still can't fit is refused, with what would."""
    policy, available = choose_policy(step), capacity.capacity(step.parallel.mesh)
    if available is not None and not step.under(policy).fits(available):
        step = step.with_leanest_schedule()
        policy = choose_policy(step)
        if refuses:
            _check(step, policy, available)
    return dataclasses.replace(step.parallel, remat=policy.name)


def _check(step: Footprint, policy: RematPolicy, available: capacity.Memory) -> None:
    parallel = step.parallel
    needed, pinned = step.under(policy), parallel.remat != "auto"
    if needed.fits(available._replace(device=int(available.device * PINNED_DOUBT**pinned))):
        return
    policies = [policy] if pinned else remat.FASTEST_FIRST

    def fits(length: int, scale: int = 1) -> bool:
        return any(step.under(each, length, scale).fits(available) for each in policies)

    fixes = []
    if pinned and any(step.under(each).fits(available) for each in remat.FASTEST_FIRST):
        fixes.append("leave the remat policy at auto")
    if longest := _longest(step.length, fits):
        fixes.append(f"use a length of at most {longest:,}")
    if scale := next((2**n for n in range(1, 11) if fits(step.length, 2**n)), None):
        sizes = dict(parallel.mesh.shape) | {"seq": scale * parallel.size("seq")}
        mesh = ",".join(f"{axis}={size}" for axis, size in sizes.items() if size > 1)
        fixes.append(f"use the mesh {mesh}")
    if step.rows > parallel.size("data") and longest:
        fixes.append("accumulate the batch in more parts")
    if needed.host > available.host == capacity.pinned_limit():
        fixes.append(f"raise {PINNED_LIMIT} before JAX starts")
    on_host = f" and {needed.host / 1e9:,.1f} GB of its host" * policy.offload
    of_host = f" and {available.host / 1e9:,.1f} GB" * policy.offload
    raise ValueError(
        f"a step on {step.rows:,} x {step.length:,} tokens needs about"
        f" {needed.device / 1e9:,.1f} GB of each device{on_host} under the"
        f"{' leanest' * (not pinned)} remat policy {policy.name}, and JAX may use"
        f" {available.device / 1e9:,.1f} GB{of_host}; "
        + ", or ".join(fixes or ["use a smaller model, or a tensor axis"])
    )


def _longest(too_long: int, fits: Callable[[int], bool]) -> int:
    """The longest length that fits, rounded down to 8 significant bits; 0 if none does."""
    longest = bisect.bisect_left(range(1, too_long), True, key=lambda length: not fits(length))
    return longest - longest % (1 << max(longest.bit_length() - 8, 0))
