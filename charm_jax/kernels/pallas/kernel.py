"""The ``pallas`` tile kernel: what it serves, and the way from a tile to its GPU kernels."""

import functools
import importlib
import math
from dataclasses import dataclass, replace
from types import ModuleType
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp

from charm_jax._base import compat
from charm_jax.kernels.interface import (
    NO_GRADIENTS,
    Cotangent,
    Gradients,
    KernelConfig,
    Partial,
    Refusal,
    TileArrays,
    merge,
)
from charm_jax.kernels.pallas import mask, operands
from charm_jax.kernels.pallas.tuning import (
    ARCHITECTURES,
    WIDEST_WHOLE,
    Tuning,
    check,
    default,
    suits_fused_backward,
    widest_head,
    within_table_blocks,
    without_spills,
)

if TYPE_CHECKING:
    from charm_jax.kernels.pallas.backward import GradientKernel


MOST_DECODED_QUERIES = 64
WIDEST_MERGED = 192  # Two partials of wider heads don't fit the registers.


@dataclass(frozen=True)
class PallasKernel:
    """Flash attention for NVIDIA GPUs. The ``"blackwell"`` architecture needs tcgen05, and
    ``"ampere"`` runs on every later GPU too.

    ``interpret`` runs it in Pallas's GPU interpreter, on any backend; a race there is an error.
    ``tuning`` overrides the table of block sizes. ``deterministic`` gives gradients the same bits
    on every run, by a slower backward pass that computes dQ apart.
    """

    interpret: bool = False
    tuning: Tuning | None = None
    architecture: str = "hopper"
    deterministic: bool = False

    def __post_init__(self) -> None:
        if self.architecture not in ARCHITECTURES:
            choices = " or ".join(map(repr, ARCHITECTURES))
            raise ValueError(f"unknown architecture {self.architecture!r}; use {choices}")
        if self.interpret and self.architecture == "blackwell":
            raise ValueError(
                'the blackwell kernels can\'t be interpreted; use "hopper" or "ampere"'
            )
        if self.tuning is not None:
            check(self.tuning, self.architecture)

    def refusal(self, tile: TileArrays, config: KernelConfig) -> Refusal | None:
        if (self.architecture == "ampere" or self.interpret) and not compat.HAS_MMA_KERNELS:
            case = "on Ampere, Ada and RTX 50" if self.architecture == "ampere" else "interpreting"
            reason = f"{case} it needs jax 0.12.1 or later, not {jax.__version__}"
            return Refusal(reason, "upgrade jax")
        dtypes = sorted({x.dtype.name for x in (tile.query, tile.key, tile.value)})
        if dtypes not in (["bfloat16"], ["float16"]):
            return Refusal(
                f"it takes bfloat16 or float16 throughout, not {' and '.join(dtypes)}",
                "cast query, key and value to bfloat16 or float16",
            )
        widest = WIDEST_WHOLE if self.interpret else widest_head(self.architecture)
        if _head_size(tile) > widest:
            case = "interpreting " if self.interpret else "on this GPU " * (widest == WIDEST_WHOLE)
            reason = f"{case}it takes head sizes up to {widest}, not {_head_size(tile)}"
            others_serve = not self.interpret and _head_size(tile) <= widest_head("hopper")
            return Refusal(reason, "run on a Hopper or Blackwell GPU" if others_serve else None)
        if tile.bias is not None or config.bias is not None:
            return Refusal(
                f"it takes no {'bias from a function' if tile.bias is None else 'dense bias'}",
                "give ALiBi as alibi_slopes, and a bias that only hides keys as a mask of"
                " charm_jax.masks",
            )
        if tile.mask is not None and tile.mask.shape[1:3] != (1, 1):
            return Refusal(
                "it takes no dense mask, other than one of keys, [batch, 1, 1, keys]",
                "say what it hides with charm_jax.masks (block_sparse takes a table of blocks),"
                " is_causal, local_window_size, segment_ids or key_value_seq_lengths",
            )
        if unsupported := mask.why_unsupported(config.mask):
            return Refusal(
                unsupported,
                "compute what depends on one token apart, and join the two with comparisons and"
                " 32-bit integer arithmetic",
            )
        if 0 in (*tile.query.shape, *tile.value.shape):
            shapes = f"{tile.query.shape} and {tile.value.shape}"
            return Refusal(f"it takes no empty arrays, as of {shapes}")
        return None

    def forward(
        self,
        tile: TileArrays,
        config: KernelConfig,
        carry: Partial | None,
        arrival: Partial | None = None,
        last: bool = False,
    ) -> Partial:
        earlier = [partial for partial in (carry, arrival) if partial is not None]
        return _forward(tile, earlier, config, last, self._tuned(tile, config))

    def backward(
        self,
        tile: TileArrays,
        config: KernelConfig,
        cotangent: Cotangent,
        carry: Gradients,
        arrival: Gradients = NO_GRADIENTS,
        last: frozenset[str] = frozenset(),
    ) -> Gradients:
        if carry.bias is not None or carry.slopes is not None:
            raise ValueError(
                "the pallas kernel has no gradient for a bias or for ALiBi's slopes;"
                ' use the "xla" kernel'
            )
        kernel = self._tuned(tile, config)
        if not _fuses(kernel, tile):
            return _backward(tile, cotangent, [carry, arrival], config, last, kernel)
        # That kernel only ever adds to dQ. Seeing to the rest here leaves fewer forms to compile.
        start = operands.fresh_zeros(tile) if carry.query is None else carry.query
        carry = carry._replace(query=start if arrival.query is None else start + arrival.query)
        earlier = [carry, arrival._replace(query=None)]
        sums = _backward(tile, cotangent, earlier, config, last - {"query"}, kernel)
        assert sums.query is not None
        return sums._replace(query=sums.query.astype(tile.query.dtype)) if "query" in last else sums

    def _tuned(self, tile: TileArrays, config: KernelConfig) -> "PallasKernel":
        if reason := PallasKernel.refusal(self, tile, config):
            raise ValueError(f'the pallas kernel can\'t serve this: {reason}; use the "xla" kernel')
        if self.tuning is not None:
            return self
        tuning = without_spills(
            _head_size(tile),
            self.architecture,
            soft_cap=config.soft_cap is not None,
            alibi=tile.slopes is not None,
            dropout=config.dropout_rate > 0,
        )
        table_blocks = [x.detail.block_size[0] for x in config.mask.lookups]
        return replace(self, tuning=within_table_blocks(tuning, table_blocks))


