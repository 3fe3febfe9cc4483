"""The hardware and workloads that the paper's studies run on.

A study is a list of functions that each compute one row of its table, so that a caller can run them
in parallel and show progress.
"""

import functools
import itertools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from cais_jax.simulator.hardware import Hardware
from cais_jax.simulator.paper import published
from cais_jax.simulator.result import Simulation
from cais_jax.simulator.run import MAX_BUDGET, Runner, prepare, run_problem
from cais_jax.simulator.workloads import WORKLOADS, Workload
from cais_jax.switch.settings import MAX_ENTRIES

# A row holds names, figures, gaps and series, and each reader knows its study's columns.
Row = dict[str, Any]
Study = list[Callable[[], Row]]

# A table that never evicts.
UNLIMITED: Row = {"entries": MAX_ENTRIES, "timeout": 0.5}


def communication_ratio(result: Simulation) -> float:
    """The time that is not compute, over the time that is."""
    return result.seconds / result.compute_seconds - 1


class Testbed:
    """Two machines: the paper's as ``stated``, and one ``calibrated`` to its communication ratio.

    Calibration changes only the link rate, until the last of ``workloads`` communicates 1.6 times
    as long as it computes under the system ``calibrate_on``. The paper's ratio could be that of
    either system without overlap. The default has the collectives of the paper's own sub-layers, a
    reduce-scatter and an all-gather. Studies of a single model use the last workload too.
    """

    def __init__(
        self,
        calibrate_on: str | None = None,
        runner: Runner = run_problem,
        workloads: Mapping[str, Workload] = WORKLOADS,
    ) -> None:
        if calibrate_on not in (None, "sp-nvls", "tp-nvls"):
            raise ValueError(
                f"can't calibrate on {calibrate_on!r}; use sp-nvls or tp-nvls, which don't overlap"
            )
        self.asked_to_calibrate = calibrate_on is not None
        self.calibrate_on, self.runner = calibrate_on or "sp-nvls", runner
        self.models = list(workloads.values())
        self.model = self.models[-1]

    @functools.cached_property
    def by_name(self) -> dict[str, Hardware]:
        return {"stated": Hardware(), "calibrated": Hardware(link_rate=self.calibrated_rate())}

    def calibrated_rate(self) -> float:
        rate = Hardware().link_rate
        for _ in range(5):
            result = self.run(self.model, self.calibrate_on, "prefill", Hardware(link_rate=rate))
            rate *= communication_ratio(result) / published.COMMUNICATION_RATIO
        return float(f"{rate:.3g}")

    def both(self, figure: Callable[[Hardware], float], suffix: str = "") -> Row:
        """``figure`` on each machine, as columns named after the machine."""
        return {name + suffix: figure(hardware) for name, hardware in self.by_name.items()}

    def run(
        self, model: Workload, system: str, phase: str, hardware: Hardware, **options: Any
    ) -> Simulation:
        """`simulate`, with a budget so large that it never extrapolates."""
        job = prepare(model, system, phase, hardware=hardware, budget=MAX_BUDGET, **options)
        return job.run(self.runner)


def table_kb(run: Simulation) -> float:
    assert run.counters is not None
    return run.counters.peak_bytes / 1024


def study(row: Callable[..., Row], *axes: Iterable[str | int]) -> Study:
    """A study with one row for each combination of the values of ``axes``."""
    return [functools.partial(row, *point) for point in itertools.product(*axes)]
