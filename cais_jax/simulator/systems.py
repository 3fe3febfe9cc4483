"""The table of simulated systems. They differ only in mechanism: none has a fitted factor."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Literal, NamedTuple

from cais_jax.simulator import baselines, cais, nvlink_mode, overlap_mode
from cais_jax.simulator.machine import RunResult
from cais_jax.simulator.problem import Problem
from cais_jax.switch.coordination import Coordination
from cais_jax.switch.settings import Switch


class System(NamedTuple):
    """One way to run a sub-layer.

    Attributes:
        bands: How it cuts a GPU's rows into bands by default: not at all, into one band for each
            row of thread blocks, or into one band as this library does.
        merges: Whether its switch merges requests.
        coordinated: Whether it coordinates its thread blocks by default.
        nvls: Whether its collectives use NVLink SHARP.
        reserves_sms: Whether its collectives take SMs from the GEMMs.
    """

    run: Callable[[Problem], RunResult]
    bands: Literal["none", "blocks", "library"] = "none"
    merges: bool = False
    coordinated: bool = False
    nvls: bool = False
    reserves_sms: bool = False

    def unused_settings(self, switch: Switch) -> dict[str, str]:
        """The fields of `Hardware` and `Switch` that have no effect here, each with advice."""
        unused = {}
        if not self.nvls:
            unused["nvls_pieces"] = "use a system that ends in -nvls"
        if not self.reserves_sms:
            unused["collective_sms"] = "use coconet, fuselib or overlap"
        if not self.merges:
            return unused | dict.fromkeys(_MERGING, "use cais, whose switch merges")
        if not self.coordinated:
            unused["coordinated"] = "use cais, or turn on one mechanism, as in throttle=true"
        if not Coordination.of(self.effective_switch(switch)).throttle:
            unused["throttle_window"] = "set throttle=true"
        return unused

    def effective_switch(self, switch: Switch) -> Switch:
        """``switch`` without its meter, and uncoordinated if this system is."""
        coordinated = switch.coordinated and self.coordinated
        return dataclasses.replace(switch, meter=None, coordinated=coordinated)


_MERGING = (
    *("entries", "timeout", "coordinated", "groups", "launch_sync", "access_sync", "throttle"),
    *("throttle_window", "issue_seconds", "resident_blocks", "reuse"),
)


SystemName = Literal[
    "tp-nvls",
    "sp-nvls",
    "tp-ring",
    "sp-ring",
    "coconet",
    "fuselib",
    "t3",
    "coconet-nvls",
    "fuselib-nvls",
    "t3-nvls",
    "overlap",
    "overlap-f32",
    "nvlink",
    "cais-base",
    "cais-partial",
    "cais",
]


def _baseline(run: Callable[..., RunResult], nvls: bool) -> System:
    return System(partial(run, nvls=nvls), nvls=nvls)


def _software(nvls: bool, one_kernel: bool) -> System:
    run = partial(baselines.software_overlap, nvls=nvls, one_kernel=one_kernel)
    return System(run, "none" if one_kernel else "blocks", nvls=nvls, reserves_sms=True)


def _library(partial_width: int) -> System:
    run = partial(overlap_mode.run, partial_width=partial_width)
    return System(run, "library", reserves_sms=True)


SYSTEMS = {
    "tp-nvls": _baseline(baselines.tensor_parallel, nvls=True),
    "sp-nvls": _baseline(baselines.sequence_parallel, nvls=True),
    "tp-ring": _baseline(baselines.tensor_parallel, nvls=False),
    "sp-ring": _baseline(baselines.sequence_parallel, nvls=False),
    "coconet": _software(nvls=False, one_kernel=False),
    "fuselib": _software(nvls=False, one_kernel=True),
    "t3": _baseline(baselines.hardware_overlap, nvls=False),
    "coconet-nvls": _software(nvls=True, one_kernel=False),
    "fuselib-nvls": _software(nvls=True, one_kernel=True),
    "t3-nvls": _baseline(baselines.hardware_overlap, nvls=True),
    "overlap": _library(partial_width=1),
    "overlap-f32": _library(partial_width=2),
    "nvlink": System(nvlink_mode.run),
    "cais-base": System(partial(cais.run, channels=False), merges=True),
    "cais-partial": System(partial(cais.run, channels=False), "blocks", True, True),
    "cais": System(partial(cais.run, channels=True), "blocks", True, True),
}
