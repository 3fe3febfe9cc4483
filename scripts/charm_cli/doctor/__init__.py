"""``charm-jax doctor``"""
