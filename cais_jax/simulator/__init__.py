"""A discrete-event simulator of tensor-parallel layers, with and without the CAIS switch.

The unit of simulation is a *sub-layer*: a GEMM, a reduction, a norm, a gather and a GEMM. Its
activations are cut into *pieces*, one thread block's output each, which cross the links as
*packets*. A *system* is one way to run a sub-layer, such as Megatron's or CAIS's.

Start with `run.py`, which has `simulate`, and `systems.py`, the table of systems. Then:

- `workloads.py` and `hardware.py` describe the model and the GPUs. `problem.py` turns them into
  thread blocks, and `result.py` sums up the runs.
- `engine.py` has the event loop, links and SMs, and `machine.py` builds the GPUs from them.
- `baselines.py`, on `collectives.py`, and `overlap_mode.py` are the systems without merging.
- `cais.py` is CAIS: its thread blocks send requests by `streams.py` to the merge units of
  `ports.py`. `kernels.py` runs a user's own kernel on the same parts.
- `paper/` reruns the CAIS paper's evaluation.
"""
