"""``--paper``: the CAIS paper's evaluation, as tables and plots."""

import contextlib
import inspect
import json
import sys
from pathlib import Path

from cais_jax.simulator.paper.evaluation import STUDIES
from cais_jax.simulator.paper.testbed import Testbed
from cais_jax.simulator.paper.workers import Workers
from charm_cli._base import flags
from charm_cli._base.errors import UsageError
from charm_cli._base.output import print_json, print_table, say
from charm_cli.switch import plots
from charm_cli.switch.runs import with_progress


def run(
    chosen: str | None, calibrate_on: str | None, cores: int | None, folder: Path, as_json: bool
) -> None:
    names = list(STUDIES if chosen is None else dict.fromkeys(chosen.split(",")))
    for name in names:
        if name not in STUDIES:
            raise UsageError(f"unknown study {name!r}; use some of {', '.join(STUDIES)}")
    if calibrate_on and names == ["bandwidth"]:
        raise UsageError("the bandwidth study uses no calibration; drop --calibrate-on")
    workers = Workers(cores)
    testbed = Testbed(calibrate_on, workers.run)
    folder.mkdir(parents=True, exist_ok=True)
    if not flags.can_plot():
        print(f"note: tables only, since {flags.NO_PLOTS}", file=sys.stderr)

    pending = [(name, row) for name in names for row in STUDIES[name](testbed)]
    studies: dict[str, list[plots.Finding]] = {name: [] for name in names}
    with contextlib.closing(workers.compute([row for _, row in pending])) as computed:
        for name, _ in with_progress(pending, "Rerunning the paper"):
            if not studies[name]:
                print(f"{name}...", file=sys.stderr)
            studies[name].append(next(computed))

    if as_json:
        print_json(studies)
    for name, rows in studies.items():
        if not as_json:
            cells = [{k: v for k, v in row.items() if not isinstance(v, list)} for row in rows]
            about = " ".join((inspect.getdoc(STUDIES[name]) or "").split())
            print_table(cells, f"{name}: {about}")
        (folder / f"{name}.json").write_text(json.dumps(rows, indent=2))
        if flags.can_plot() and name in plots.DRAWINGS:
            plots.study(name, rows, folder / f"{name}.png")
    say(f"All figures but the paper's and the measured ones are modelled. Saved in {folder}")
