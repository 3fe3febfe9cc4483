"""A plan's peak memory on one device."""

from itertools import accumulate

from charm_jax.planner.problem import Problem
from charm_jax.plans.plan import Piece, Plan, Side


def peak_bytes(plan: Plan, problem: Problem, backward: bool) -> int:
    """The bytes of the inputs and the results, plus the most that any one step holds in fetched
    pieces, partial results and transfers."""

    def data(piece: Piece) -> int:
        return problem.size(piece) * problem.data_bytes(piece.side, backward, piece.cut.slices)

    def results(piece: Piece) -> int:
        return problem.size(piece) * problem.result_bytes(piece.side, backward, piece.cut.slices)

    change = [0] * (len(plan.steps) + 1)

    def hold(size: int, first: int, last: int) -> None:
        change[first] += size
        change[last + 1] -= size

    summing_since: dict[Piece, int] = {}
    for index, step in enumerate(plan.steps):
        for transfer in step.fetches:
            if transfer.part.start == 0:
                hold(data(transfer.target), index, plan.last_read[transfer.target])
        for tile in step.tiles:
            for pieces in (tile.queries, tile.keys):
                for piece in pieces:
                    summing_since.setdefault(piece, index)
                if len(pieces) > 1:  # The kernel gets a joined copy.
                    hold(sum(map(data, pieces)), index, index)
        for transfer in step.returns:
            summing_since.setdefault(transfer.target, index)
            if transfer.part.start == 0:
                hold(results(transfer.source), summing_since[transfer.source], index - 1)
            hold(2 * problem.transfer_bytes(transfer, backward, is_return=True), index, index)

    at_home = sum(
        problem.tokens(side)
        * (
            problem.data_bytes(side, backward)
            + problem.result_bytes(side, backward)
            + problem.result_bytes(side, backward, itemsize=problem.itemsize)
        )
        for side in Side
    )
    return at_home + max(accumulate(change))
