"""Starts a step's permutes, and packs their arrays into fewer where that helps them overlap.

Packing is for a jax whose XLA can't overlap a group of permutes (see `compat.GROUPS_OVERLAP`).
There, only so many permutes can run during a kernel, by default one. XLA combines those of one
route while they are small. Larger ones, such as a ring's keys and values at real lengths, are
packed here into one buffer, at the price of a copy on each side.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from charm_jax._base import compat, xla_flags
from charm_jax._base.overlap import AxisName, Pairs, fence, is_mesh_axis, permute_together

COMBINED_BYTES = 30 * 2**20  # XLA's default xla_gpu_collective_permute_combine_threshold_bytes.

# Takes the buffers that are live after the compute. Gives what arrived, and those buffers, fenced.
Arrive = Callable[[Any], tuple[list[Any], Any]]


def start_permutes(trees: Sequence[Any], pairs: Sequence[Pairs], axis_name: AxisName) -> Arrive:
    """Starts to ``ppermute`` each pytree by its own pairs, and returns the function that waits for
    them. Compute that is traced between the two calls overlaps the transfers."""
    leaves, structure = jax.tree.flatten(list(trees))
    if compat.GROUPS_OVERLAP or compat.mesh_is_on_cpu() or not is_mesh_axis(axis_name):
        arrived = permute_together(trees, pairs, axis_name) if leaves else list(trees)
        return lambda live: fence((arrived, live))
    routes = [tuple(p) for x, p in zip(trees, pairs, strict=True) for _ in jax.tree.leaves(x)]

    def unpacked(arrays: list[Array], live: Any) -> tuple[list[Array], Any]:
        return fence((permute_together(arrays, routes, axis_name), live))

    # The choice goes by size, so it is made again when a `vmap` adds an axis.
    batchable = jax.custom_batching.custom_vmap(functools.partial(_send, routes, axis_name))
    batchable.def_vmap(lambda _, batched, *operands: (batchable(*operands), tuple(batched)))
    send = jax.custom_jvp(lambda *operands: batchable(*operands))
    send.defjvp(functools.partial(jax.jvp, unpacked))  # Packed bits have no derivative.

    def arrive(live: Any) -> tuple[list[Any], Any]:
        arrived, live = (send if len(set(routes)) < len(routes) else unpacked)(leaves, live)
        return jax.tree.unflatten(structure, arrived), live

    return arrive


def _send(
    routes: Sequence[Pairs], axis_name: AxisName, arrays: list[Array], live: Any
) -> tuple[list[Array], Any]:
    """Permutes and fences the arrays. Those of a large route are packed, if that brings the number
    of permutes within XLA's overlap limit."""
    on_route: dict[Pairs, list[Array]] = defaultdict(list)
    for route, x in zip(routes, arrays, strict=True):
        on_route[route].append(x)
    large = {r for r, xs in on_route.items() if sum(x.nbytes for x in xs) > COMBINED_BYTES}
    permutes = sum(len(xs) if route in large else 1 for route, xs in on_route.items())
    helps = len(on_route) <= xla_flags.overlap_limit() < permutes
    packed = large if helps else set()
    sent = [[pack(xs)] if route in packed else xs for route, xs in on_route.items()]
    # Unpacking comes after the fence, or XLA would wait for the transfer before the compute.
    arrived, live = fence((permute_together(sent, list(on_route), axis_name), live))
    queues = {
        route: iter(unpack(got[0], xs) if route in packed else got)
        for (route, xs), got in zip(on_route.items(), arrived, strict=True)
    }
    return [next(queues[route]) for route in routes], live


def pack(arrays: Sequence[Array]) -> Array:
    """One flat array of the arrays' bits, end to end, in words as wide as the narrowest dtype."""
    word = jnp.dtype(f"uint{8 * min(x.dtype.itemsize for x in arrays)}")
    numbers = (x.astype(word) if x.dtype == bool else x for x in arrays)
    return jnp.concatenate([lax.bitcast_convert_type(x, word).ravel() for x in numbers])


def unpack(words: Array, likes: Sequence[Array]) -> list[Array]:
    """The inverse of `pack`, given arrays of the same shapes and dtypes."""
    edges = list(accumulate(x.nbytes // words.dtype.itemsize for x in likes))

    def restore(part: Array, like: Array) -> Array:
        if like.dtype == bool:
            return part.reshape(like.shape) != 0
        width = like.dtype.itemsize // words.dtype.itemsize
        part = part.reshape(like.shape + (width,) * (width > 1))
        return lax.bitcast_convert_type(part, like.dtype)

    return list(map(restore, jnp.split(words, edges[:-1]), likes))
