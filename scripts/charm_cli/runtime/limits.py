"""Refuses sizes that could never fit, before any time is spent on compiling them."""

import os
from typing import TYPE_CHECKING

from charm_cli._base.errors import UsageError
from charm_cli.runtime import devices

if TYPE_CHECKING:
    from charm_models.model.config import ModelConfig
    from jax.sharding import Mesh

MOST_SIZE = 2**29  # Of any one of a run's sizes. Positions and indices are int32.
MOST_TURNS = 10**6
HALF, FLOAT32 = 2, 4  # Bytes. No dtype here is smaller than half precision.


def check_memory(what: str, least_bytes: int, mesh: "Mesh") -> None:
    """Refuses ``what`` if ``least_bytes`` is more than all the devices have together.

    Pass a lower bound, so that nothing that fits is refused.
    """
    chip = devices.chip(mesh)
    if chip.platform == "cpu":
        hosts = len({device.process_index for device in mesh.devices.flat})
        memory = hosts * os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    else:  # Where a device does not say, more than any has.
        memory = mesh.size * (chip.memory or 2**40)
    if least_bytes > memory:
        raise UsageError(
            f"{what} needs at least {least_bytes // 10**9:,} GB, and the devices have"
            f" {memory / 1e9:,.0f} GB in all; use smaller sizes"
        )


def check_training(
    config: "ModelConfig", batch: int, length: int, mesh: "Mesh", accumulate: int = 1
) -> None:
    """`check_memory` for a step: the weights, Adam's moments, the tokens and each layer's input.
    An accelerator may offload the last, and the choice of a remat policy checks that."""
    from charm_models.model.weights import inventory

    state = inventory.size_in_bytes(config) + 2 * FLOAT32 * inventory.count_parameters(
        config, only_trained=True
    )
    saved = HALF * (batch // accumulate) * length * config.width * config.layers
    saved *= devices.on_cpu(mesh)
    what = (
        f"a step of {inventory.count_parameters(config):,} parameters on {batch} x {length} tokens"
    )
    check_memory(what, state + 4 * batch * length + saved, mesh)
