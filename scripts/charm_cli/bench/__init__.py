"""``charm-jax bench``"""
