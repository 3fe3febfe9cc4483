"""Reruns the CAIS paper's evaluation in the simulator, for ``charm-jax switch --paper``.

Start with `evaluation.py`, which has a *study* for each of the paper's figures. `checks.py` adds
two that test the model itself. `testbed.py` has the hardware that they run on, `published.py` the
figures that they are compared with, and `workers.py` runs them on several cores.
"""
