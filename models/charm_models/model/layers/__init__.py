"""The GPT's layers. They use only the public names of ``charm_jax`` and ``cais_jax``.

Start with `block`, then `attention` and `mlp`. Each is written for one device's shard, and `base`
lets it take global arrays too. `stack` scans the blocks, and `context` has the positions, segment
ids and `cache` that they receive. `tiling` runs a sub-layer in pieces, to save memory.
`linear_attention`, with its `convolution`, is the recurrent alternative to `attention`, and
`hybrid` orders the blocks of a model that has both.

Shapes carry their sharding: ``d``, ``s`` and ``t`` are the sizes of the mesh axes ``data``, ``seq``
and ``tensor``. The residual stream is ``[B/d, T/(s·t), D]``. As in Megatron's sequence parallelism,
a sub-layer all-gathers it over ``tensor``, projects it to ``[B/d, T/s, F/t]``, and reduce-scatters
its result. `cais_jax.fuse` hides those collectives behind the matmuls beside them.
"""
