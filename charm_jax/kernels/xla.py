"""Blockwise attention in ``jax.lax``: any backend, every feature, and bounded memory."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from charm_jax._base import compat
from charm_jax.kernels import blocks, xla_block
from charm_jax.kernels.interface import (
    NO_GRADIENTS,
    Cotangent,
    Gradients,
    Partial,
    Rules,
    Tile,
    Tokens,
    merge,
)

Tree = TypeVar("Tree")

# Which axis of each array counts queries, and which counts keys.
_QUERY_AXES = Tile(1, None, None, Tokens(1, 1, 1, 2), Tokens(*[None] * 4), None, 2, 2)  # type: ignore[arg-type]
_KEY_AXES = Tile(None, 1, 1, Tokens(*[None] * 4), Tokens(1, 1, 1, 0), None, 3, 3)  # type: ignore[arg-type]
_AXES: dict[type, tuple[Any, Any]] = {
    Tile: (_QUERY_AXES, _KEY_AXES),
    Partial: ((1, 2), (None, None)),
    Cotangent: ((1, 2, 2), (None, None, None)),
    Gradients: ((1, None, None, 2, None), (None, 1, 1, 3, None)),
}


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

    def refusal(self, tile: Tile, rules: Rules) -> None:
        return None

    def forward(
        self,
        tile: Tile,
        rules: Rules,
        carry: Partial | None,
        arrival: Partial | None = None,
        last: bool = False,
    ) -> Partial:
        out, lse = self._forward(tile, rules, carry if arrival is None else merge(carry, arrival))
        return Partial(out.astype(tile.query.dtype) if last else out, lse)

    def backward(
        self,
        tile: Tile,
        rules: Rules,
        cotangent: Cotangent,
        carry: Gradients,
        arrival: Gradients = NO_GRADIENTS,
        last: frozenset[str] = frozenset(),
    ) -> Gradients:
        def add(total: Array | None, more: Array | None) -> Array | None:
            if more is None:
                return total
            return more.astype(jnp.float32) + (0.0 if total is None else total)

        sums = self._backward(tile, rules, cotangent, Gradients(*map(add, carry, arrival)))
        return sums._replace(
            **{name: getattr(sums, name).astype(tile.query.dtype) for name in sorted(last)}
        )

    @functools.partial(jax.jit, static_argnums=(0, 2))
    def _forward(self, tile: Tile, rules: Rules, carry: Partial | None) -> Partial:
        return self._by_platform(_forward_over, tile, rules, carry)

    @functools.partial(jax.jit, static_argnums=(0, 2))
    def _backward(
        self, tile: Tile, rules: Rules, cotangent: Cotangent, carry: Gradients
    ) -> Gradients:
        missing = (name for name in ("query", "key", "value") if getattr(carry, name) is None)
        carry = carry._replace(
            **{name: jnp.zeros(getattr(tile, name).shape, jnp.float32) for name in missing}
        )
        return self._by_platform(_backward_over, tile, rules, cotangent, carry)

    def _by_platform(self, run: Callable[..., Tree], tile: Tile, rules: Rules, *rest: Any) -> Tree:
        small, large = self._small_blocks(tile, rules), self._large_blocks(tile)
        if self.skips is not None or (small.is_one_block and large.is_one_block):
            return run(small if self.skips else large, tile, rules, *rest)
        axes = compat.varying_axes((tile, rest))

        def on(grid: _Grid) -> Callable[..., Tree]:
            return lambda tile, *rest: compat.vary(run(grid, tile, rules, *rest), axes)

        on_gpu = on(large)
        return lax.platform_dependent(tile, *rest, default=on(small), cuda=on_gpu, rocm=on_gpu)

    def _small_blocks(self, tile: Tile, rules: Rules) -> "_Grid":
        masked = blocks.is_masked(tile.queries, tile.keys, rules)

        def block_size(tokens: int) -> int:
            if tokens <= self.smallest_block:
                return tokens
            if not masked:
                return _even_share(tokens, self.largest_block)
            # Enough blocks to skip some, and an even count, to part a zigzag shard's halves.
            target = min(self.largest_block, max(self.smallest_block, tokens // 4))
            return math.ceil(tokens / (2 * math.ceil(tokens / (2 * target))))

        tokens = tile.query.shape[1], tile.key.shape[1]
        return _Grid(tokens, (block_size(tokens[0]), block_size(tokens[1])), skips=True)

    def _large_blocks(self, tile: Tile) -> "_Grid":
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
        return _Grid((queries, keys), (rows, columns), skips=False)


def _even_share(tokens: int, most: int) -> int:
    return math.ceil(tokens / math.ceil(tokens / most))


def _forward_over(grid: "_Grid", tile: Tile, rules: Rules, carry: Partial | None) -> Partial:
    if grid.is_one_block:
        return merge(carry, xla_block.forward(tile, rules, masked=True))
    padded = grid.pad_tile(tile)

    def visit(total: Partial, at: tuple[Array, Array], masked: bool) -> Partial:
        block = xla_block.forward(grid.read(padded, at), rules, masked)
        return grid.write(total, merge(grid.read(total, at), block), at)

    batch, queries, heads, _ = tile.query.shape
    carry = carry or Partial(
        jnp.zeros((batch, queries, heads, tile.value.shape[3]), jnp.float32),
        jnp.full((batch, heads, queries), -jnp.inf, jnp.float32),
    )
    return grid.sweep(padded, rules, visit, carry)


def _backward_over(
    grid: "_Grid", tile: Tile, rules: Rules, cotangent: Cotangent, carry: Gradients
) -> Gradients:
    if grid.is_one_block:
        return xla_block.backward(tile, rules, cotangent, carry, masked=True)
    padded, cotangent = grid.pad_tile(tile), grid.pad(cotangent)

    def visit(total: Gradients, at: tuple[Array, Array], masked: bool) -> Gradients:
        block, sums = grid.read(padded, at), grid.read(total, at)
        sums = xla_block.backward(block, rules, grid.read(cotangent, at), sums, masked)
        return grid.write(total, sums, at)

    return grid.sweep(padded, rules, visit, carry)


@dataclass(frozen=True)
class _Grid:
    """A tile's blocks. Pairs are (queries, keys)."""

    tokens: tuple[int, int]
    block: tuple[int, int]
    skips: bool

    @property
    def is_one_block(self) -> bool:
        return self.tokens == self.block

    def sweep(self, tile: Tile, rules: Rules, visit: Callable[..., Tree], total: Tree) -> Tree:
        """If it skips, visits only the blocks that hold work, and masks only those that are cut."""
        some, every = blocks.classify(tile.queries, tile.keys, rules, *self.block)
        some, every = some.any(0), every.all(0)
        columns = some.shape[1]
        total = compat.vary(self.pad(total), compat.varying_axes((tile, total)))

        def loop(total: Tree, chosen: Array | None, masked: bool) -> Tree:
            order = None if chosen is None else jnp.flatnonzero(chosen, size=some.size)

            def body(i: Array, total: Tree) -> Tree:
                return visit(total, jnp.divmod(i if order is None else order[i], columns), masked)

            return lax.fori_loop(0, some.size if chosen is None else chosen.sum(), body, total)

        if not blocks.is_masked(tile.queries, tile.keys, rules):
            total = loop(total, None, masked=tile.mask is not None)
        elif not self.skips:
            total = loop(total, None, masked=True)
        elif tile.mask is not None:
            total = loop(total, some, masked=True)
        else:
            total = loop(loop(total, every, masked=False), some & ~every, masked=True)
        return self._map(
            lambda x, axis, side: lax.slice_in_dim(x, 0, self.tokens[side], 1, axis), total
        )

    def pad_tile(self, tile: Tile) -> Tile:
        def marked(tokens: Tokens, side: int) -> Tokens:
            if tokens.valid is not None or self.tokens[side] % self.block[side] == 0:
                return tokens
            return tokens._replace(valid=jnp.ones((1, self.tokens[side]), bool))

        return self.pad(tile._replace(queries=marked(tile.queries, 0), keys=marked(tile.keys, 1)))

    def pad(self, tree: Tree) -> Tree:
        def extend(x: Array, axis: int, side: int) -> Array:
            widths = [(0, 0)] * x.ndim
            widths[axis] = (0, -self.tokens[side] % self.block[side])
            return jnp.pad(x, widths) if widths[axis][1] else x

        return self._map(extend, tree)

    def read(self, tree: Tree, at: tuple[Array, Array]) -> Tree:
        def cut(x: Array, axis: int, side: int) -> Array:
            return lax.dynamic_slice_in_dim(x, at[side] * self.block[side], self.block[side], axis)

        return self._map(cut, tree)

    def write(self, tree: Any, block: Any, at: tuple[Array, Array]) -> Any:
        def update(x: Array, new: Array, *axes: int | None) -> Array:
            start: list[Array] = [jnp.zeros_like(at[0])] * x.ndim
            for side, axis in enumerate(axes):
                if axis is not None and x.shape[axis] > 1:
                    start[axis] = at[side] * self.block[side]
            return lax.dynamic_update_slice(x, new, start)

        fields = zip(tree, block, *_AXES[type(tree)], strict=True)
        return type(tree)(*(None if field[0] is None else update(*field) for field in fields))

    @staticmethod
    def _map(change: Callable[[Array, int, int], Array], tree: Any) -> Any:
        """Changes each array along its token axes, except those along which it broadcasts."""

        def walk(x: Any, axis: Any, side: int) -> Any:
            if isinstance(x, tuple):
                return type(x)(*(walk(*pair, side) for pair in zip(x, axis, strict=True)))
            return x if x is None or axis is None or x.shape[axis] == 1 else change(x, axis, side)

        for side, axes in enumerate(_AXES[type(tree)]):
            tree = walk(tree, axes, side)
        return tree
