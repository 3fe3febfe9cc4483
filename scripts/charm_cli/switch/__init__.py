"""``charm-jax switch``"""
