"""``charm-jax generate``: samples text from a model. See `command`."""
