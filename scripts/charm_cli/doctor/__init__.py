"""``charm-jax doctor``: checks that every kernel and schedule is correct on the devices at hand.

`checks.py` lists the checks, each a comparison with the float64 reference. `command.py` runs them
one by one and prints the results.
"""