@dataclass(frozen=True)
class DecodingKernel(PallasKernel):
    """For a few queries against many keys. Whatever the slots that no query sees hold, it reaches
    no result, and whole blocks of them are not read."""

    def refusal(self, tile: TileArrays, config: KernelConfig) -> Refusal | None:
        if self.architecture == "blackwell" and not _is_wide(tile):
            return Refusal(
                f'Blackwell decodes heads of up to {WIDEST_WHOLE} with architecture="ampere"'
            )
        queries, keys = tile.query.shape[1], tile.key.shape[1]
        if queries > min(MOST_DECODED_QUERIES, keys // 2):
            most = MOST_DECODED_QUERIES
            return Refusal(f"it takes up to {most} queries, against twice as many keys")
        return PallasKernel.refusal(self, tile, config)

    def forward(
        self,
        tile: TileArrays,
        config: KernelConfig,
        carry: Partial | None,
        arrival: Partial | None = None,
        last: bool = False,
    ) -> Partial:
        earlier = [partial for partial in (carry, arrival) if partial is not None]
        return _decode(tile, earlier, config, last, self._tuned(tile, config))

    def backward(
        self,
        tile: TileArrays,
        config: KernelConfig,
        cotangent: Cotangent,
        carry: Gradients,
        arrival: Gradients = NO_GRADIENTS,
        last: frozenset[str] = frozenset(),
    ) -> Gradients:
        tile = operands.without_invalid(operands.with_unseen_keys_invalid(tile, config))
        tile = tile._replace(query=operands.cleared(tile.query, tile.queries))
        cotangent = cotangent._replace(out=operands.cleared(cotangent.out, tile.queries))
        return super().backward(tile, config, cotangent, carry, arrival, last)


def _head_size(tile: TileArrays) -> int:
    return max(tile.key.shape[-1], tile.value.shape[-1])


def _is_wide(tile: TileArrays) -> bool:
    return _head_size(tile) > WIDEST_WHOLE


def _kernels(architecture: str) -> ModuleType:
    """Mosaic GPU is imported on first use: it is slow to import, and some jaxlibs lack it."""
    return importlib.import_module(f"charm_jax.kernels.pallas.{architecture}")


@functools.partial(jax.jit, static_argnames=("config", "last", "kernel"))
def _forward(
    tile: TileArrays, earlier: list[Partial], config: KernelConfig, last: bool, kernel: PallasKernel
) -> Partial:
    from charm_jax.kernels.pallas.forward import forward

    assert kernel.tuning is not None
    blocks, kernels = kernel.tuning.forward, _kernels(kernel.architecture)
    if len(earlier) > 1 and tile.value.shape[-1] > WIDEST_MERGED:
        earlier = [merge(*earlier)]
    confined = operands.confine_forward(operands.without_mask(tile), config)
    padded = operands.pad_tile(confined, blocks.rows, blocks.columns)
    out, lse, _ = forward(
        kernels.WideForward if _is_wide(tile) else kernels.Forward,
        operands.with_known_positions(padded, config),
        config,
        [operands.pad_partial(partial, blocks.rows) for partial in earlier],
        tile.query.dtype if last else jnp.float32,
        blocks,
        kernel.interpret,
    )
    batch, length, heads, _ = tile.query.shape
    return Partial(
        operands.unpad(out, (batch, length, heads, tile.value.shape[-1])),
        operands.unpad(lse, (batch, heads, length)),
    )


@functools.partial(jax.jit, static_argnames=("config", "last", "kernel"))
def _decode(
    tile: TileArrays, earlier: list[Partial], config: KernelConfig, last: bool, kernel: PallasKernel
) -> Partial:
    from charm_jax.kernels.pallas.decoding import decode

    assert kernel.tuning is not None
    table, kernels = default(_head_size(tile), kernel.architecture), _kernels(kernel.architecture)
    blocks = kernel.tuning.decoding or table.decoding or kernel.tuning.forward
    kernel_type = kernels.WideDecoding if _is_wide(tile) else kernels.Decoding
    out, lse, _ = decode(kernel_type, tile, config, earlier, blocks, kernel.interpret)
    return Partial(out.astype(tile.query.dtype) if last else out, lse)


@functools.partial(jax.jit, static_argnames=("config", "last", "kernel"))
def _backward(
    tile: TileArrays,
    cotangent: Cotangent,
    earlier: list[Gradients],
    config: KernelConfig,
    last: frozenset[str],
    kernel: PallasKernel,
) -> Gradients:
    from charm_jax.kernels.pallas.backward import gradients

    assert kernel.tuning is not None
    launches = _gradient_kernels(kernel, tile)
    query_block, key_block = map(
        math.lcm, *(launch.query_and_key_block for launch in launches), (1, 1)
    )
    block = {"query": query_block, "key": key_block, "value": key_block}
    confined, cotangent = operands.confine_backward(operands.without_mask(tile), config, cotangent)
    padded = operands.with_known_positions(
        operands.pad_tile(confined, query_block, key_block), config
    )
    cotangent = operands.pad_cotangent(cotangent, query_block)
    addends = {
        name: [operands.pad_matrix(x, size) for x in arrays if x is not None]
        for (name, size), arrays in zip(block.items(), zip(*earlier, strict=True), strict=False)
    }
    dtypes = {name: tile.query.dtype if name in last else jnp.float32 for name in block}
    how = kernel.tuning.thread_blocks, kernel.interpret
    return Gradients(
        **{
            name: operands.unpad(x, getattr(tile, name).shape)
            for launch in launches
            for name, x in gradients(
                launch, padded, config, cotangent, addends, dtypes, *how
            ).items()
        }
    )


def _fuses(kernel: PallasKernel, tile: TileArrays) -> bool:
    """Whether one kernel gives all three gradients. The interpreter has no TMA reductions."""
    blocks = None if kernel.tuning is None else kernel.tuning.backward
    wanted = not kernel.deterministic and not kernel.interpret
    problem = tile.key.shape[-1], tile.value.shape[-1], kernel.architecture
    return wanted and blocks is not None and suits_fused_backward(blocks, *problem)


def _gradient_kernels(kernel: PallasKernel, tile: TileArrays) -> list["GradientKernel"]:
    from charm_jax.kernels.pallas.backward import GradientKernel

    kernels, tuning = _kernels(kernel.architecture), kernel.tuning
    assert tuning is not None
    if tuning.backward is not None and _fuses(kernel, tile):
        in_place = kernel.architecture == "blackwell" and tile.key.shape[-1] > 64
        kernel_type = kernels.FusedInPlace if in_place else kernels.Fused
        return [GradientKernel(kernel_type, ("query", "key", "value"), tuning.backward)]
    if _is_wide(tile):  # dV's kernel has the forward's shape: one matrix of rows, and two products.
        blocks = {
            "query": tuning.query_gradient,
            "key": tuning.key_gradient,
            "value": tuning.forward,
        }
        return [GradientKernel(kernels.WideBackward, (name,), x) for name, x in blocks.items()]
    of_keys = [("key", "value")] if tuning.joint else [("key",), ("value",)]
    return [
        GradientKernel(kernels.Backward, ("query",), tuning.query_gradient),
        *(GradientKernel(kernels.Backward, names, tuning.key_gradient) for names in of_keys),
    ]
