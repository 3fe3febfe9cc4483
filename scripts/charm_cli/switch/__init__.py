"""``charm-jax switch``: the command line of the CAIS simulator, `cais_jax.simulator`.

`command.py` has the flags. `runs.py` runs one simulation or a sweep, `paper.py` reruns the paper's
evaluation, and `plots.py` draws both.
"""
