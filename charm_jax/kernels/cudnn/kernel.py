"""The ``cudnn`` tile kernel. cuDNN's masks are fixed at compile time, so a causal tile becomes a
branch for each device's token positions, and each branch covers the visible pairs with a few
calls."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from charm_jax import masks
from charm_jax._base import compat
from charm_jax._base.compat import cudnn
from charm_jax.kernels import xla_block
from charm_jax.kernels.cudnn import patches
from charm_jax.kernels.cudnn.patches import Cover, Patch, Run
from charm_jax.kernels.interface import (
    NO_GRADIENTS,
    Cotangent,
    Gradients,
    KernelConfig,
    Partial,
    Refusal,
    TileArrays,
    empty_partial,
    merge,
    per_token,
)
from charm_jax.masks.static_mask import static_masks

LARGEST_HEAD = 128  # What every GPU and every version of cuDNN takes in both passes.


@dataclass(frozen=True)
class CudnnKernel:
    """``library`` has the ``forward`` and ``backward`` of `compat.cudnn`."""

    library: Any = cudnn

    def refusal(self, tile: TileArrays, config: KernelConfig) -> Refusal | None:
        size, value_size = tile.key.shape[-1], tile.value.shape[-1]
        if tile.query.dtype not in (jnp.bfloat16, jnp.float16):
            return Refusal(f"it takes bfloat16 or float16, not {tile.query.dtype}")
        if size != value_size or size % 8 or size > LARGEST_HEAD:
            return Refusal(
                f"it takes one head size, a multiple of 8 up to {LARGEST_HEAD}, not {size} for keys"
                f" and {value_size} for values"
            )
        window, _ = static_masks(config.mask, 0)
        asked = {
            "bias": tile.bias is not None or config.bias is not None,
            "segment_ids": config.mask.separates_documents,
            "lengths, nor a length that has to be padded": config.mask.validity,
            "local_window_size": window.left is not None or window.right not in (None, 0),
            "mask": tile.mask is not None
            or (config.mask.hides and config.mask != masks.causal().rule),
            "logits_soft_cap": config.soft_cap is not None,
            "alibi_slopes": tile.slopes is not None,
            "dropout": config.dropout_rate,
            "traced scale": tile.scales is not None,
            f"causal mask with {config.why_not_static}": config.mask.hides
            and config.why_not_static,
        }
        return next(
            (Refusal(f"it takes no {name}") for name, given in asked.items() if given), None
        )

    def forward(
        self,
        tile: TileArrays,
        config: KernelConfig,
        carry: Partial | None,
        arrival: Partial | None = None,
        last: bool = False,
    ) -> Partial:
        earlier = [partial for partial in (carry, arrival) if partial is not None]
        return self._for_each_device(_forward, last, tile, config, earlier)

    def backward(
        self,
        tile: TileArrays,
        config: KernelConfig,
        cotangent: Cotangent,
        carry: Gradients,
        arrival: Gradients = NO_GRADIENTS,
        last: frozenset[str] = frozenset(),
    ) -> Gradients:
        return self._for_each_device(_backward, last, tile, config, cotangent, [carry, arrival])

    def _for_each_device(
        self,
        run: Callable[..., Any],
        last: object,
        tile: TileArrays,
        config: KernelConfig,
        *rest: object,
    ) -> Any:
        if reason := self.refusal(tile, config):
            raise ValueError(f'the cudnn kernel can\'t serve this: {reason}; use the "xla" kernel')
        covers = [patches.whole(tile.query.shape[1], tile.key.shape[1])]
        if config.mask.hides:
            assert config.static_positions is not None, (
                "the executor lists a causal tile's positions"
            )
            causal, _ = static_masks(config.mask, 0)
            covers = [patches.cover(*sides, causal) for sides in config.static_positions()]
        distinct = list(dict.fromkeys(covers))
        calls = _Calls(self.library, config.scale, config.residual_has_gradient)
        axes = compat.varying_axes((tile, rest))

        def branch(cover: Cover) -> Callable[..., Any]:
            return lambda *arrays: compat.vary(run(calls, cover, last, *arrays), axes)

        if len(distinct) == 1:
            return branch(distinct[0])(tile, *rest)
        index = jnp.asarray(np.array([distinct.index(x) for x in covers], np.int32))[
            tile.device_index
        ]
        return lax.switch(index, [*map(branch, distinct)], tile, *rest)


@dataclass(frozen=True)
class _Calls:
    """Both passes of one patch. cuDNN refuses a single key against a single query."""

    library: Any
    scale: float
    residual_has_gradient: bool

    def forward(self, tile: TileArrays, causal: bool) -> Partial:
        if tile.key.shape[1] == 1:
            return xla_block.forward(tile, KernelConfig(self.scale), masked=False)
        return Partial(*self.library.forward(*tile[:3], self.scale, causal))

    def backward(self, tile: TileArrays, cotangent: Cotangent, causal: bool) -> list[Any]:
        if tile.key.shape[1] == 1:
            zeros = Gradients(*(jnp.zeros_like(x, jnp.float32) for x in tile[:3]))
            return list(
                xla_block.backward(tile, KernelConfig(self.scale), cotangent, zeros, False)[:3]
            )

        def call(value: Array, d_out: Array, delta: Array) -> tuple[list[Array], Array]:
            out, missed = _output_with(d_out, per_token(delta))
            found = self.library.backward(
                tile.query, tile.key, value, cotangent.lse, out, d_out, self.scale, causal
            )
            return [x.astype(jnp.float32) for x in found], missed[..., 0].swapaxes(1, 2)

        found, missed = call(tile.value, cotangent.out, cotangent.delta)
        if (
            self.residual_has_gradient
        ):  # Where dO is zero, no output carries the residual's gradient.
            more, _ = call(jnp.zeros_like(tile.value), jnp.ones_like(cotangent.out), missed)
            found = [found[0] + more[0], found[1] + more[1], found[2]]
        return found


def _output_with(d_out: Array, delta: Array) -> tuple[Array, Array]:
    """cuDNN takes an output, and computes delta from it. Ours stays at its queries' home, but the
    multiple of dO that has the same delta does as well. Also gives what that misses of delta."""
    wide = d_out.astype(jnp.float32)
    peak = jnp.abs(wide).max(-1, keepdims=True)
    direction = wide / jnp.where(peak == 0, 1.0, peak)
    length = peak * jnp.square(direction).sum(-1, keepdims=True)
    largest = float(jnp.finfo(d_out.dtype).max)
    factor = jnp.clip(delta / jnp.where(peak == 0, 1.0, length), -largest, largest)
    out = lax.optimization_barrier((factor * direction).astype(d_out.dtype))  # So it stays rounded.
    return out, delta - (out.astype(jnp.float32) * wide).sum(-1, keepdims=True)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _forward(
    calls: _Calls, cover: Cover, last: bool, tile: TileArrays, earlier: list[Partial]
) -> Partial:
    tile, bands = _in_order(tile, cover), []
    for rows, seen in cover.bands:
        parts = [calls.forward(_part(tile, rows, patch), patch.causal) for patch in seen]
        nothing = empty_partial(_take(tile.query, [rows]), tile.value, biased=False)
        bands.append(functools.reduce(merge, parts, None) or nothing)
    joined = jax.tree.map(lambda *xs: jnp.concatenate(xs, _token_axis(xs[0])), *bands)
    found = functools.reduce(merge, earlier, _take(joined, _inverse(cover.query_order)))
    return found._replace(out=found.out.astype(tile.query.dtype)) if last else found


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _backward(
    calls: _Calls,
    cover: Cover,
    last: frozenset[str],
    tile: TileArrays,
    cotangent: Cotangent,
    earlier: list[Gradients],
) -> Gradients:
    tile, cotangent = _in_order(tile, cover), _take(cotangent, cover.query_order)
    sums = [jnp.zeros(x.shape, jnp.float32) for x in tile[:3]]
    for rows, seen in cover.bands:
        for patch in seen:
            found = calls.backward(_part(tile, rows, patch), _take(cotangent, [rows]), patch.causal)
            for i, (start, stop) in enumerate((rows, patch.keys, patch.keys)):
                widths = (0, 0), (start, sums[i].shape[1] - stop), (0, 0), (0, 0)
                sums[i] += jnp.pad(found[i], widths)
    results: dict[str, Any] = {}
    orders = cover.query_order, cover.key_order, cover.key_order
    for name, total, order in zip(("query", "key", "value"), sums, orders, strict=True):
        addends = (x for each in earlier if (x := getattr(each, name)) is not None)
        total = sum((x.astype(jnp.float32) for x in addends), _take(total, _inverse(order)))
        results[name] = total.astype(tile.query.dtype) if name in last else total
    return Gradients(**results)


def _in_order(tile: TileArrays, cover: Cover) -> TileArrays:
    key, value = _take(tile[1:3], cover.key_order)
    return tile._replace(query=_take(tile.query, cover.query_order), key=key, value=value)


def _part(tile: TileArrays, rows: Run, patch: Patch) -> TileArrays:
    return _in_order(tile, Cover((rows,), (patch.keys,), ()))


def _token_axis(x: Array) -> int:
    return 2 if x.ndim == 3 else 1


def _take(tree: Any, runs: Sequence[Run]) -> Any:
    def take(x: Array) -> Array:
        axis = _token_axis(x)
        return jnp.concatenate([lax.slice_in_dim(x, *run, axis=axis) for run in runs], axis)

    return jax.tree.map(take, tree)


def _inverse(order: Sequence[Run]) -> list[Run]:
    places = pairwise([0, *accumulate(stop - start for start, stop in order)])
    return [place for _, place in sorted(zip(order, places, strict=True))]
