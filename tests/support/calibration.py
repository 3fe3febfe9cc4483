"""Fits the h100-paper preset, and prints its predictions beside the paper's measurements.

data/charm_h100.csv has rows of Tables 9 to 12 of CHARM+ (Zhang et al., arXiv 2611.05906), in
milliseconds, for 12 heads of 192. The comm and comp columns are a ring's totals, run serially.
They alone set the rates. The ring's own timings set the two numbers that a serial run can't show:
the interference, and the latency without a sync at each step. The TASP and CHARM+ columns set
nothing.
"""

import csv
import dataclasses
from pathlib import Path

import numpy as np
from scipy.optimize import lsq_linear

from charm_jax import Topology, estimate

PASSES = ("forward", "backward")
with Path(__file__).parents[1].joinpath("data", "charm_h100.csv").open() as file:
    ROWS = [{name: float(cell) for name, cell in row.items()} for row in csv.DictReader(file)]


def cost(schedule, topology, row, which):
    shape = {name: int(row[name]) for name in ("batch", "length")}
    found = estimate(schedule, topology, devices=int(row["gpus"]), heads=12, head_dim=192, **shape)
    return getattr(found, which)


def solve(topology, rows, column, total, fields):
    """Least squares on relative error. `total` is linear in each time, and in 1 / each rate."""

    def with_values(values):
        pairs = zip(fields, values, strict=True)
        settings = {f: v if f.endswith(("latency", "seconds", "ence")) else 1 / v for f, v in pairs}
        return dataclasses.replace(topology, **settings)

    def totals(values):
        changed = with_values(values)
        return np.array([1e3 * total(cost("ring", changed, r, p)) for r in rows for p in PASSES])

    measured = np.array([row[f"{which}_{column}"] for row in rows for which in PASSES])
    start = np.array(list(fields.values()))
    base = totals(start)
    slopes = np.stack([totals(start * (1 + unit)) - base for unit in np.eye(len(start))], axis=1)
    step = lsq_linear(slopes / measured[:, None], 1 - base / measured, bounds=(-0.999, np.inf)).x
    return with_values(start * (1 + step))


def fit(rows):
    links = {"between_rate": 1 / 40e9, "between_latency": 1e-5}
    kernel = {
        "forward_flops": 1e-15,
        "backward_flops": 1e-15,
        "memory_rate": 1e-12,
        "launch_seconds": 1e-5,
    }
    topology = Topology.preset("h100")
    topology = solve(topology, rows, "comm", lambda c: sum(s.between for s in c.steps), links)
    topology = solve(topology, rows, "comp", lambda c: c.compute_seconds, kernel)
    overlap = {"between_latency": 1e-5, "interference": 0.2}
    return solve(topology, rows, "ring", lambda c: c.seconds, overlap)


def ring_errors(topology, rows):
    return [
        1e3 * cost("ring", topology, row, which).seconds / row[f"{which}_ring"] - 1
        for row in rows
        for which in PASSES
    ]


def held_out_errors():
    """Each row's ring timings, predicted by a fit to the other rows."""
    return [e for row in ROWS for e in ring_errors(fit([r for r in ROWS if r is not row]), [row])]


if __name__ == "__main__":
    print(fit(ROWS))
    preset = Topology.preset("h100-paper")
    for name, errors in (("fitted", ring_errors(preset, ROWS)), ("held out", held_out_errors())):
        print(
            f"ring, {name}: median {np.median(np.abs(errors)):.1%},",
            f"worst {max(errors, key=abs):.1%}",
        )
    for row in ROWS:
        for which in PASSES:
            cells = [
                f"{name} {1e3 * cost(name, preset, row, which).seconds:.1f}"
                f" / {row.get(f'{which}_{name}', '-')}"
                for name in ("ring", "tasp", "charm")
            ]
            print(f"{row['batch']:.0f} x {row['length']:.0f} {which}:", ", ".join(cells))
