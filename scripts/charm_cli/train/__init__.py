"""``charm-jax train``"""
