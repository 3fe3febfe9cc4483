"""The GPT's tree of weights: its shapes, its initial values and its names in files.

Start with `skeleton`, which builds the tree with shapes in place of arrays. `initial` fills it with
given or random values. `stored_names` maps the tree to and from the flat dictionary that files
hold, and `inventory` lists what such a dictionary holds for a config.
"""
