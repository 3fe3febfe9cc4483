"""The ``pallas`` tile kernel: what it serves, and the way from a tile to its GPU kernels."""

import functools
import importlib
import math
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp

from charm_jax.compat import JAX_VERSION
from charm_jax.kernels.interface import Cotangent, Gradients, Partial, Rules, Tile
from charm_jax.kernels.pallas import operands
from charm_jax.kernels.pallas.tuning import ARCHITECTURES, HEAD_SIZES, Tuning, check, with_room


@dataclass(frozen=True)
class PallasKernel:
    """Flash attention for NVIDIA GPUs. The ``"ampere"`` architecture covers Ada too.

    ``interpret`` runs it in Pallas's GPU interpreter, on any backend; a race there is an error.
    ``tuning`` overrides the table of block sizes.
    """

    interpret: bool = False
    tuning: Tuning | None = None
    architecture: str = "hopper"

    def __post_init__(self) -> None:
        if self.architecture not in ARCHITECTURES:
            choices = " or ".join(map(repr, ARCHITECTURES))
            raise ValueError(f"unknown architecture {self.architecture!r}; use {choices}")
        if self.tuning is not None:
            check(self.tuning, self.architecture)

    def refusal(self, tile: Tile, rules: Rules) -> str | None:
        if self.architecture == "ampere" and JAX_VERSION < (0, 12, 1):
            return f"on Ampere and Ada it needs jax 0.12.1 or later, not {jax.__version__}"
        if self.interpret and JAX_VERSION < (0, 12, 1):
            return f"interpreting it needs jax 0.12.1 or later, not {jax.__version__}"
        dtypes = sorted({x.dtype.name for x in (tile.query, tile.key, tile.value)})
        if dtypes not in (["bfloat16"], ["float16"]):
            return f"it takes bfloat16 or float16 throughout, not {' and '.join(dtypes)}"
        if _head_size(tile) > HEAD_SIZES[-1]:
            return f"it takes head sizes up to {HEAD_SIZES[-1]}, not {_head_size(tile)}"
        if tile.bias is not None:
            return "it takes no dense bias"
        if tile.mask is not None:
            return "it takes no dense mask"
        if 0 in (*tile.query.shape, *tile.value.shape):
            return f"it takes no empty arrays, as of {tile.query.shape} and {tile.value.shape}"
        return None

    def forward(self, tile: Tile, rules: Rules, carry: Partial | None) -> Partial:
        return _forward(tile, carry, rules, self._tuned(tile, rules))

    def backward(
        self, tile: Tile, rules: Rules, cotangent: Cotangent, carry: Gradients
    ) -> Gradients:
        if carry.bias is not None or carry.slopes is not None:
            raise ValueError(
                "the pallas kernel has no gradient for a bias or for ALiBi's slopes;"
                ' use the "xla" kernel'
            )
        return _backward(tile, cotangent, carry, rules, self._tuned(tile, rules))

    def _tuned(self, tile: Tile, rules: Rules) -> "PallasKernel":
        if reason := self.refusal(tile, rules):
            raise ValueError(f'the pallas kernel can\'t serve this: {reason}; use the "xla" kernel')
        extras = (rules.soft_cap is not None) + (tile.slopes is not None) + (rules.dropout_rate > 0)
        tuning = self.tuning or with_room(_head_size(tile), extras, self.architecture)
        return replace(self, tuning=tuning)


def _head_size(tile: Tile) -> int:
    return max(tile.key.shape[-1], tile.value.shape[-1])


def _kernels(architecture: str) -> Any:
    """Mosaic GPU is imported on first use: it is slow to import, and some jaxlibs lack it."""
    return importlib.import_module(f"charm_jax.kernels.pallas.{architecture}")


@functools.partial(jax.jit, static_argnames=("rules", "kernel"))
def _forward(tile: Tile, carry: Partial | None, rules: Rules, kernel: PallasKernel) -> Partial:
    from charm_jax.kernels.pallas.forward import forward

    assert kernel.tuning is not None
    blocks = kernel.tuning.forward
    padded = operands.pad_tile(operands.confine_forward(tile), blocks.rows, blocks.columns)
    if carry is not None:
        carry = Partial(
            operands.pad_matrix(carry.out.astype(jnp.float32), blocks.rows),
            operands.pad_vector(carry.lse, blocks.rows),
        )
    out, lse = forward(
        _kernels(kernel.architecture).Forward, padded, rules, carry, blocks, kernel.interpret
    )
    batch, length, heads, _ = tile.query.shape
    return Partial(
        operands.unpad(out, (batch, length, heads, tile.value.shape[-1])),
        operands.unpad(lse, (batch, heads, length)),
    )


@functools.partial(jax.jit, static_argnames=("rules", "kernel"))
def _backward(
    tile: Tile,
    cotangent: Cotangent,
    carry: Gradients,
    rules: Rules,
    kernel: PallasKernel,
) -> Gradients:
    from charm_jax.kernels.pallas.backward import backward

    tuning = kernel.tuning
    assert tuning is not None
    query_block = math.lcm(tuning.query_gradient.rows, tuning.key_gradient.columns)
    key_block = math.lcm(tuning.query_gradient.columns, tuning.key_gradient.rows)
    confined, cotangent = operands.confine_backward(tile, cotangent)
    sums = [
        None if x is None else operands.pad_matrix(x.astype(jnp.float32), block)
        for x, block in zip(carry[:3], (query_block, key_block, key_block), strict=True)
    ]
    gradients: Any = backward(
        _kernels(kernel.architecture).Backward,
        operands.pad_tile(confined, query_block, key_block),
        rules,
        operands.pad_cotangent(cotangent, query_block),
        Gradients(*sums),
        tuning,
        kernel.interpret,
    )
    pairs = zip(gradients[:3], (tile.query, tile.key, tile.value), strict=True)
    return Gradients(*(operands.unpad(gradient, x.shape) for gradient, x in pairs))
