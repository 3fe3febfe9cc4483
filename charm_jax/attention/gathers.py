"""Finds where a call on global arrays has to gather what was sharded."""

from collections.abc import Iterator
from itertools import zip_longest
from typing import NamedTuple

import jax

from charm_jax._base.overlap import axis_tuple
from charm_jax.attention import dimensions, global_arrays
from charm_jax.attention.arguments import Call
from charm_jax.attention.dimensions import BATCH, HEADS, KEYS, QUERIES
from charm_jax.attention.per_shard import Placement
from charm_jax.plans.plan import Side
from charm_jax.sharding import meshes
from charm_jax.sharding.meshes import AnyMesh

LARGE_BYTES = 2**20  # Less is not worth a warning, where only the transfer is wasted.
ARGUMENT = {
    BATCH: "batch_axis_name",
    QUERIES: "axis_name",
    KEYS: "axis_name",
    HEADS: "head_axis_name",
}


class Gather(NamedTuple):
    cause: str  # The same for every size.
    message: str
    unasked: bool = False  # It comes of an argument left out, which is worth a warning anywhere.


def find(call: Call, placement: Placement, mesh: AnyMesh, all_named: bool) -> Iterator[Gather]:
    """``all_named``: the caller gave both ``batch_axis_name`` and ``head_axis_name``."""
    yield from _padding(call, placement, mesh)
    hidden = meshes.unnamed_auto_axes(mesh, [name for names in placement.axes for name in names])
    unnamed = () if all_named else hidden
    yield from _dropped_axes(call, placement, mesh, unnamed)
    if unnamed and isinstance(call.operands.query, jax.core.Tracer):
        yield Gather(
            f"unnamed axes {unnamed}",
            f"attention gathers whatever the Auto axes {hidden} shard, which jit hides;"
            f" {meshes.NAME_THE_AXES}",
            unasked=True,
        )


def _padding(call: Call, placement: Placement, mesh: AnyMesh) -> Iterator[Gather]:
    multiples = global_arrays.length_multiples(call.operands, call.static, placement, mesh)
    for side, x, multiple in zip(("query", "key"), call.operands[:2], multiples, strict=True):
        if more := -x.shape[1] % multiple:
            yield Gather(
                "padding",
                f"attention gathers the sequence to pad it, because the {side} length {x.shape[1]}"
                f" is no multiple of {multiple}; pad to {x.shape[1] + more} before sharding, and"
                " give the true lengths as query_seq_lengths and key_value_seq_lengths",
            )
            return


def _dropped_axes(
    call: Call, placement: Placement, mesh: AnyMesh, unnamed: meshes.Names
) -> Iterator[Gather]:
    """The axes that visibly shard an array, and that the call does not keep on it. A side
    that the planner chose to replicate is not among them: that gather is the fastest way."""
    whole = {None: (), Side.QUERY: (QUERIES,), Side.KEY: (KEYS,)}[placement.whole_side]
    for name, x in dimensions.by_name(call.operands, call.context).items():
        if len(dimensions.leading(name)) < 3:  # The others are small.
            continue
        dense, spec = dimensions.is_dense(name), global_arrays.spec_of(placement, name, x)
        kept = {axis for names in spec for axis in axis_tuple(names or ())}
        for axis, dimension in zip_longest(range(x.ndim), dimensions.leading(name)):
            sharding = [a for a in meshes.visible_axes(x, axis) if mesh.shape.get(a, 1) > 1]
            if dimension in whole and not dense:
                sharding = [a for a in sharding if a not in placement.axes.seq]
            few_heads = x.shape[axis] < meshes.size(mesh, placement.axes.heads)
            repeated = dimension is HEADS and few_heads and not dense
            if not (lost := tuple(a for a in sharding if repeated or a not in kept)):
                continue
            if dense and x.size * x.dtype.itemsize < LARGE_BYTES:
                continue
            if dense:
                why = f"; shard it as {spec}, or hide keys with key_value_seq_lengths"
            elif repeated:
                why = (
                    ", to copy its few heads to every shard of heads; repeat them with jnp.repeat"
                    " before sharding, or keep them replicated"
                )
            elif dimension is None:
                why = ", which splits each head; shard the heads instead"
            else:
                why = f", and then repeats its work there; add that to {ARGUMENT[dimension]}"
            message = f"attention gathers the {name} over {lost}{why}"
            yield Gather(f"{lost}{why}", message, unasked=any(a in unnamed for a in lost))
