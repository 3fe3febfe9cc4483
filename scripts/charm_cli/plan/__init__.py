"""``charm-jax plan``: ranks the attention schedules for a shape and a cluster, by the cost model.

It needs no devices. `command.py` makes the table, and `timeline.py` draws the modelled steps.
"""
