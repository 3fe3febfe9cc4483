"""The simulated systems. Each is a mechanism: none has a factor of its own."""

from collections.abc import Callable
from functools import partial
from typing import Literal, NamedTuple

from cais_jax.simulator import baselines, merging, overlapped
from cais_jax.simulator.machine import Outcome, Problem


class System(NamedTuple):
    """``bands`` is how the rows are cut: not at all, by thread blocks, or as the library does."""

    run: Callable[[Problem], Outcome]
    bands: Literal["none", "blocks", "library"] = "none"
    merges: bool = False
    coordinated: bool = False


SystemName = Literal[
    "tp-nvls",
    "sp-nvls",
    "coconet",
    "fuselib",
    "t3",
    "coconet-nvls",
    "fuselib-nvls",
    "t3-nvls",
    "overlap",
    "overlap-f32",
    "cais-base",
    "cais-partial",
    "cais",
]
_software, _hardware = baselines.software_overlap, baselines.hardware_overlap
SYSTEMS = {
    "tp-nvls": System(baselines.tensor_parallel),
    "sp-nvls": System(baselines.sequence_parallel),
    "coconet": System(partial(_software, nvls=False, one_kernel=False), "blocks"),
    "fuselib": System(partial(_software, nvls=False, one_kernel=True)),
    "t3": System(partial(_hardware, nvls=False)),
    "coconet-nvls": System(partial(_software, nvls=True, one_kernel=False), "blocks"),
    "fuselib-nvls": System(partial(_software, nvls=True, one_kernel=True)),
    "t3-nvls": System(partial(_hardware, nvls=True)),
    "overlap": System(partial(overlapped.overlap, partial_width=1), "library"),
    "overlap-f32": System(partial(overlapped.overlap, partial_width=2), "library"),
    "cais-base": System(partial(merging.cais, channels=False), merges=True),
    "cais-partial": System(partial(merging.cais, channels=False), "blocks", True, True),
    "cais": System(partial(merging.cais, channels=True), "blocks", True, True),
}
