"""Collective matmuls, alone and fused round a norm. Their public names are in ``cais_jax``."""
