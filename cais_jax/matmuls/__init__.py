"""Collective matmuls: matmuls with their all-gather, reduce-scatter or all-reduce built in.

All of them are made of one primitive, the *step*: a matmul whose result is reduce-scattered, an
all-gather whose result is multiplied, or one of each side by side. A step's gradient is another
step. *Rows* are the entries of the gathered or scattered axis, usually tokens, and a row's *home*
is the device that holds it when it is scattered.

Start with `collective.py`, which has the public functions. Then:

- `step.py` has the step and its gradient, and `modes/` has the ways to run one. `local.py` has its
  operands and the matmuls that one device does, and `nvlink/` the kernels of one mode.
- `fused.py` is `matmul_norm_matmul`, and `pipeline.py` runs its steps band by band.
- `arguments.py` checks a call's arguments and makes the `options.py` that the rest reads.
  `global_arrays.py` enters ``shard_map`` for a caller who is outside one.
"""
