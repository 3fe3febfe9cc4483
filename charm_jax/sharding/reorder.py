"""Moves tokens between layouts, with permutes where indexing would gather the sequence."""

from collections.abc import Sequence
from itertools import accumulate
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from charm_jax import layouts
from charm_jax._base import overlap, performance
from charm_jax._base.overlap import AxisName
from charm_jax.layouts import Layout
from charm_jax.layouts.order import reverses
from charm_jax.layouts.routes import routes
from charm_jax.plans.plan import invert, ppermute_pairs
from charm_jax.sharding import mapping, meshes

AnyArray = TypeVar("AnyArray", Array, np.ndarray)


def to_layout(
    x: AnyArray, layout: Layout, shards: int, axis: int = 1, *, axis_name: AxisName | None = None
) -> AnyArray:
    """Reorders ``axis`` from natural order to ``layout``. A sharded array stays sharded.

    ``axis_name`` gives the mesh axes that shard it, for Auto ones, which ``jit`` hides. By default
    they are taken to be ``"seq"``, or else the mesh's only Auto axis of ``shards`` devices.
    """
    return _reorder(x, layout, shards, axis, axis_name, back=False)


def from_layout(
    x: AnyArray, layout: Layout, shards: int, axis: int = 1, *, axis_name: AxisName | None = None
) -> AnyArray:
    """Reorders ``axis`` from ``layout`` to natural order: the inverse of `to_layout`."""
    return _reorder(x, layout, shards, axis, axis_name, back=True)


