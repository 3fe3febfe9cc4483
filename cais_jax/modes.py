"""The ways in which a collective matmul can run."""

from typing import Literal, get_args

Mode = Literal["barrier", "overlap", "switch"]
MODES: tuple[Mode, ...] = get_args(Mode)

# The bands into which every mode but "barrier" cuts a device's rows, unless told otherwise.
DEFAULT_TILES = 2
