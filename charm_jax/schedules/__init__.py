"""Context parallelism schedules: ring attention, Ulysses, CHARM+ and the rest.

A schedule says on which device each tile of attention is computed, and what is fetched when. It is
a pure function from a `Grid` of devices to a plan (see `charm_jax.plans.plan` for the words), and
knows nothing of JAX, masks or kernels.

Start with `ring.py`, the simplest, and `grid.py`, which defines stages and levels. Every other file
has one stage. This one has the table `NAMED`, which nests stages into the named schedules, and the
parser of a ``schedule=`` string. To add a schedule, write its stage in a new file and enter it in
`NAMED`.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from charm_jax.plans.plan import Plan, Side, home_shard
from charm_jax.schedules.all_gather import all_gather
from charm_jax.schedules.grid import Grid, Level, Stage, single_tile
from charm_jax.schedules.halo import halo
from charm_jax.schedules.merge import merge
from charm_jax.schedules.mesh_attention import mesh_attention
from charm_jax.schedules.remerge import remerge
from charm_jax.schedules.ring import ring
from charm_jax.schedules.stream import stream
from charm_jax.schedules.tasp import tasp
from charm_jax.schedules.ulysses import ulysses

# A line here gives a schedule its name in `schedule=`, and enters it in the candidates of "auto",
# in the commands `plan` and `doctor`, and in the tests.
NAMED: dict[str, Callable[[Grid], Stage]] = {
    "ring": lambda grid: ring(grid.whole),
    "merge": lambda grid: merge(grid.whole),
    "remerge": lambda grid: remerge(grid.whole),
    "charm": lambda grid: stream(grid.between_skewed, Side.QUERY, remerge(grid.inside)),
    "all_gather": lambda grid: all_gather(grid.between_skewed, grid.inside),
    "double_ring": lambda grid: stream(grid.between_skewed, Side.KEY, ring(grid.inside)),
    "tasp": lambda grid: tasp(grid.whole, grid.key_tokens),
    "all_to_all": lambda grid: ulysses(grid.rotated(grid.whole), grid),
    "halo": lambda grid: halo(grid.devices),
}

# A composition "BETWEEN/INSIDE" says what moves between groups and what inside them.
BETWEEN = ("keys", "queries", "slices")
INSIDE = ("keys", "queries", "slices", "ring", "remerge")
# "4q8k" is a block of 4 query shards × 8 key shards; the side named last comes from neighbours.
BLOCK = re.compile(r"([1-9]\d*)(q|k)([1-9]\d*)(?!\2)[qk]")
REBALANCE = "+rebalance"
REBALANCED = re.compile(r"zigzag|snake(/[1-9]\d*)?")


@dataclass(frozen=True)
class Schedule:
    """A fixed choice in place of ``"auto"``: a schedule's name for each pass, and whether to
    rebalance.

    Rebalancing reorders contiguous input inside the call, so that a causal mask leaves every device
    the same work: to the zigzag layout, or with ``rebalance="snake"`` to snake. ``"snake/8"`` also
    sends consecutive runs of tokens to different teams of 8 neighbouring devices. ``str(schedule)``
    can stand for the schedule wherever one is taken.
    """

    forward: str
    backward: str
    rebalance: bool | str = False

    def __post_init__(self) -> None:
        for name in (self.forward, self.backward):
            between, _, inside = str(name).partition("/")
            composed = between in BETWEEN and inside in INSIDE
            if not (name in NAMED or composed or BLOCK.fullmatch(str(name))):
                raise ValueError(
                    f"unknown schedule {name!r}; use auto, {', '.join(NAMED)}, a composition"
                    " such as slices/ring, or a block such as 2q4k"
                )
        if self.rebalance not in (False, True) and not REBALANCED.fullmatch(str(self.rebalance)):
            raise ValueError(
                f"a schedule can't rebalance to {self.rebalance!r}; use zigzag or snake"
            )
        if self.rebalance == "zigzag":
            object.__setattr__(self, "rebalance", True)

    def __str__(self) -> str:
        layout = f"={self.rebalance}" * isinstance(self.rebalance, str)
        ending = REBALANCE * bool(self.rebalance) + layout
        return ":".join(dict.fromkeys((self.forward, self.backward))) + ending


ScheduleName = Literal[
    "auto",
    "ring",
    "merge",
    "remerge",
    "charm",
    "all_gather",
    "double_ring",
    "tasp",
    "all_to_all",
    "halo",
]
# `ScheduleName` only lets an editor offer names. Compositions and blocks are too many to list.
ScheduleLike = ScheduleName | str | Schedule


def parse(schedule: ScheduleLike) -> Schedule | None:
    """Reads ``FORWARD[:BACKWARD][+rebalance[=LAYOUT]]``. ``None`` stands for ``"auto"``."""
    if isinstance(schedule, Schedule):
        return schedule
    if schedule == "auto":
        return None
    passes, named, layout = str(schedule).partition(REBALANCE + "=")
    names = passes if named else passes.removesuffix(REBALANCE)
    forward, colon, backward = names.partition(":")
    rebalance = layout if named else names != passes
    return Schedule(forward, backward if colon else forward, rebalance)


def build(name: str, grid: Grid) -> Plan:
    """The named schedule's plan, with tiles and fetches only. `plans.transpose` adds the
    returns."""
    queries, keys = (home_shard(side, grid.devices) for side in Side)
    return Plan(grid.devices, tuple(_stage(name, grid)((queries,), (keys,))))


def _stage(name: str, grid: Grid) -> Stage:
    """The outermost stage of a named schedule, a block or a composition."""
    if name in NAMED:
        return NAMED[name](grid)
    if match := BLOCK.fullmatch(name):
        if int(match[1]) * int(match[3]) != grid.devices:
            raise ValueError(
                f"schedule {name!r} does not cover {grid.devices} devices;"
                f" choose a block whose sides multiply to {grid.devices}"
            )
        far, near = grid.whole.split(int(match[3]))
        return mesh_attention(far, near) if match[2] == "q" else mesh_attention(near, far)
    between, inside = name.split("/")
    if between == inside == "slices":
        return NAMED["all_to_all"](grid)
    if inside == "slices":
        return ulysses(
            grid.inside, grid, _stage_that_moves(between, grid.between, single_tile, grid)
        )
    outer = grid.rotated(grid.between) if between == "slices" else grid.between_skewed
    return _stage_that_moves(
        between, outer, _stage_that_moves(inside, grid.inside, single_tile, grid), grid
    )


def _stage_that_moves(what: str, level: Level, inner: Stage, grid: Grid) -> Stage:
    """The stage for one word of a composition, such as the ``keys`` of ``"keys/ring"``."""
    if what == "slices":
        return ulysses(level, grid, inner)
    if what in ("keys", "queries"):
        return stream(level, Side.KEY if what == "keys" else Side.QUERY, inner)
    return ring(level) if what == "ring" else remerge(level)
