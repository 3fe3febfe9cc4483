"""Heads of more than 256 channels, whose blocks and sums are too large for a thread block.

Both of a step's stages are cut along the channels:

- The products that give the scores are summed over *chunks* of 64 channels, which stream through
  whatever shared memory is left.
- The result is cut into *slices* of up to 256 channels. Each has a thread block of its own, which
  computes the same scores, and multiplies them by its slice of the columns.

`hopper/wide_heads.py` and `blackwell/wide_heads.py` have the main loops.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from charm_jax._base.compat.mosaic import Ref
from charm_jax.kernels.pallas import operands
from charm_jax.kernels.pallas.arrays import Arrays, any_matrix, matrices_and_vectors, swizzled
from charm_jax.kernels.pallas.flash_kernel import FlashKernel
from charm_jax.kernels.pallas.smem_pipeline import SmemPipeline
from charm_jax.kernels.pallas.tuning import WIDEST_WHOLE, padded_head_size
from charm_jax.kernels.pallas.work_tile import KernelInputs, WorkTile

CHUNK = 64  # channels
SHARED_MEMORY = 224 * 1024  # of a thread block, less what barriers and reductions take
MOST_CHUNKS = 16  # in flight


class WideKernel(FlashKernel):
    """A kernel with one matrix among its results. Its columns come in two groups: the matrices that
    are read in chunks, and the one that is read in slices, with the vectors."""

    def __call__(
        self, inputs: KernelInputs, earlier: Sequence[Mapping[str, Array]]
    ) -> dict[str, Array]:
        """To the launch, a head's slices are heads of the results. So each has a copy of the
        log-sum-exp, and can update that in place while another has yet to read its own."""
        [(name, size)] = ((name, x.size) for name, x in self.results.items() if x.size)
        slices = -(-size // WIDEST_WHOLE)
        width = padded_head_size(-(-size // slices))

        def cut(x: Array) -> Array:
            if x.ndim == 3:
                return jnp.repeat(x, slices, 1)
            return operands.pad_axis(x, 3, slices * width).reshape(*x.shape[:2], -1, width)

        def join(x: Array) -> Array:
            if x.ndim == 3:
                return x[:, ::slices]
            return x.reshape(*x.shape[:2], self.heads, -1)[..., :size]

        columns, vectors = matrices_and_vectors(
            {key: x for arrays in inputs.columns for key, x in arrays.items()}
        )
        partners = (self.multiplied_by[row] for row in matrices_and_vectors(inputs.rows)[0])
        operand = self.operand_of[name]
        groups = {key: columns[key] for key in partners}, {operand: columns[operand], **vectors}
        results = {**self.results, name: self.results[name]._replace(size=width)}
        sliced = replace(self, heads=self.heads * slices, results=results, slices=slices)
        found = sliced.launch(inputs._replace(columns=groups), jax.tree.map(cut, list(earlier)))
        return jax.tree.map(join, found)

    @property
    def slice_width(self) -> int:
        return max(x.size or 0 for x in self.results.values())

    def slice_types(self, inputs: KernelInputs) -> Arrays:
        """The shapes of the second group of columns, as one thread block reads them."""
        matrices, vectors = matrices_and_vectors(inputs.columns[1])
        return vectors | {
            name: jax.ShapeDtypeStruct((*x.shape[:3], self.slice_width), x.dtype)
            for name, x in matrices.items()
        }

    def slice_of(self, work: WorkTile, step: Array) -> dict[str, Ref]:
        """A step's slice, in global memory. Where it ends past the head, TMA gives zeros."""
        matrices, _ = matrices_and_vectors(work.columns(work.inputs.columns[1], step))
        channels = pl.ds(work.slice_index * self.slice_width, self.slice_width)
        return {name: x.at[:, channels] for name, x in matrices.items()}

    def chunk_pipeline(
        self, inputs: KernelInputs, keeps_rows: bool, freed: Callable[[int], Any]
    ) -> SmemPipeline:
        """As many slots as fit beside the other buffers. Each is for a chunk of the columns and,
        unless the thread block ``keeps_rows``, for one of the rows. ``freed`` makes so many
        barriers."""
        rows, columns, stages = self.blocks.rows, self.blocks.columns, self.blocks.stages
        tokens = {"columns": columns} if keeps_rows else {"columns": columns, "rows": rows}
        vectors = len(inputs.columns[1]) - 1
        free = SHARED_MEMORY - 2 * stages * columns * self.slice_width
        free -= keeps_rows * 2 * rows * channels(inputs) + vectors * 1024 * math.ceil(columns / 64)
        slots = min(MOST_CHUNKS, free // (2 * CHUNK * sum(tokens.values())))
        if slots < 2:
            raise self.misfit()
        dtype = any_matrix(inputs.rows).dtype
        return SmemPipeline(
            {name: swizzled((slots, count, CHUNK), dtype) for name, count in tokens.items()},
            plgpu.Barrier(num_arrivals=len(tokens), num_barriers=slots),
            freed(slots),
        )

    def misfit(self) -> ValueError:
        return ValueError(
            f"{self.blocks} is too large for {self.name} with heads of over {WIDEST_WHOLE};"
            " start from tuning.default(head_size, architecture)"
        )

    def load_chunk(
        self, work: WorkTile, chunks: SmemPipeline, step: Array, name: str, chunk: Array
    ) -> None:
        """Starts the copies for one chunk of the product of the rows' matrix ``name``."""
        partner = self.multiplied_by[name]
        sources = {"columns": work.columns(work.inputs.columns[0], step)[partner]}
        if "rows" in chunks.buffers:
            sources["rows"] = work.rows(work.inputs.rows, 0, self.blocks.rows)[name]
        sources = {side: chunk_of(x, chunk) for side, x in sources.items()}
        chunks.refill(first_chunk(work, step, name) + chunk, sources, None)


def chunk_counts(inputs: KernelInputs) -> dict[str, int]:
    """For each of the rows' matrices, in the order in which they are multiplied."""
    matrices, _ = matrices_and_vectors(inputs.rows)
    return {name: matrices[name].shape[-1] // CHUNK for name in sorted(matrices)}


def channels(inputs: KernelInputs) -> int:
    """Of all the rows' matrices together."""
    return CHUNK * sum(chunk_counts(inputs).values())


def first_chunk(work: WorkTile, step: Array, name: str) -> Array:
    """How many chunks pass through the pipeline before those of a step's product."""
    counts = chunk_counts(work.inputs)
    return step * sum(counts.values()) + sum(n for other, n in counts.items() if other < name)


def chunk_of(matrix: Ref, chunk: Array) -> Ref:
    return matrix.at[:, pl.ds(chunk * CHUNK, CHUNK)]


def each_chunk(work: WorkTile, name: str, body: Callable[[Array], None]) -> None:
    pl.loop(jnp.int32(0), jnp.int32(chunk_counts(work.inputs)[name]))(body)
