"""Drops from a plan the tiles and transfers that the mask makes useless.

All devices run the same program, so a piece leaves a tile only if no device needs it there.
Transfers are finer: a device that has no use for a piece gets `NOBODY` as its sender.
"""

from dataclasses import replace

import numpy as np

from charm_jax.plans.plan import (
    NOBODY,
    Piece,
    Pieces,
    Plan,
    Side,
    Span,
    Step,
    Tile,
    Transfer,
    route,
)

Wanted = dict[Piece, np.ndarray]  # On which devices each piece is of use.


def prune(plan: Plan, needed: np.ndarray) -> Plan:
    """The plan without its useless work. It takes and gives a plan that has no returns yet.

    ``needed[i, j]`` says whether any query of shard i sees a key of shard j.
    """
    if needed.all():
        return plan
    wanted: Wanted = {}
    steps = [
        Step(
            tuple(filter(None, (_prune_tile(t, needed, wanted) for t in step.tiles))), step.fetches
        )
        for step in plan.steps
    ]
    fetched = list(dict.fromkeys(t.target for step in steps for t in step.fetches))
    parents = _choose_parents(fetched, wanted)
    return Plan(plan.devices, merge_idle_steps(_rewire(steps, parents, wanted)), needed)


def _add_wanted(wanted: Wanted, piece: Piece, devices: np.ndarray) -> None:
    wanted[piece] = wanted[piece] | devices if piece in wanted else devices


def _prune_tile(tile: Tile, needed: np.ndarray, wanted: Wanted) -> Tile | None:
    """The tile without the pieces that no device needs in it, or ``None`` if none is left. Records
    in ``wanted`` which devices need the others."""

    rows, columns = (np.array([piece.owner for piece in tile.pieces(side)]) for side in Side)
    if len(rows) * len(columns) <= len(needed):
        meets = needed[rows[:, None], columns]  # [query piece, key piece, device]
        uses = meets.any(1), meets.any(0)
    else:
        uses = _devices_using(rows, columns, needed), _devices_using(columns, rows, needed.T)

    def keep(pieces: Pieces, use: np.ndarray) -> Pieces:
        kept = np.flatnonzero(use.any(1))
        for index in kept:
            _add_wanted(wanted, pieces[index], use[index])
        return tuple(pieces[index] for index in kept)

    queries, keys = keep(tile.queries, uses[0]), keep(tile.keys, uses[1])
    return replace(tile, queries=queries, keys=keys) if queries else None


def _devices_using(owners: np.ndarray, others: np.ndarray, needed: np.ndarray) -> np.ndarray:
    """bool ``[piece, device]``: whether a piece of one side is needed against any piece of the
    other. It is found by a matmul, since a large tile has too many pairs of pieces to list."""
    devices = np.arange(len(needed))
    present = np.zeros(needed.shape, np.float32)
    present[others, devices] = 1
    return (needed.astype(np.float32) @ present)[owners, devices] > 0


def _choose_parents(fetched: list[Piece], wanted: Wanted) -> dict[Piece, Piece]:
    """The piece that each wanted piece is fetched from, in the order of fetching. Those parents are
    added to ``wanted``.

    A relay would sometimes carry a piece through a device that has no use for it. The piece is then
    fetched straight from where the relay began.
    """
    in_tiles, parents = dict(wanted), {}
    for piece in reversed(fetched):
        if piece not in wanted or (parent := piece.parent) is None:
            continue
        passes_through = wanted[piece][route(piece, parent)] > in_tiles.get(parent, False)
        if piece.relayed and passes_through.any():
            while parent.relayed and parent.parent is not None:
                parent = parent.parent
        parents[piece] = parent
        _add_wanted(wanted, parent, wanted[piece][route(piece, parent)])
    return dict(reversed(parents.items()))


def _rewire(steps: list[Step], parents: dict[Piece, Piece], wanted: Wanted) -> list[Step]:
    """The steps with each piece given its new parent, and fetched only by the devices that want
    it."""
    new: dict[Piece, Piece] = {}
    for piece, parent in parents.items():
        relayed = piece.relayed and parent is piece.parent
        new[piece] = replace(piece, parent=new.get(parent, parent), relayed=relayed)

    def refetch(transfer: Transfer) -> Transfer:
        piece = new[transfer.target]
        assert piece.parent is not None
        sender = np.where(wanted[transfer.target], route(piece.parent, piece), NOBODY)
        return Transfer(piece.parent, piece, sender, transfer.part)

    def renamed(pieces: Pieces) -> Pieces:
        return tuple(new.get(piece, piece) for piece in pieces)

    return [
        Step(
            tuple(replace(t, queries=renamed(t.queries), keys=renamed(t.keys)) for t in step.tiles),
            tuple(refetch(t) for t in step.fetches if t.target in new),
        )
        for step in steps
    ]


def merge_idle_steps(steps: list[Step]) -> tuple[Step, ...]:
    """Moves the fetches of a step that has lost its tiles into the step before, unless they need
    what that step fetches. Drops empty steps."""
    closed: list[Step] = []
    for step in steps:
        if closed and not step.tiles:
            earlier = {transfer.target: transfer for transfer in closed[-1].fetches}
            if not any(transfer.source in earlier for transfer in step.fetches):
                for transfer in step.fetches:
                    start = earlier.get(transfer.target, transfer).part.start
                    part = Span(start, transfer.part.stop, transfer.part.of)
                    earlier[transfer.target] = transfer._replace(part=part)
                closed[-1] = Step(closed[-1].tiles, tuple(earlier.values()))
                continue
        if step.tiles or step.fetches:
            closed.append(step)
    return tuple(closed)
