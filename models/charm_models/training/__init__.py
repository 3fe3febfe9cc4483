"""Training: the optimiser's step, the loop around it, checkpoints, and pretrained models.

Start with `trainer`, which has one update and the `Trainer` class. `step` wraps that update in
AdamW for ``charm-jax train``, `loop` runs it, and `layout_choice` picks its token layout.

`checkpoints` describes and reads the checkpoint format, and `checkpoint_writer` saves it in a
`run_folder`. `pretrained` opens a model from the hub, a folder or a checkpoint, and
`context_extension` rescales its RoPE for longer sequences.
"""
