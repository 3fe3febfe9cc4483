"""Sets up what a subcommand runs on, and measures it.

Start with `startup.py`, which turns the flags into a mesh. Then:

- `devices.py`, `cuda.py` and `slurm.py` start the processes and find their devices.
- `cluster.py` and `cluster_init.py` emulate a cluster with slow links on one machine.
- `topologies.py` reads ``--topology``, and `measure.py` measures one on the live mesh.
- `timing.py` compiles and times functions, and `limits.py` refuses sizes that can't fit.
- `models.py` and `corpora.py` open the models and the data that flags name.
"""