def reorder_shards(
    arrays: Sequence[Array],
    axes: Sequence[int],
    layout: str,
    axis_name: AxisName,
    back: bool = False,
) -> list[Array]:
    """Inside ``shard_map``: contiguous shards to zigzag or snake ones or back, in one launch."""
    shards, me = lax.axis_size(axis_name), lax.axis_index(axis_name)
    mail: dict[tuple[int, ...], dict[tuple[int, int], Array]] = {}
    orders, parts = [], []
    for index, (x, axis) in enumerate(zip(arrays, axes, strict=True)):
        run = layouts.run_length(layout, x.shape[axis])
        found = routes(layout, shards, x.shape[axis] // run)
        leaving, arriving = found.lines()[:: -1 if back else 1]
        orders.append(np.argsort(arriving, 1))
        edges = [run * edge for edge in accumulate(found.counts[:-1])]
        parts.append(jnp.split(_take_runs(x, axis, leaving, me), edges, axis))
        for place, sender in enumerate(found.senders):
            if (sender != np.arange(shards)).any():
                route = tuple(invert(sender) if back else sender)
                mail.setdefault(route, {})[index, place] = parts[index][place]
    sent = [ppermute_pairs(np.array(route)) for route in mail]
    for arrived in overlap.permute_together(list(mail.values()), sent, axis_name):
        for (index, place), part in arrived.items():
            parts[index][place] = part
    return [
        _take_runs(jnp.concatenate(line, axis), axis, order, me)
        for line, axis, order in zip(parts, axes, orders, strict=True)
    ]


def _take_runs(x: Array, axis: int, orders: np.ndarray, me: Array) -> Array:
    """Shard i puts its runs in the order ``orders[i]``."""
    rounds = orders.shape[1]
    if (orders == np.arange(rounds)).all():
        return x
    order = lax.dynamic_index_in_dim(jnp.asarray(orders, jnp.int32), me, keepdims=False)
    if rounds == 2:  # Spares the gradient a scatter.
        return jnp.where(order[0] == 0, x, jnp.concatenate(jnp.split(x, 2, axis)[::-1], axis))
    # Fenced, or XLA copies the join of every arrival into the kernel of each slice that follows.
    runs = overlap.fence(x).reshape(*x.shape[:axis], rounds, -1, *x.shape[axis + 1 :])
    return overlap.fence(runs.take(order, axis, mode="clip", unique_indices=True).reshape(x.shape))


def stripe_shard(x: Array, axis: int, axis_name: AxisName, back: bool) -> Array:
    """An all-to-all, made of permutes because XLA's own would gather the other Auto axes."""
    shards, me = lax.axis_size(axis_name), lax.axis_index(axis_name)
    by_target, by_source = (axis, axis + 1) if back else (axis + 1, axis)
    dealt = x.reshape(
        *x.shape[:axis], *((shards, -1) if back else (-1, shards)), *x.shape[axis + 1 :]
    )
    own, *leaving = (
        lax.dynamic_index_in_dim(dealt, (me + shift) % shards, by_target, keepdims=False)
        for shift in range(shards)
    )
    rings = [ppermute_pairs(np.roll(np.arange(shards), shift)) for shift in range(1, shards)]
    by_shift = jnp.stack([own, *overlap.permute_together(leaving, rings, axis_name)], by_source)
    shifts = (me - jnp.arange(shards, dtype=me.dtype)) % shards
    return by_shift.take(shifts, by_source, mode="clip").reshape(x.shape)


def _warn(x: Array, mesh: meshes.AnyMesh, why: str) -> None:
    if meshes.chip_of(mesh, [x]).is_gpu:
        performance.warn(f"changing the layout gathers the whole sequence, {why}")


def _reorder(
    x: AnyArray, layout: Layout, shards: int, axis: int, axis_name: AxisName | None, back: bool
) -> AnyArray:
    if not isinstance(x, Array):
        x = np.asarray(x)
    if not -x.ndim <= axis < x.ndim:
        raise ValueError(f"axis {axis} is outside shape {x.shape}; name the tokens' axis")
    axis %= x.ndim
    order = layouts.positions(x.shape[axis], layout, shards)
    order = invert(order) if back else order
    mesh = meshes.find(None, [x])
    names = meshes.token_axes(mesh, x, axis, shards, axis_name)
    if layout == "contiguous" or shards == 1 or x.size == 0:
        return x
    if isinstance(x, Array) and mesh is not None:
        if names:
            return _reorder_global(x, layout, shards, axis, back, order, mesh, names)
        hidden = meshes.unnamed_auto_axes(mesh, [])
        if (
            hidden
            and axis_name is None
            and meshes.DEFAULT_AXIS not in mesh.axis_names
            and isinstance(x, jax.core.Tracer)
        ):
            fix = "pass axis_name, with () for none"
            _warn(x, mesh, f"if one of the Auto axes {hidden} shards it, which jit hides; {fix}")
    return x.take(order, axis)


def _reorder_global(
    x: Array,
    layout: Layout,
    shards: int,
    axis: int,
    back: bool,
    order: np.ndarray,
    mesh: meshes.AnyMesh,
    names: meshes.Names,
) -> Array:
    shards_match = meshes.size(mesh, names) == shards
    stripes_fit = x.shape[axis] % shards**2 == 0
    if not shards_match and meshes.size(mesh, names) > 1:
        _warn(
            x, mesh, f"because shards is not the size of {names}, which shard it; make them equal"
        )
    elif shards_match and layout == "striped" and not stripes_fit:
        fix = f"use a length that {shards**2} divides, or the zigzag layout"
        _warn(x, mesh, f"because a shard's stripes would be unequal; {fix}")

    def on_shard(shard: Array) -> Array:
        if shards_match and reverses(layout):
            return reorder_shards([shard], [axis], layout, names, back)[0]
        if shards_match and stripes_fit:
            return stripe_shard(shard, axis, names, back)
        own = jnp.asarray(order).reshape(-1, shard.shape[axis])[lax.axis_index(names)]
        return lax.all_gather(shard, names, axis=axis, tiled=True).take(own, axis)

    # Other Explicit axes keep their places. Other Auto ones are left to XLA, which can see them.
    spec = jax.P(
        *(names if i == axis else each for i, each in enumerate(jax.typeof(x).sharding.spec))
    )
    left = frozenset(mesh.auto_axes) - set(names)

    def permute(x: Array) -> Array:
        return mapping.on_shards(lambda shard: [on_shard(shard)], mesh, [x], [spec], [spec], left)[
            0
        ]

    return jax.jit(permute)(x)
