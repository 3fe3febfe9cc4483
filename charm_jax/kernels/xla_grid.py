"""Cuts a tile into blocks, and loops over them."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from charm_jax._base import compat
from charm_jax.kernels import blocks
from charm_jax.kernels.interface import (
    Cotangent,
    Gradients,
    KernelConfig,
    Partial,
    TileArrays,
    Tokens,
)

Tree = TypeVar("Tree")

# Which axis of each array counts queries, and which counts keys.
_QUERY_AXES = TileArrays(1, None, None, Tokens(1, 1, 1, 2), None, None, 2, 2)  # type: ignore[arg-type]
_KEY_AXES = TileArrays(None, 1, 1, None, Tokens(1, 1, 1, 0), None, 3, 3)  # type: ignore[arg-type]
_AXES: dict[type, tuple[Any, Any]] = {
    TileArrays: (_QUERY_AXES, _KEY_AXES),
    Partial: ((1, 2, 2), (None,) * 3),
    Cotangent: ((1, 2, 2, 2), (None,) * 4),
    Gradients: ((1, None, None, 2, None, None), (None, 1, 1, 3, None, None)),
}


def _order(some: Array, every: Array) -> Array:
    """One sort lists the full blocks and then the cut ones, by number modulo the size."""
    kinds = jnp.where(some, 1 - every, 2).astype(np.uint32).ravel()
    numbers = np.arange(kinds.size, dtype=np.uint32)
    return lax.sort(kinds * np.uint32(kinds.size) + numbers, is_stable=False)


@dataclass(frozen=True)
class BlockGrid:
    """A tile's blocks. Pairs are (queries, keys)."""

    tokens: tuple[int, int]
    block: tuple[int, int]
    skips: bool
    part: tuple[int, int] | None = None  # A block that is not full is visited in such parts.
    # Without `skips`: the numbers of the blocks to visit, if not all. See `xla_gpu_loop.Loop`.
    visited: Array | None = None

    @property
    def is_one_block(self) -> bool:
        return self.tokens == self.block

    def sweep(
        self, tile: TileArrays, config: KernelConfig, visit: Callable[..., Tree], total: Tree
    ) -> Tree:
        """If it skips, visits only the blocks that hold work, and masks only those that are cut."""
        total = compat.vary(self.pad(total), compat.varying_axes((tile, total)))
        limited = blocks.is_masked(tile, config)
        if limited and self.skips:
            grid, (some, every) = self, self._kinds(tile, config)
            if self.part is not None and self.part != self.block:
                done = some & every
                total = self._loop(visit, total, 0, done.sum(), _order(done, done), masked=False)
                grid = replace(self, block=self.part)
                for axis, (block, part) in enumerate(zip(self.block, self.part, strict=True)):
                    done = done.repeat(block // part, axis)
                some, every = grid._kinds(tile, config)
                some &= ~done
            order = _order(some, every)
            full: Array | int = 0
            if tile.mask is None:
                full = (some & every).sum()
                total = grid._loop(visit, total, 0, full, order, masked=False)
            total = grid._loop(visit, total, full, some.sum(), order, masked=True)
        else:
            masked = limited or tile.mask is not None
            turns = math.prod(self._counts) if self.visited is None else len(self.visited)
            total = self._loop(visit, total, 0, turns, self.visited, masked)
        return self._map(
            lambda x, axis, side: lax.slice_in_dim(x, 0, self.tokens[side], 1, axis), total
        )

    @property
    def _counts(self) -> list[int]:
        return [-(-tokens // size) for tokens, size in zip(self.tokens, self.block, strict=True)]

    def _kinds(self, tile: TileArrays, config: KernelConfig) -> tuple[Array, Array]:
        some, every = blocks.classify(tile, config, self.block)
        return jnp.any(some, (0, 1)), jnp.all(every, (0, 1))

    def _loop(
        self,
        visit: Callable[..., Tree],
        total: Tree,
        start: Array | int,
        stop: Array | int,
        order: Array | None,
        masked: bool,
    ) -> Tree:
        # Unsigned, which spares XLA the corrections of negative numbers.
        rows, columns = map(np.uint32, self._counts)

        def body(i: Array, total: Tree) -> Tree:
            number = i.astype(np.uint32) if order is None else order[i.astype(np.uint32)]
            at = lax.div(number, columns) % rows, lax.rem(number, columns)
            return visit(self, total, at, masked)

        return lax.fori_loop(start, stop, body, total)

    def pad_tile(self, tile: TileArrays) -> TileArrays:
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
            if axes == (None, None):
                return new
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
            if not isinstance(axis, int):
                return type(x)(*map(walk, x, axis, [side] * len(x))) if axis else x
            return jax.tree.map(lambda y: y if y.shape[axis] == 1 else change(y, axis, side), x)

        for side, axes in enumerate(_AXES[type(tree)]):
            tree = walk(tree, axes, side)
        return tree
