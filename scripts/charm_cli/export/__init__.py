"""``charm-jax export``: writes a checkpoint as a Hugging Face folder. See `command`."""
