"""Halo exchange, as in a stencil: fetch first, then compute one tile."""

import numpy as np

from charm_jax.plans.plan import Pieces, Step, Tile, fetch
from charm_jax.schedules.grid import Stage


def halo(devices: int) -> Stage:
    """Every device fetches the others' keys at once, and attends to them and its own in one tile.

    It is meant for a sliding window, which leaves of those fetches only a few tokens from the
    neighbours. Nothing hides them, but one tile has no partial results to store and merge, which
    under a short window take longer than the transfer.
    """
    routes = [np.roll(np.arange(devices), distance) for distance in range(1, devices)]

    def stage(queries: Pieces, keys: Pieces) -> list[Step]:
        others = tuple(key.fetched_from(route) for route in routes for key in keys)
        exchange = [Step(fetches=fetch(others))] if others else []
        return [*exchange, Step((Tile(queries, keys + others),))]

    return stage
