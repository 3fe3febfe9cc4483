"""The ``charm-jax`` command.

Start with `main.py`, which lists the subcommands. Each has a folder, whose `command.py` declares
its flags and imports JAX only once it runs, so that ``--help`` is fast and the devices can be set
up first. The subcommands share `baselines/`, `runtime/` and `_base/`.
"""
