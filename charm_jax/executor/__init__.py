"""Runs a plan on one device's shards, inside ``shard_map``, with ``ppermute`` and a tile kernel.

Start with `runner.py`, which unrolls a plan's steps at trace time. `passes.py` specialises it for
the forward and the backward pass, and `vjp.py` joins those two into one differentiable function.
`job.py` has what a call hands over. The rest each serve the runner: `buffers.py` and `views.py` cut
and join arrays, `tokens.py` computes positions, `dense.py` routes a dense bias or mask,
`liveness.py` looks ahead in the plan, and `centering.py` keeps the keys' offset out of dQ.
"""
