"""The modes of a collective matmul: the ways to run its communication beside its arithmetic.

Start with `interface.py`, the base class that says what a mode provides, and `barrier.py`, the
simplest mode. `table.py` lists them all under the names that ``mode=`` takes.

A mode implements only the forward pass of a step. The checks, the gradients, the pipeline across
a norm, `fuse` and the Flax hooks are written once, on top of it.
"""
