"""``charm-jax train``: pretrains or fine-tunes the GPT.

Start with `run`, which reads top to bottom. `options` declares the flags, and `setup` turns them
into a checked run with the help of `model` and `data`. `program` compiles its step. `outputs`
checks where the run will write, `report` logs its progress, and `figures` prints its summaries.
"""
