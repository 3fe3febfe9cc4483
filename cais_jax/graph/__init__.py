"""`fuse`: a pass over a jaxpr that replaces plain matmuls and collectives by collective matmuls.

It looks for two *patterns*: matmuls that feed a ``psum_scatter``, and an ``all_gather`` that feeds
matmuls. A *chain* is one pattern alone, or a scatter and a gather with only row-wise operations
between them. Each chain runs as a pipeline of `cais_jax.matmuls`.

Start with `api.py`, which traces the function and interprets it again. Then:

- `program.py` turns the jaxpr into a graph, and `patterns.py` matches the two patterns in it.
- `row_ops.py` decides whether the operations between them treat each row on its own.
- `chains.py` joins patterns into chains and runs them, and `ordering.py` keeps the graph sorted as
  it does.
- `report.py` tells the user what was fused, and why the rest was not.
"""
