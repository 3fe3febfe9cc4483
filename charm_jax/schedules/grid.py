"""The devices and the problem, as far as a schedule needs to know them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from charm_jax.plans.plan import Pieces, Step, Tile

# A stage computes some queries against some keys over one level. Stages nest.
Stage = Callable[[Pieces, Pieces], list[Step]]


def local(queries: Pieces, keys: Pieces) -> list[Step]:
    """The innermost stage: one tile."""
    return [Step((Tile(queries, keys),))]


@dataclass(frozen=True, eq=False)
class Level:
    """Teams of devices that exchange pieces among themselves, a team in each row of ``teams``."""

    teams: np.ndarray
    may_swap: bool

    @property
    def size(self) -> int:
        return self.teams.shape[1]

    @property
    def swaps(self) -> bool:
        return self.may_swap and self.size & (self.size - 1) == 0

    @cached_property
    def rank(self) -> np.ndarray:
        """Each device's place in its team."""
        return self._by_device(np.arange(self.size))

    def senders(self, ranks: np.ndarray) -> np.ndarray:
        """The route on which rank r of every team receives from rank ``ranks[r]``."""
        return self._by_device(self.teams[:, ranks])

    def behind(self, distance: int) -> np.ndarray:
        return self.senders((np.arange(self.size) - distance) % self.size)

    def peer(self, number: int) -> np.ndarray:
        """Numbers 1 to ``size - 1`` name every other member once: by XOR if the level swaps."""
        return self.senders(np.arange(self.size) ^ number) if self.swaps else self.behind(number)

    def split(self, near: int) -> tuple["Level", "Level"]:
        """(counterparts in other teams, teams of ``near`` neighbours)."""
        cube = self.teams.reshape(len(self.teams), -1, near)
        far = cube.swapaxes(1, 2).reshape(-1, self.size // near)
        return Level(far, self.may_swap), Level(cube.reshape(-1, near), self.may_swap)

    def _by_device(self, values: np.ndarray) -> np.ndarray:
        result = np.empty(self.teams.size, int)
        result[self.teams] = values
        return result


@dataclass(frozen=True, eq=False)
class _Skewed(Level):
    """From a lower rank, a device receives not from its peer but from that peer's ``neighbour``.
    No two devices then send to each other, and teams are no longer closed."""

    neighbour: np.ndarray

    def peer(self, number: int) -> np.ndarray:
        route = super().peer(number)
        return np.where(self.rank[route] < self.rank, self.neighbour[route], route)


@dataclass(frozen=True, eq=False)
class _Turned(Level):
    """A peer is some groups and some places behind, so only a half turn of the groups swaps."""

    group_size: int

    def peer(self, number: int) -> np.ndarray:
        ranks = np.arange(self.size).reshape(-1, self.group_size)
        return self.senders(np.roll(ranks, divmod(number, self.group_size), (0, 1)).ravel())

    def split(self, near: int) -> tuple[Level, Level]:
        far, close = super().split(near)
        if near % self.group_size:
            return far, close
        return far, _Turned(close.teams, self.may_swap, self.group_size)


@dataclass(frozen=True)
class Grid:
    order: tuple[int, ...]  # The devices, group by group.
    group_size: int
    slices: int = 1  # Batch × key heads on a device.
    key_tokens: int = 1  # In a shard.
    # A window needs one rotation to reach the next shard, where it would need log2(n) swaps.
    may_swap: bool = True
    slow_swaps: bool = False  # Between groups.

    @property
    def devices(self) -> int:
        return len(self.order)

    @cached_property
    def whole(self) -> Level:
        return Level(np.array([self.order]), self.may_swap)

    @property
    def between(self) -> Level:
        return self.whole.split(self.group_size)[0]

    @property
    def across(self) -> Level:
        """`between`, for a stage to which it is all one where in a group a visitor lands."""
        if not (self.slow_swaps and self.may_swap):
            return self.between
        return _Skewed(self.between.teams, self.may_swap, self.inside.behind(1))

    def turned(self, level: Level) -> Level:
        """`whole` or `between`, for a stage in which every member must meet every other."""
        if not (self.slow_swaps and self.may_swap):
            return level
        return _Turned(level.teams, self.may_swap, self.group_size // len(level.teams))

    @property
    def inside(self) -> Level:
        return self.whole.split(self.group_size)[1]
