"""An attention call, from its arguments down to the executor.

Read it in the order of a call. `api.py` has the entry points, and `arguments.py` checks what they
are given. `dispatch.py` finds the mesh, the chip and the topology. `global_arrays.py` pads and
enters ``shard_map``. On each shard, `per_shard.py` chooses the plan and the kernel, and calls the
executor.
"""
