"""``charm-jax evaluate``: a model's loss and perplexity on data, overall and by position.

`command` declares the flags, and `run` does the work.
"""
