"""Plans: what every device computes and sends in an attention call, written down as data.

A schedule (`charm_jax.schedules`) writes a plan, the planner estimates its cost, and the executor
runs it. Nothing here uses JAX or needs a device.

Start with `plan.py`, which defines the words. `prune.py` drops the work that a mask makes useless,
and `halo.py` the tokens beyond a sliding window's reach. `transpose.py` adds the transfers that
take outputs and gradients back to the devices that own them. `joins.py` finds the pieces that can
share one buffer, and travel as one.
"""
