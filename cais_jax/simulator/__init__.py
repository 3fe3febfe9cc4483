"""A discrete-event model of tensor parallelism. Its public names are in ``cais_jax``."""
