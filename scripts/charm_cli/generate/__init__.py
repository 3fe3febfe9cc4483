"""``charm-jax generate``"""
