"""What a schedule is built from: the devices, the levels at which they communicate, and stages.

A *group* is the devices that share fast links, usually a node. A *team* is any set of devices that
exchange pieces among themselves, and a *level* divides all the devices into equal teams. Two groups
of four devices have these levels:

    whole     [0 1 2 3 4 5 6 7]
    inside    [0 1 2 3] [4 5 6 7]
    between   [0 4] [1 5] [2 6] [3 7]

A *stage* is one pattern of communication on one level, such as a ring. A hierarchical schedule
nests a stage inside groups in a stage between them.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from charm_jax.plans.plan import Pieces, Step, Tile

# A stage is given the queries and the keys that each device holds, and returns the steps that
# compute all of a team's queries against all of its keys. Stages nest: an outer one calls an inner
# one wherever it would otherwise compute a single tile.
Stage = Callable[[Pieces, Pieces], list[Step]]


def single_tile(queries: Pieces, keys: Pieces) -> list[Step]:
    """The innermost stage: it computes what the device holds, and sends nothing."""
    return [Step((Tile(queries, keys),))]


@dataclass(frozen=True, eq=False)
class Level:
    """A division of the devices into equal teams, one in each row of ``teams``.

    A device's *rank* is its column there. The methods give routes (for each device, the device that
    it receives from) on which all the teams communicate at once.
    """

    teams: np.ndarray
    may_swap: bool  # See `Grid`.

    @property
    def size(self) -> int:
        return self.teams.shape[1]

    @property
    def swaps(self) -> bool:
        """Whether peers exchange in pairs, which needs a size that is a power of two."""
        return self.may_swap and self.size & (self.size - 1) == 0

    @cached_property
    def rank(self) -> np.ndarray:
        """Each device's place in its team."""
        return self._by_device(np.arange(self.size))

    def senders(self, ranks: np.ndarray) -> np.ndarray:
        """The route on which rank r of every team receives from rank ``ranks[r]``."""
        return self._by_device(self.teams[:, ranks])

    def rotation(self, distance: int) -> np.ndarray:
        """The route on which each rank r receives from rank ``r - distance``, round the team."""
        return self.senders((np.arange(self.size) - distance) % self.size)

    def peer(self, number: int) -> np.ndarray:
        """The route from each device's peer of that number. Numbers 1 to ``size - 1`` reach every
        other member once: rank ``r ^ number`` if the level `swaps`, and else a `rotation`."""
        return self.senders(np.arange(self.size) ^ number) if self.swaps else self.rotation(number)

    def split(self, near: int) -> tuple["Level", "Level"]:
        """Cuts each team into smaller ones of ``near`` neighbours. Returns two levels: the one that
        joins the devices of equal rank in those, and the smaller teams themselves."""
        cube = self.teams.reshape(len(self.teams), -1, near)
        far = cube.swapaxes(1, 2).reshape(-1, self.size // near)
        return Level(far, self.may_swap), Level(cube.reshape(-1, near), self.may_swap)

    def _by_device(self, values: np.ndarray) -> np.ndarray:
        result = np.empty(self.teams.size, int)
        result[self.teams] = values
        return result


@dataclass(frozen=True, eq=False)
class _Skewed(Level):
    """A level between groups on which no two devices send to each other, for networks where that is
    slow.

    A device whose peer has a lower rank receives from that peer's ``neighbour`` in its group
    instead. Pieces therefore still reach every group, but don't stay within a team.
    """

    neighbour: np.ndarray

    def peer(self, number: int) -> np.ndarray:
        route = super().peer(number)
        return np.where(self.rank[route] < self.rank, self.neighbour[route], route)


@dataclass(frozen=True, eq=False)
class _Rotated(Level):
    """A level that avoids most swaps between groups, and keeps pieces within their teams.

    Peers are found by rotating the groups and the places within a group. Two devices of different
    groups then send to each other only when the groups are rotated by half their number.
    """

    group_size: int

    def peer(self, number: int) -> np.ndarray:
        ranks = np.arange(self.size).reshape(-1, self.group_size)
        return self.senders(np.roll(ranks, divmod(number, self.group_size), (0, 1)).ravel())

    def split(self, near: int) -> tuple[Level, Level]:
        far, close = super().split(near)
        if near % self.group_size:
            return far, close
        return far, _Rotated(close.teams, self.may_swap, self.group_size)


@dataclass(frozen=True)
class Grid:
    """All that a schedule knows of a call: how its devices are grouped, and how finely a shard can
    be cut."""

    order: tuple[int, ...]  # The devices, group by group.
    group_size: int
    slices: int = 1  # Batch × key heads on a device: the most slices that Ulysses can cut.
    key_tokens: int = 1  # In a shard.
    # Whether devices may exchange in pairs, rather than by rotation. It is off under a window,
    # which needs one rotation to reach the next shard, where it would need log2(n) swaps.
    may_swap: bool = True
    slow_swaps: bool = False  # Whether an exchange in pairs is slow between groups.
    group_heads: int = 1  # The query heads that share a key head.

    @property
    def devices(self) -> int:
        return len(self.order)

    @cached_property
    def whole(self) -> Level:
        """One team of all the devices."""
        return Level(np.array([self.order]), self.may_swap)

    @property
    def between(self) -> Level:
        """A team for each place in a group, with one device from every group."""
        return self.whole.split(self.group_size)[0]

    @property
    def between_skewed(self) -> Level:
        """`between`, but without swaps where they are slow. It suits a stage that needs each piece
        to reach every group, and doesn't mind which of the group's devices it reaches."""
        if not (self.slow_swaps and self.may_swap):
            return self.between
        return _Skewed(self.between.teams, self.may_swap, self.inside.rotation(1))

    def rotated(self, level: Level) -> Level:
        """``level`` (`whole` or `between`), but with few swaps where they are slow. It suits a
        stage in which each member must receive from exactly the other members of its team."""
        if not (self.slow_swaps and self.may_swap):
            return level
        return _Rotated(level.teams, self.may_swap, self.group_size // len(level.teams))

    @property
    def inside(self) -> Level:
        """A team for each group."""
        return self.whole.split(self.group_size)[1]
