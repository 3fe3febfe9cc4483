"""How a model and its batches are spread over a mesh. Nothing here knows what a layer computes.

The mesh has up to three axes: ``data`` for data parallelism, ``seq`` for context parallelism and
``tensor`` for tensor parallelism. In a shape such as ``[B/d, T/(s·t)]``, ``d``, ``s`` and ``t`` are
their sizes.

Start with `parallelism`, which holds the mesh and the options on it. `params` says how each
parameter is sharded, `fsdp` gathers those shards when a layer needs them, and `tensor` splits heads
and hidden units. `batch` shards the tokens, and `processes` lets the hosts of a run agree.
`remat` lists what a step may recompute to save memory, and `capacity` says how much there is.
"""
