"""Input and output that every subcommand shares.

`flags.py` and `documents.py` declare and parse common flags. `output.py` prints tables, JSON and
messages. `errors.py` tells a user's error from a bug.
"""
