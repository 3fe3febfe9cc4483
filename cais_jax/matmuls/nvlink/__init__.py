"""Collective matmuls for Hopper, each one persistent Pallas kernel that reaches peers over NVLink.

`gather.py` pulls the peers' rows while it multiplies, and `scatter.py` pushes each tile of partial
sums to its home. Both are built on the tiled matmul of `gemm.py`, and on `peers.py`, which has
every wait. `support.py` says where they run, and `modes/nvlink.py` fits arrays to their shapes.

XLA zeroes the semaphores and runs a barrier over the mesh before each launch, so a peer's operands
are ready and its results free to write. It runs none afterwards, so a kernel must itself wait for
all that peers do to its device's memory, reads included.
"""
