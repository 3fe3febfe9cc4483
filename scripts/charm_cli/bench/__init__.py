"""``charm-jax bench``: times implementations side by side, after checking their results.

Each implementation in a comparison is a *contender*. Start with `command.py`. `attention.py`,
`kernel.py`, `linear.py`, `matmul.py` and `train.py` each build one subcommand's contenders, and
hand them to `report.py` to be timed and printed. `tune.py` searches the Pallas kernels' block
sizes.
"""
