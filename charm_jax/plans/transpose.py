"""Adds to a plan the transfers that take results home, so that a schedule only says what to fetch.

The forward pass brings home the outputs of the queries that travelled. The backward pass repeats
the same fetches and tiles, and brings home the gradients of both sides. Results go back the way
that their piece came, except along a relay such as a ring. There they follow the piece as a running
sum, and go home in one hop from its last stop.
"""

from collections import Counter, defaultdict
from collections.abc import Collection
from dataclasses import replace

import numpy as np

from charm_jax.plans.plan import NOBODY, Piece, Plan, Side, Step, Transfer, route, split_by_tiles
from charm_jax.plans.prune import merge_idle_steps


def with_outputs(plan: Plan) -> Plan:
    """The forward plan: ``plan``, with returns for the partial outputs of queries."""
    return _with_returns(plan, {Side.QUERY})


def transpose(plan: Plan) -> Plan:
    """The backward plan: ``plan``, with returns for dQ, dK and dV."""
    return _with_returns(_postpone_tiles(plan), set(Side))


def _postpone_tiles(plan: Plan) -> Plan:
    """Moves the tiles that are marked `Tile.last_in_backward` to a step at the end."""
    last = tuple(tile for step in plan.steps for tile in step.tiles if tile.last_in_backward)
    if not last:
        return plan
    steps = [Step(tuple(t for t in s.tiles if t not in last), s.fetches) for s in plan.steps]
    return replace(plan, steps=merge_idle_steps([*steps, Step(last)]))


def _with_returns(plan: Plan, sides: Collection[Side]) -> Plan:
    """Each piece's results leave in the step after the last tile or return that adds to them."""
    steps = [Step(step.tiles, step.fetches) for step in plan.steps if step.tiles or step.fetches]
    fetches = [t for step in steps for t in step.fetches if t.target.side in sides]
    # Which devices have results to send: at first, those that the piece reached.
    holding = {transfer.target: transfer.sender != NOBODY for transfer in fetches}
    relays = {t.source: t.target for t in reversed(fetches) if t.target.relayed}
    destinations = {piece: _destination(piece, relays) for piece in holding}

    finished: dict[Piece, int] = {}
    for index, step in enumerate(steps):
        for tile in step.tiles:
            finished.update(dict.fromkeys(tile.queries + tile.keys, index))

    returns: dict[int, list[Transfer]] = defaultdict(list)
    awaited = Counter(target for target, _ in destinations.values())
    ready = [piece for piece in holding if not awaited[piece]]
    while ready:
        piece = ready.pop()
        target, return_steps = destinations[piece]
        sender = route(piece, target)
        if plan.needed is not None:
            sender = np.where(holding[piece][sender], sender, NOBODY)
        is_running_sum = relays.get(piece) is target
        if piece in finished:  # Else it only passed data on, and has no results.
            first = finished[piece] + 1
            for index, part in enumerate(
                split_by_tiles(steps[first : first + return_steps] or [Step()]), first
            ):
                if part.start < part.stop:
                    returns[index].append(Transfer(piece, target, sender, part, is_running_sum))
                    finished[target] = max(finished.get(target, 0), index)
        if not target.at_home:
            holding[target] = holding[target] | (sender != NOBODY)
            awaited[target] -= 1
            if not awaited[target]:
                ready.append(target)

    steps += [Step()] * (max(returns, default=0) + 1 - len(steps))
    return replace(
        plan, steps=tuple(Step(s.tiles, s.fetches, tuple(returns[i])) for i, s in enumerate(steps))
    )


def _destination(piece: Piece, relays: dict[Piece, Piece]) -> tuple[Piece, int]:
    """Where a piece's results go next, and over how many steps."""
    if piece in relays:
        return relays[piece], 1
    # The end of a relay holds the sums of all of it, and goes back to where the relay came from.
    while piece.relayed and piece.parent is not None and piece.parent.parent is not None:
        piece = piece.parent
    assert piece.parent is not None
    return piece.parent, piece.return_steps
