"""``charm-jax plan``"""
