"""Blockwise attention in ``jax.lax``: any backend, every feature, and bounded memory."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array, lax

from charm_jax._base import compat
from charm_jax._base.promotion import wide
from charm_jax.kernels import blocks, xla_block
from charm_jax.kernels.interface import (
    NO_GRADIENTS,
    Cotangent,
    Gradients,
    KernelConfig,
    Partial,
    TileArrays,
    empty_partial,
    is_biased,
    merge,
)
from charm_jax.kernels.xla_grid import BlockGrid, Tree


@dataclass(frozen=True)
class XlaKernel:
    """On a CPU it visits small blocks, and skips those that the mask empties.

    A GPU waits for the host at every conditional, and on every turn of a loop whose length depends
    on data. There it visits every block, and a block is as large as ``gpu_elements`` allows: in
    its scores, its queries and its keys. ``skips`` takes one form on every platform.
    """

    largest_block: int = 512
    smallest_block: int = 128
    gpu_elements: int = 2**26
    skips: bool | None = None

    def refusal(self, tile: TileArrays, config: KernelConfig) -> None:
        return None

    def forward(
        self,
        tile: TileArrays,
        config: KernelConfig,
        carry: Partial | None,
        arrival: Partial | None = None,
        last: bool = False,
    ) -> Partial:
        found = self._forward(tile, config, carry if arrival is None else merge(carry, arrival))
        return found._replace(out=found.out.astype(tile.query.dtype)) if last else found

    def backward(
        self,
        tile: TileArrays,
        config: KernelConfig,
        cotangent: Cotangent,
        carry: Gradients,
        arrival: Gradients = NO_GRADIENTS,
        last: frozenset[str] = frozenset(),
    ) -> Gradients:
        def add(total: Array | None, more: Array | None) -> Array | None:
            if more is None:
                return total
            return more.astype(wide(more.dtype)) + (0.0 if total is None else total)

        sums = self._backward(tile, config, cotangent, Gradients(*map(add, carry, arrival)))
        return sums._replace(
            **{name: getattr(sums, name).astype(tile.query.dtype) for name in sorted(last)}
        )

    @functools.partial(jax.jit, static_argnums=(0, 2))
    def _forward(self, tile: TileArrays, config: KernelConfig, carry: Partial | None) -> Partial:
        return self._by_platform(_forward_over, tile, config, carry)

    @functools.partial(jax.jit, static_argnums=(0, 2))
    def _backward(
        self, tile: TileArrays, config: KernelConfig, cotangent: Cotangent, carry: Gradients
    ) -> Gradients:
        missing = (name for name in ("query", "key", "value") if getattr(carry, name) is None)
        carry = carry._replace(
            **{
                name: jnp.zeros(getattr(tile, name).shape, wide(tile.query.dtype))
                for name in missing
            }
        )
        return self._by_platform(_backward_over, tile, config, cotangent, carry)

    def _by_platform(
        self, run: Callable[..., Tree], tile: TileArrays, config: KernelConfig, *rest: object
    ) -> Tree:
        small, large = self._small_blocks(tile, config), self._large_blocks(tile)
        if self.skips is not None or (small.is_one_block and large.is_one_block):
            return run(small if self.skips else large, tile, config, *rest)
        axes = compat.varying_axes((tile, rest))

        def on(grid: BlockGrid) -> Callable[..., Tree]:
            return lambda tile, *rest: compat.vary(run(grid, tile, config, *rest), axes)

        on_gpu = on(large)
        return lax.platform_dependent(tile, *rest, default=on(small), cuda=on_gpu, rocm=on_gpu)

    def _small_blocks(self, tile: TileArrays, config: KernelConfig) -> BlockGrid:
        masked = blocks.is_masked(tile, config)

        def block_size(tokens: int) -> int:
            if tokens <= self.smallest_block:
                return tokens
            if not masked:
                return _even_share(tokens, self.largest_block)
            # Enough blocks to skip some, and an even count, to part a zigzag shard's halves.
            target = min(self.largest_block, max(self.smallest_block, tokens // 4))
            return math.ceil(tokens / (2 * math.ceil(tokens / (2 * target))))

        def fitted(tokens: int, run: int) -> tuple[int, int]:
            """A block, and the parts of it that are whole runs."""
            part = min(tokens, run * max(round(self.smallest_block / run), 1))
            parts, most = math.ceil(tokens / part), max(block_size(tokens) // part, 1)
            return part * max(n for n in range(1, most + 1) if parts % n == 0), part

        tokens = tile.query.shape[1], tile.key.shape[1]
        block = block_size(tokens[0]), block_size(tokens[1])
        if not masked or config.runs is None or block == tokens:
            return BlockGrid(tokens, block, skips=True)
        block, part = zip(*map(fitted, tokens, config.runs), strict=True)
        # A dense mask leaves no block known to be full.
        return BlockGrid(tokens, block if tile.mask is None else part, skips=True, part=part)

    def _large_blocks(self, tile: TileArrays) -> BlockGrid:
        (batch, queries, heads, _), (_, keys, key_heads, _) = tile.query.shape, tile.key.shape
        size = max(tile.key.shape[3], tile.value.shape[3])

        def fit(tokens: int, *elements_a_token: int) -> int:
            room = max(self.gpu_elements // max(elements_a_token), 1)
            if tokens <= room:
                return tokens
            # A power of two divides the usual lengths, and tensor cores want multiples of 16.
            most = 1 << room.bit_length() - 1
            return min(most, -(-_even_share(tokens, most) // 16) * 16)

        square = math.isqrt(self.gpu_elements // (batch * heads))
        rows = fit(queries, batch * heads * min(keys, square), batch * heads * size)
        columns = fit(keys, batch * heads * rows, batch * key_heads * size)
        return BlockGrid((queries, keys), (rows, columns), skips=False)


def _even_share(tokens: int, most: int) -> int:
    return math.ceil(tokens / math.ceil(tokens / most))


def _forward_over(
    grid: BlockGrid, tile: TileArrays, config: KernelConfig, carry: Partial | None
) -> Partial:
    if grid.is_one_block:
        return merge(carry, xla_block.forward(tile, config, masked=True))
    padded = grid.pad_tile(tile)

    def visit(grid: BlockGrid, total: Partial, at: tuple[Array, Array], masked: bool) -> Partial:
        block = xla_block.forward(grid.read(padded, at), config, masked)
        return grid.write(total, merge(grid.read(total, at), block), at)

    start = carry or empty_partial(tile.query, tile.value, is_biased(tile, config))
    return grid.sweep(padded, config, visit, start)


def _backward_over(
    grid: BlockGrid, tile: TileArrays, config: KernelConfig, cotangent: Cotangent, carry: Gradients
) -> Gradients:
    if grid.is_one_block:
        return xla_block.backward(tile, config, cotangent, carry, masked=True)
    padded, cotangent = grid.pad_tile(tile), grid.pad(cotangent)

    def visit(
        grid: BlockGrid, total: Gradients, at: tuple[Array, Array], masked: bool
    ) -> Gradients:
        block, sums = grid.read(padded, at), grid.read(total, at)
        sums = xla_block.backward(block, config, grid.read(cotangent, at), sums, masked)
        return grid.write(total, sums, at)

    return grid.sweep(padded, config, visit, carry)
