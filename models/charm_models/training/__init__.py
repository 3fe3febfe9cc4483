"""The optimizer's step, the training loop, checkpoints, and what a run starts from."""
