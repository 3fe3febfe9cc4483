"""The dataflow optimiser: turns a chain of operators into a pipelined order of their tiles.

Each device's rows (tokens) are cut into *bands*, and a *tile* is one operator's work on one band. A
tile may start once the tiles whose rows it reads are done, so one band can be gathered while the
next is still being reduced. The order is plain data: the fused matmuls run it, and the simulator
times it.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple, get_args

from cais_jax._base import fields

Traffic = Literal["reduce", "load", "local"]


@dataclasses.dataclass(frozen=True)
class Operator:
    """One operator of a chain. It reads the output of the operator before it.

    Attributes:
        name: A label; it has no effect.
        traffic: ``"reduce"`` sends towards the switch, as a GEMM before a reduce-scatter does;
            ``"load"`` draws from it, as a GEMM after an all-gather does; ``"local"`` does neither.
        tiles: The number of bands into which it cuts the rows.
        mixes_rows: Whether each output row reads every input row, as attention's does.
    """

    name: str
    traffic: Traffic
    tiles: int = 1
    mixes_rows: bool = False

    def __post_init__(self) -> None:
        if self.traffic not in get_args(Traffic):
            raise ValueError(f"unknown traffic {self.traffic!r}; use 'reduce', 'load' or 'local'")
        fields.whole(self, "tiles")
        fields.flag(self, "mixes_rows")


class OperatorTile(NamedTuple):
    """Band ``band`` of the chain's operator number ``operator``."""

    operator: int
    band: int


class Step(NamedTuple):
    """One stage of the pipeline: a reducing tile and a loading tile that run side by side, and then
    the local tiles whose inputs are now complete."""

    reduce: OperatorTile | None
    load: OperatorTile | None
    local: tuple[OperatorTile, ...]


@dataclasses.dataclass(frozen=True)
class Order:
    """The steps that run a chain, and for each tile the tiles whose output it reads."""

    chain: tuple[Operator, ...]
    needs: Mapping[OperatorTile, tuple[OperatorTile, ...]]
    steps: tuple[Step, ...]


def optimise(chain: Sequence[Operator]) -> Order:
    """Orders a chain's tiles, each as early as its inputs allow.

    A step takes at most one reducing tile and one loading tile, since those two use opposite
    directions of the links.
    """
    needs = dependencies(chain)
    # Later operators first: finishing a band frees its buffers and feeds the other direction.
    pending = sorted(needs, key=lambda tile: (-tile.operator, tile.band))
    done: set[OperatorTile] = set()

    def next_ready(traffic: Traffic) -> OperatorTile | None:
        for tile in pending:
            if chain[tile.operator].traffic == traffic and done.issuperset(needs[tile]):
                pending.remove(tile)
                return tile
        return None

    steps = []
    while pending:
        reduce, load = next_ready("reduce"), next_ready("load")
        done.update(tile for tile in (reduce, load) if tile)
        local = []
        while tile := next_ready("local"):
            local.append(tile)
            done.add(tile)
        steps.append(Step(reduce, load, tuple(local)))
    return Order(tuple(chain), needs, tuple(steps))


def dependencies(chain: Sequence[Operator]) -> dict[OperatorTile, tuple[OperatorTile, ...]]:
    """For each tile, the tiles of the operator before it whose rows it reads."""
    needs = {}
    for index, operator in enumerate(chain):
        for band in range(operator.tiles):
            inputs = _bands_read(operator, band, chain[index - 1].tiles) if index else ()
            needs[OperatorTile(index, band)] = tuple(
                OperatorTile(index - 1, other) for other in inputs
            )
    return needs


def _bands_read(operator: Operator, band: int, bands: int) -> range:
    if operator.mixes_rows:
        return range(bands)
    return range(band * bands // operator.tiles, -(-(band + 1) * bands // operator.tiles))


def band_rows(band: int, bands: int, rows: int) -> tuple[int, int]:
    """The half-open range of band number ``band``, when ``rows`` rows are cut into ``bands``."""
    return band * rows // bands, (band + 1) * rows // bands


def sublayer(tiles: int) -> tuple[Operator, ...]:
    """The chain from one tensor-parallel sub-layer to the next, which is its own backward pass.

    It is a GEMM with a reduce-scatter (GEMM-RS), the residual and norm, and an all-gather with a
    GEMM (AG-GEMM).
    """
    return (
        Operator("gemm-rs", "reduce", tiles),
        Operator("norm", "local", tiles),
        Operator("ag-gemm", "load", tiles),
    )
