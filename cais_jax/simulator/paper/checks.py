"""How far to trust the model: against real machines, and under other assumptions."""

import dataclasses
import functools
from typing import Any

from cais_jax.simulator.baselines import all_reduce_bandwidth
from cais_jax.simulator.hardware import Hardware
from cais_jax.simulator.paper import published
from cais_jax.simulator.paper.testbed import UNLIMITED, Row, Study, Testbed, study, table_kb
from cais_jax.simulator.result import Simulation
from cais_jax.simulator.systems import SYSTEMS
from cais_jax.switch.settings import Switch

# A low and a high value of each assumed parameter.
ASSUMED = {
    "gemm_efficiency": (0.5, 0.9),
    "memory_rate": (0.8375e12, 3.35e12),
    "resident_blocks": (1, 4),
    "launch_seconds": (1e-6, 10e-6),
    "collective_sms": (4, 16),
    "block_bytes": (16384, 65536),
    "issue_seconds": (0.1e-6, 2e-6),
    "throttle_window": (1, 6),
    "nvls_pieces": (32, 256),
    "reuse": (1, 4),
    "skew": (5e-6, 40e-6),
    "jitter": (0.02, 0.2),
    "timeout": (10e-6, 100e-6),
    "tiles": (3, 18),
}
SENSITIVE = ("tp-nvls", "sp-nvls", "sp-ring", "t3", "coconet-nvls", "cais-base", "overlap")


def bandwidth(_: Testbed) -> Study:
    """The bus bandwidth of an all-reduce on 8 GPUs in GB/s, beside that measured on real H100s."""

    def row(algorithm: str) -> Row:
        hardware = {"h100": Hardware.preset("h100"), "stated": Hardware()}
        return {
            "algorithm": algorithm,
            "measured": published.H100_ALL_REDUCE[algorithm] / 1e9,
            **{k: all_reduce_bandwidth(v, algorithm == "nvls") / 1e9 for k, v in hardware.items()},
        }

    return study(row, published.H100_ALL_REDUCE)


def sensitivity(testbed: Testbed) -> Study:
    """CAIS's speedup in LLaMA-7B's sub-layer L1 with one assumption changed.

    Then the table that merges everything, with coordination and without. The hardware is as stated,
    unless a calibration is named.
    """

    def run(system: str, change: Row, **settings: object) -> Simulation:
        hardware = testbed.by_name["calibrated"] if testbed.asked_to_calibrate else Hardware()
        # Leaving out what does not act on a system lets the rows share its run.
        unused = SYSTEMS[system].unused_settings(Switch())
        change = {name: value for name, value in change.items() if name not in unused} | settings
        tiles = change.get("tiles") if SYSTEMS[system].bands == "blocks" else None
        hardware, switch = (_changed(part, change) for part in (hardware, Switch()))
        return testbed.run(testbed.model, system, "L1", hardware, switch=switch, tiles=tiles)

    def row(name: str, value: float | None) -> Row:
        change = {name: value}
        cais = run("cais", change).seconds
        return {
            "parameter": name,
            "value": value and f"{value:g}",
            **{system: run(system, change).seconds / cais for system in SENSITIVE},
            "table_kb": table_kb(run("cais", change, **UNLIMITED)),
            "uncoordinated_kb": table_kb(run("cais", change, coordinated=False, **UNLIMITED)),
        }

    variations = [(name, value) for name, values in ASSUMED.items() for value in values]
    return [functools.partial(row, *each) for each in (("defaults", None), *variations)]


def _changed(settings: Any, change: Row) -> Any:
    return dataclasses.replace(
        settings, **{k: v for k, v in change.items() if hasattr(settings, k)}
    )
