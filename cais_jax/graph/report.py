"""What `fuse` did with each collective."""

import dataclasses

from jax.extend.core import JaxprEqn

from cais_jax.graph.chains import Chain
from charm_jax._base.compat import equations

# Each primitive's name, and that of the `lax` function which makes it.
COLLECTIVES = {
    "reduce_scatter": "psum_scatter",
    "all_gather": "all_gather",
    "all_gather_invariant": "all_gather",
}


@dataclasses.dataclass(frozen=True)
class Finding:
    """A chain that was fused, or a collective that was left as it was.

    Attributes:
        fused: Which of the two it is.
        collectives: ``"psum_scatter"``, ``"all_gather"``, or both in that order.
        sources: The line that calls each.
        matmuls: How many are fused with them.
        between: The row-wise operations between the two.
        tiles: The bands into which the rows are cut.
        reason: Why it was left, or why a gather is not joined to the scatter before it.
    """

    fused: bool
    collectives: tuple[str, ...]
    sources: tuple[str, ...]
    matmuls: int = 0
    between: tuple[str, ...] = ()
    tiles: int = 1
    reason: str | None = None

    def __str__(self) -> str:
        calls = " and ".join(map("{} at {}".format, self.collectives, self.sources))
        if not self.fused:
            return f"left {calls}: {self.reason}"
        text = f"fused {calls} with {self.matmuls} matmul(s)"
        if len(self.collectives) > 1:
            text += f" and {len(self.between)} row-wise operation(s), in {self.tiles} band(s)"
        return text + (f", apart from the sum before it: {self.reason}" if self.reason else "")


class Report(tuple[Finding, ...]):
    """A tuple that prints as its findings do."""

    def __repr__(self) -> str:
        return "\n".join(map(str, self)) or "no psum_scatter and no all_gather"


def of_chain(chain: Chain, tiles: int) -> Finding:
    """The finding for a chain that was fused."""
    return Finding(
        fused=True,
        collectives=tuple(COLLECTIVES[pattern.collective.name] for pattern in chain.patterns),
        sources=tuple(
            equations.source_line(pattern.collective.equation) for pattern in chain.patterns
        ),
        matmuls=sum(len(pattern.dots) for pattern in chain.patterns),
        between=tuple(str(each.node) for each in chain.middle.operations) if chain.middle else (),
        tiles=tiles,
        reason=chain.why_separate,
    )


def of_collective(equation: JaxprEqn, reason: str) -> Finding:
    """The finding for a collective that was left as written."""
    name, source = COLLECTIVES[equation.primitive.name], equations.source_line(equation)
    return Finding(False, (name,), (source,), reason=reason)
