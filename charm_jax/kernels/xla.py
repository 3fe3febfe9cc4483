"""Blockwise attention in ``jax.lax``: any backend, every feature, and bounded memory."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from charm_jax._base import compat
from charm_jax._base.promotion import wide
from charm_jax.kernels import blocks, xla_block, xla_gpu_loop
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
from charm_jax.kernels.xla_gpu_loop import Loop, TileShape, even_share
from charm_jax.kernels.xla_grid import BlockGrid, Tree
from charm_jax.masks.static_mask import static_masks


@dataclass(frozen=True)
class XlaKernel:
    """On a CPU it visits small blocks, and skips those that the mask empties.

    A GPU waits for the host at every conditional, and on every turn of a loop whose length depends
    on data. There it skips only what the mask is known at trace time to leave empty, and a block
    has up to ``gpu_elements`` scores: see `xla_gpu_loop.py`. ``skips`` takes one form on every
    platform: true for the CPU's, and false for the GPU's.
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
        earlier = carry if arrival is None else merge(carry, arrival)
        found = self._forward(*self._planned(tile, config), earlier)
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

        earlier = Gradients(*map(add, carry, arrival))
        sums = self._backward(*self._planned(tile, config), cotangent, earlier)
        return sums._replace(
            **{name: getattr(sums, name).astype(tile.query.dtype) for name in sorted(last)}
        )

    @functools.partial(jax.jit, static_argnums=(0, 2, 3))
    def _forward(
        self,
        tile: TileArrays,
        config: KernelConfig,
        gpu_block: tuple[int, int],
        visited: Array | None,
        carry: Partial | None,
    ) -> Partial:
        return self._by_platform(_forward_over, tile, config, gpu_block, visited, carry)

    @functools.partial(jax.jit, static_argnums=(0, 2, 3))
    def _backward(
        self,
        tile: TileArrays,
        config: KernelConfig,
        gpu_block: tuple[int, int],
        visited: Array | None,
        cotangent: Cotangent,
        carry: Gradients,
    ) -> Gradients:
        missing = (name for name in ("query", "key", "value") if getattr(carry, name) is None)
        carry = carry._replace(
            **{
                name: jnp.zeros(getattr(tile, name).shape, wide(tile.query.dtype))
                for name in missing
            }
        )
        return self._by_platform(_backward_over, tile, config, gpu_block, visited, cotangent, carry)

    def _by_platform(
        self,
        run: Callable[..., Tree],
        tile: TileArrays,
        config: KernelConfig,
        gpu_block: tuple[int, int],
        visited: Array | None,
        *rest: object,
    ) -> Tree:
        small = self._small_blocks(tile, config)
        large = BlockGrid(small.tokens, gpu_block, skips=False, visited=visited)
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
                return even_share(tokens, self.largest_block)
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

    def gpu_loop(self, tile: TileShape, config: KernelConfig) -> Loop:
        """The loop that it runs on a GPU."""
        whole = xla_gpu_loop.over_every_block(tile, self.gpu_elements)
        if config.static_positions is None or not xla_gpu_loop.may_gain(whole):
            return whole
        mask, _ = static_masks(config.mask, config.query_offset)
        if not mask.hides:
            return whole
        queries, keys = map(np.stack, zip(*config.static_positions(), strict=True))
        return xla_gpu_loop.skipping(whole, mask, queries, keys, self.smallest_block)

    def _planned(
        self, tile: TileArrays, config: KernelConfig
    ) -> tuple[TileArrays, KernelConfig, tuple[int, int], Array | None]:
        """The tile and the config without what only planning reads, so that like tiles share a
        trace; then the size of a GPU's blocks, and the ones that this device visits."""
        (batch, queries, heads, size), (_, keys, key_heads, _) = tile.query.shape, tile.key.shape
        sizes = size, tile.value.shape[3], tile.query.dtype.itemsize
        shape = TileShape(batch, queries, keys, heads, key_heads, *sizes)
        block, _, lists = self.gpu_loop(shape, config)
        visited = None
        if lists is not None:
            visited = jnp.asarray(lists)[tile.device_index if len(lists) > 1 else 0]
        config = replace(config, static_positions=None, query_offset=None)
        return tile._replace(device_index=None), config, (block.queries, block.keys), visited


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
