"""One sub-layer as thread blocks: two GEMMs, tiled over their outputs, and the norm between.

The activations between the GEMMs are cut into *pieces*, and piece ``p`` has its home on GPU
``p % gpus``. On every GPU, one block of the first GEMM (the producer) computes a partial sum of
each piece. A block of the second (the consumer) needs whole rows, which is a *strip* of several
pieces. It shares that strip with the blocks of the other output columns.
"""

import dataclasses
import math
from typing import NamedTuple

from cais_jax import dataflow
from cais_jax.simulator import workloads
from cais_jax.simulator.hardware import Hardware
from cais_jax.simulator.machine import MachineConfig, ThreadBlocks
from cais_jax.simulator.workloads import ELEMENT_BYTES, Workload
from cais_jax.switch.settings import Switch

BLOCK_ROWS = 128
MAX_BLOCK_SECONDS = 10
# A norm reads the sum and the residual, and writes the new residual and its own output.
NORM_PASSES = 4


class KernelCost(NamedTuple):
    """What a kernel costs, in seconds.

    Attributes:
        number: Seeds its blocks' jitter.
        arithmetic: One SM's time to compute a piece.
        traffic: The memory's time for a piece's inputs and outputs.
        weights: The memory's time for what each launch reads once.
    """

    name: str
    number: int
    arithmetic: float
    traffic: float = 0.0
    weights: float = 0.0

    def blocks(self, pieces: int, sms: int, count: int | None = None) -> ThreadBlocks:
        """A launch of ``count`` thread blocks on ``pieces`` pieces; by default one block for each.

        A block's time is that of its arithmetic or of its wave's memory traffic, whichever is
        longer.
        """
        count = count or pieces
        wave = (self.weights + pieces * self.traffic) / -(-count // sms)
        return ThreadBlocks(
            self.name, self.number, count, max(pieces * self.arithmetic / count, wave)
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class Problem(MachineConfig):
    """A sub-layer to simulate.

    Attributes:
        strip_pieces: The pieces in a strip of `BLOCK_ROWS` rows.
        columns: The second GEMM's thread blocks for each strip.
        tiles: The bands into which each GPU's rows are cut.
    """

    producer: KernelCost
    norm: KernelCost
    consumer: KernelCost
    strip_pieces: float
    columns: int
    tiles: int = 1

    def thread_blocks(
        self, work: KernelCost, pieces: int | None = None, reserved: int = 0
    ) -> ThreadBlocks:
        """A launch of ``work`` on ``pieces`` pieces, by default all, without ``reserved`` SMs."""
        pieces, sms = pieces or self.pieces, self.hardware.sms - reserved
        if work is not self.consumer:
            return work.blocks(pieces, sms)
        strips = self._strip_count(pieces)
        return work.blocks(pieces, sms, strips * self.columns_for(strips, reserved))

    def columns_for(self, strips: int, reserved: int = 0) -> int:
        """The thread blocks for each strip. As in a GEMM library, tiles narrow to fill idle SMs."""
        return max(self.columns, (self.hardware.sms - reserved) // strips)

    def strips(self) -> list[list[int]]:
        """The pieces of each strip, in the order of launch: by band, and across the homes."""
        strips = []
        for band in range(self.tiles):
            rows = range(*dataflow.band_rows(band, self.tiles, self.pieces_per_gpu))
            pieces = [row * self.gpus + home for home in range(self.gpus) for row in rows]
            count = self._strip_count(len(pieces))
            cuts = (dataflow.band_rows(strip, count, len(pieces)) for strip in range(count))
            strips += sorted((sorted(pieces[start:stop]) for start, stop in cuts), key=max)
        return strips

    def consumer_blocks(self, strips: int) -> ThreadBlocks:
        count = strips * self.columns_for(strips)
        return self.consumer.blocks(self.pieces, self.hardware.sms, count)

    def loads_for(self, columns: int) -> int:
        """How often a GPU loads each remote line."""
        return -(-columns // (self.hardware.reuse or columns))

    def sample(self, pieces_per_gpu: int, tiles: int) -> "Problem":
        """The same sub-layer on fewer tokens, with the weights' memory traffic scaled to match."""
        share = pieces_per_gpu / self.pieces_per_gpu
        producer, consumer = (
            work._replace(weights=work.weights * share) for work in (self.producer, self.consumer)
        )
        return dataclasses.replace(
            self, pieces_per_gpu=pieces_per_gpu, tiles=tiles, producer=producer, consumer=consumer
        )

    def _strip_count(self, pieces: int) -> int:
        return min(pieces, math.ceil(round(pieces / self.strip_pieces, 6)))


def sublayer_problem(
    model: Workload, sublayer: str, tokens: int, gpus: int, hardware: Hardware, switch: Switch
) -> Problem:
    size, block = tokens * model.hidden * ELEMENT_BYTES, hardware.block_bytes
    stripe = switch.line_bytes * switch.switches
    if stripe > block:
        raise ValueError(
            f"line_bytes × switches is {stripe:,}, more than a thread block's {block:,} "
            f"bytes; use line_bytes={block // switch.switches // 16 * 16} or less"
        )
    narrowed = min(hardware.sms, size // stripe) // gpus
    pieces_per_gpu = max(-(-size // (block * gpus)), narrowed)
    piece_bytes = size / (pieces_per_gpu * gpus)
    piece_rows = tokens / (pieces_per_gpu * gpus)

    def gemm(name: str, number: int, width: float) -> KernelCost:
        an_element = ELEMENT_BYTES / hardware.memory_rate
        return KernelCost(
            name,
            number,
            arithmetic=2 * piece_rows * model.hidden * width / hardware.block_flops,
            traffic=piece_rows * (model.hidden + width) * an_element,
            weights=model.hidden * width * an_element,
        )

    inner, outer = (width / gpus for width in workloads.widths(model, sublayer))
    problem = Problem(
        hardware=hardware,
        switch=switch,
        gpus=gpus,
        pieces_per_gpu=pieces_per_gpu,
        piece_lines=int(-(-piece_bytes // stripe)) * switch.switches,
        producer=gemm("gemm-rs", 0, inner),
        norm=KernelCost("norm", 1, NORM_PASSES * piece_bytes * hardware.sms / hardware.memory_rate),
        consumer=gemm("ag-gemm", 2, outer),
        strip_pieces=BLOCK_ROWS / piece_rows,
        columns=math.ceil(outer * BLOCK_ROWS * ELEMENT_BYTES / block),
    )
    kernels = (problem.producer, problem.norm, problem.consumer)
    check_block_time(max(problem.thread_blocks(work).seconds for work in kernels))
    return problem


def check_block_time(seconds: float) -> None:
    if seconds > MAX_BLOCK_SECONDS:
        raise ValueError(
            f"a thread block would take {seconds:.3g} s and the limit is {MAX_BLOCK_SECONDS}; "
            "raise sm_flops or memory_rate, or use a narrower model"
        )
