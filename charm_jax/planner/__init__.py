"""Chooses the schedule for ``schedule="auto"``, and estimates what any schedule costs.

It builds the plans of some candidate schedules, simulates each on a `Topology`, and takes the
fastest that fits in memory. It times nothing and needs no device.

Start with `choose.py`. `estimate.py` is the public entry point.

- `problem.py` describes a call by its sizes and its mask, and `documents.py` its packed documents.
- `candidates.py` lists the schedules to try, and `plans.py` builds the plans of one.
- `replicated.py` has the candidates that need no schedule, as one side is whole on every device.
- `cost.py` simulates a plan. It gets the time of transfers from `links.py`, the work that the mask
  leaves in each tile from `density.py`, and the peak memory from `memory.py`.
"""
