"""The small operators on a sharded sequence: shifting it, writing to a KV cache, and merging two
attention results. None of them gathers the sequence.

`shift` and `write_cache` take global arrays, or shards where a ``shard_map`` binds ``axis_name``.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array, P, lax
from jax.typing import ArrayLike

from charm_jax import layouts
from charm_jax._base import integers
from charm_jax._base.checks import flag, known_values, whole_number
from charm_jax._base.overlap import AxisName
from charm_jax._base.promotion import standard_promotion, wide
from charm_jax.kernels.interface import finite_base
from charm_jax.layouts import Layout
from charm_jax.layouts.cache import CacheWrite
from charm_jax.layouts.shift import Shift
from charm_jax.sharding import meshes, tokens
from charm_jax.sharding.meshes import AnyMesh
from charm_jax.sharding.tokens import TokenSharding

LONGEST = 2**31 - 1  # Positions are int32.


def shift(
    x: ArrayLike,
    by: int,
    *,
    fill: ArrayLike = 0,
    segment_ids: ArrayLike | None = None,
    layout: Layout = "contiguous",
    axis: int = 1,
    mesh: AnyMesh | None = None,
    axis_name: AxisName | None = None,
) -> Array:
    """Gives each token the value of the one ``by`` positions before it, in the same layout.

    ``shift(tokens, -1)`` gives labels, and ``shift(x, 1)`` a tap of a causal convolution.

    Args:
      x: any array whose ``axis`` counts tokens.
      by: static; a negative number takes from later tokens.
      fill: the scalar for a token whose source lies outside the sequence, or in another segment.
      segment_ids: shaped as ``x`` up to ``axis``, and in its layout.
      mesh: with ``axis_name``, as in `dot_product_attention`.
    """
    x, by = integers.on_device("x", x), whole_number("by", by, least=-LONGEST, most=LONGEST)
    axis = _checked_axis(axis, x)
    sharding = tokens.of_array(x, axis, layout, mesh, axis_name)
    arrays = [x, _checked_fill(fill, x)]
    if segment_ids is not None:
        ids = integers.checked("segment_ids", segment_ids)
        if ids.shape != x.shape[: axis + 1]:
            raise ValueError(
                f"segment_ids have shape {ids.shape}; give integers of shape {x.shape[: axis + 1]}"
            )
        arrays += integers.id_words("segment_ids", ids)[0]
    if x.size == 0:
        return x
    spec = sharding.spec(x, axis)
    specs = (P(*spec), P(), *[P(*spec[: axis + 1])] * (len(arrays) - 2))
    return sharding.run(Shift(by, layout, axis, sharding.names), specs, arrays)


def write_cache(
    cache: ArrayLike,
    update: ArrayLike,
    position: ArrayLike,
    *,
    layer: ArrayLike | None = None,
    layout: Layout = "contiguous",
    axis: int = 1,
    mesh: AnyMesh | None = None,
    axis_name: AxisName | None = None,
    replicated_update: bool | None = None,
) -> Array:
    """The KV cache with the tokens of ``update`` at ``position`` and on. The cache stays put.

    Args:
      cache: ``[B, S, ...]``, in ``layout``.
      update: ``[B, T, ...]``, cast to the cache's dtype. Like queries, several tokens are in
        ``layout`` among themselves.
      position: the natural position of the first, scalar or ``[B]``. It may be traced, and tokens
        outside the cache are then dropped.
      layer: for a cache ``[layers, B, S, ...]``, which of them to write into. It may be traced.
      axis: that of the update's tokens.
      mesh: with ``axis_name``, as in `dot_product_attention`.
      replicated_update: every device has the whole update, as in decoding. By default it is read
        from the arrays' types, which ``check_vma=False`` erases.
    """
    cache, update = integers.on_device("the cache", cache), integers.on_device("the update", update)
    axis, stacked = _checked_axis(axis, update), int(layer is not None)
    _check_fits(cache, update, axis, stacked)
    sharding = tokens.of_array(cache, axis + stacked, layout, mesh, axis_name)
    replicated = _is_update_replicated(sharding, cache, update, axis, replicated_update)
    local = sharding.shards if sharding.mesh is None else 1
    slots, count = (
        cache.shape[axis + stacked] * local,
        update.shape[axis] * (1 if replicated else local),
    )
    if count > 1:
        layouts.check_layout(layout, count, sharding.shards, "the update's length")
    if count > slots:
        raise ValueError(f"the update has {count} tokens and the cache {slots}; use a longer cache")
    start = _checked_index("position", position, slots - count, update.shape[: min(axis, 1)])
    arrays = [cache, update.astype(cache.dtype), start]
    if layer is not None:
        arrays.append(_checked_index("layer", layer, len(cache) - 1))
    if update.size == 0:
        return cache
    spec = sharding.spec(cache, axis + stacked)
    of_update = [
        None if replicated and i == axis else names for i, names in enumerate(spec[stacked:])
    ]
    specs = P(*spec), P(*of_update), P(*of_update[: start.ndim]), P()
    # Only the routes of a sharded update gain from a position that is compiled in.
    known = int(position) if isinstance(position, int | np.integer) and not replicated else None
    return sharding.run(
        CacheWrite(layout, axis, sharding.names, replicated, known), specs[: len(arrays)], arrays
    )


@standard_promotion()
def merge_attention(
    a: tuple[ArrayLike, ArrayLike], b: tuple[ArrayLike, ArrayLike]
) -> tuple[Array, Array]:
    """Attention over the keys of two calls, from what each gave with ``return_residual=True``.

    The calls have the same queries in the same layout, and no key or sink in common.
    """
    (out_a, residual_a), (out_b, residual_b) = _checked_result("a", a), _checked_result("b", b)
    if out_a.shape != out_b.shape:
        raise ValueError(
            f"the outputs have shapes {out_a.shape} and {out_b.shape};"
            " merge results of the same queries"
        )
    dtype = jnp.result_type(out_a, out_b)
    residual_a, residual_b = residual_a.astype(wide(dtype)), residual_b.astype(wide(dtype))
    peak = lax.stop_gradient(jnp.maximum(residual_a, residual_b))
    mass_a, mass_b = (jnp.exp(each - finite_base(peak)) for each in (residual_a, residual_b))
    mass = jnp.where(jnp.isneginf(peak), 1, mass_a + mass_b)
    out = (mass_a / mass)[..., None] * out_a + (mass_b / mass)[..., None] * out_b
    return out.astype(dtype), peak + jnp.log(mass)


def _checked_axis(axis: int, x: Array) -> int:
    if not -x.ndim <= whole_number("axis", axis, least=-LONGEST) < x.ndim:
        raise ValueError(f"axis {axis} is outside shape {x.shape}; name the tokens' axis")
    return int(axis) % x.ndim


def _checked_fill(fill: ArrayLike, x: Array) -> Array:
    given = fill if isinstance(fill, Array) else np.asarray(fill)
    if given.ndim or not (given.dtype == bool or jnp.issubdtype(given.dtype, jnp.number)):
        raise ValueError(f"fill is {given.dtype} of shape {given.shape}; give one number")
    if x.dtype.kind in "biu" and (value := known_values(given)) is not None:
        _check_holds(x.dtype, value, f"fill is {value}", "give another, or cast x")
    return jnp.asarray(given.astype(x.dtype))


def _check_holds(dtype: np.dtype, values: np.ndarray, what: str, fix: str) -> None:
    with np.errstate(invalid="ignore"):
        if (values.astype(dtype) != values).any():
            raise ValueError(f"{what}, which {dtype} can't hold; {fix}")


def _checked_index(name: str, index: ArrayLike, most: int, rows: tuple[int, ...] = ()) -> Array:
    given = integers.checked(name, index)
    if given.shape not in ((), rows):
        raise ValueError(
            f"{name} has shape {given.shape};"
            f" give one integer{f', or {rows[0]} for the batch' if rows else ''}"
        )
    if (values := known_values(given)) is not None and ((values < 0) | (values > most)).any():
        raise ValueError(f"{name} is {values}, which leaves the cache; give 0 to {most}")
    return integers.clipped(given)


def _check_fits(cache: Array, update: Array, axis: int, stacked: int) -> None:
    def others(shape: tuple[int, ...]) -> tuple[int, ...]:
        return shape[:axis] + shape[axis + 1 :]

    if cache.ndim != update.ndim + stacked or others(cache.shape[stacked:]) != others(update.shape):
        raise ValueError(
            f"the cache has shape {cache.shape} and the update {update.shape}; make them differ"
            f" only in the tokens' axis{' and the layers' if stacked else ', or pass layer='}"
        )
    if jnp.issubdtype(update.dtype, jnp.inexact) and not jnp.issubdtype(cache.dtype, jnp.inexact):
        raise ValueError(f"the update is {update.dtype} and the cache {cache.dtype}; quantise it")
    narrows = cache.dtype.kind in "biu" and not np.can_cast(update.dtype, cache.dtype)
    if narrows and (values := known_values(update)) is not None:
        _check_holds(cache.dtype, values, "the update has a value", "use a wider cache")


def _is_update_replicated(
    sharding: TokenSharding, cache: Array, update: Array, axis: int, told: bool | None
) -> bool:
    if told is not None:
        if (
            not flag("replicated_update", told)
            and sharding.mesh
            and update.shape[axis] % sharding.shards
        ):
            raise ValueError(
                f"{update.shape[axis]} tokens can't be in {sharding.shards} shards;"
                " drop replicated_update=False"
            )
        return told or sharding.shards == 1
    if sharding.shards == 1:
        return True
    if sharding.mesh is not None:
        return update.shape[axis] % sharding.shards > 0 or sharding.is_replicated(update, axis)
    if not meshes.varies(cache, sharding.names) and not meshes.varies(update, sharding.names):
        raise ValueError(
            "the types don't show whether the update is a shard or whole on every device;"
            " pass replicated_update"
        )
    return not meshes.varies(update, sharding.names)


def _checked_result(name: str, result: object) -> tuple[Array, Array]:
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise ValueError(f"{name} is no (output, residual) pair; pass return_residual=True")
    out, residual = map(jnp.asarray, result)
    floating = all(jnp.issubdtype(x.dtype, jnp.floating) for x in (out, residual))
    if not floating or not out.ndim or residual.shape != out.shape[:-1]:
        raise ValueError(
            f"{name} has an output of {out.dtype} {out.shape} and a residual of {residual.dtype}"
            f" {residual.shape}; give floats [B, T, N, V] and [B, T, N]"
        )
    return out, residual
