"""The table of modes. A new mode is a subclass of `Implementation`, and an entry here."""

from typing import Literal, cast

from cais_jax.matmuls.modes import auto, barrier, nvlink, overlap, switch
from cais_jax.matmuls.modes.interface import Implementation

Mode = Literal["barrier", "overlap", "switch", "auto", "nvlink"]
IMPLEMENTATIONS: dict[Mode, Implementation] = {
    "barrier": barrier.BarrierMode(),
    "overlap": overlap.OverlapMode(),
    "switch": switch.SwitchMode(),
    "auto": auto.AutoMode(),
    "nvlink": nvlink.NvlinkMode(),
}
MODES: tuple[Mode, ...] = tuple(IMPLEMENTATIONS)


def implementation(mode: str) -> Implementation:
    if mode not in MODES:
        *others, last = map(repr, sorted(MODES))
        raise ValueError(f"unknown mode {mode!r}; use {', '.join(others)} or {last}")
    return IMPLEMENTATIONS[cast(Mode, mode)]
