"""The ``pallas`` tile kernel: what it serves, and the way from a tile to its GPU kernels."""

import functools
import math
from dataclasses import dataclass

import jax
import jax.numpy as jnp

from charm_jax.compat import JAX_VERSION
from charm_jax.kernels.interface import Cotangent, Gradients, Partial, Rules, Tile
from charm_jax.kernels.pallas import operands
from charm_jax.kernels.pallas.tuning import HEAD_SIZES, Tuning, with_room


@dataclass(frozen=True)
class PallasKernel:
    """Flash attention for Hopper GPUs.

    ``interpret`` runs it in Pallas's GPU interpreter, on any backend; a race there is an error.
    ``tuning`` overrides the table of block sizes.
    """

    interpret: bool = False
    tuning: Tuning | None = None

    def refusal(self, tile: Tile, rules: Rules) -> str | None:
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
        return _forward(tile, carry, rules, self._tuning(tile, rules), self.interpret)

    def backward(
        self, tile: Tile, rules: Rules, cotangent: Cotangent, carry: Gradients
    ) -> Gradients:
        if carry.bias is not None or carry.slopes is not None:
            raise ValueError(
                "the pallas kernel has no gradient for a bias or for ALiBi's slopes;"
                ' use the "xla" kernel'
            )
        return _backward(tile, cotangent, carry, rules, self._tuning(tile, rules), self.interpret)

    def _tuning(self, tile: Tile, rules: Rules) -> Tuning:
        if reason := self.refusal(tile, rules):
            raise ValueError(f'the pallas kernel can\'t serve this: {reason}; use the "xla" kernel')
        extras = (rules.soft_cap is not None) + (tile.slopes is not None) + (rules.dropout_rate > 0)
        return self.tuning or with_room(_head_size(tile), extras)


def _head_size(tile: Tile) -> int:
    return max(tile.key.shape[-1], tile.value.shape[-1])


# Mosaic GPU is imported on first use: it is slow to import, and some platforms' jaxlib lacks it.


@functools.partial(jax.jit, static_argnames=("rules", "tuning", "interpret"))
def _forward(
    tile: Tile, carry: Partial | None, rules: Rules, tuning: Tuning, interpret: bool
) -> Partial:
    from charm_jax.kernels.pallas.forward import forward

    blocks = tuning.forward
    padded = operands.pad_tile(operands.confine_forward(tile), blocks.rows, blocks.columns)
    if carry is not None:
        carry = Partial(
            operands.pad_matrix(carry.out.astype(jnp.float32), blocks.rows),
            operands.pad_vector(carry.lse, blocks.rows),
        )
    out, lse = forward(padded, rules, carry, blocks, interpret)
    batch, length, heads, _ = tile.query.shape
    return Partial(
        operands.unpad(out, (batch, length, heads, tile.value.shape[-1])),
        operands.unpad(lse, (batch, heads, length)),
    )


@functools.partial(jax.jit, static_argnames=("rules", "tuning", "interpret"))
def _backward(
    tile: Tile,
    cotangent: Cotangent,
    carry: Gradients,
    rules: Rules,
    tuning: Tuning,
    interpret: bool,
) -> Gradients:
    from charm_jax.kernels.pallas.backward import backward

    query_block = math.lcm(tuning.query_gradient.rows, tuning.key_gradient.columns)
    key_block = math.lcm(tuning.query_gradient.columns, tuning.key_gradient.rows)
    confined, cotangent = operands.confine_backward(tile, cotangent)
    sums = [
        None if x is None else operands.pad_matrix(x.astype(jnp.float32), block)
        for x, block in zip(carry[:3], (query_block, key_block, key_block), strict=True)
    ]
    gradients = backward(
        operands.pad_tile(confined, query_block, key_block),
        rules,
        operands.pad_cotangent(cotangent, query_block),
        Gradients(*sums),
        tuning,
        interpret,
    )
    pairs = zip(gradients[:3], (tile.query, tile.key, tile.value), strict=True)
    return Gradients(*(operands.unpad(gradient, x.shape) for gradient, x in pairs))
