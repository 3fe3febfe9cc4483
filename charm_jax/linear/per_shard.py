"""Linear attention on one device's shard: marks the documents, cuts the runs, picks the kernel."""

import functools
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array, lax

from charm_jax import layouts
from charm_jax._base import compat, marker, overlap, performance
from charm_jax._base.compat.spmd_vmap import call_custom_vjp
from charm_jax._base.promotion import standard_promotion, wide
from charm_jax.cluster.chips import Chip
from charm_jax.kernels.pallas.operands import pad_axis
from charm_jax.layouts.shift import Shift
from charm_jax.linear import isolation, passes
from charm_jax.linear.arguments import Operands, StaticArguments
from charm_jax.linear.kernels import table
from charm_jax.linear.kernels.interface import Inputs
from charm_jax.linear.passes import Job
from charm_jax.linear.runs import Runs
from charm_jax.sharding.reorder import reorder_shards, stripe_shard


@dataclass(frozen=True)
class Placement:
    names: tuple[str, ...]  # The axes that shard the sequence.
    chip: Chip
    length: int  # Of the whole sequence, without its padding.


@dataclass(frozen=True)
class CallRecord:
    """What `explain` learns of a call."""

    inputs: Inputs  # Only the shapes and dtypes of a shard's.
    runs: Runs
    reordered: bool
    choice: table.KernelChoice
    chip: Chip

    def __repr__(self) -> str:
        return f"linear attention on {self.choice.name}"


@functools.partial(jax.jit, static_argnums=(1, 2))
@standard_promotion()
def on_shard(operands: Operands, static: StaticArguments, placement: Placement) -> list[Array]:
    """The output, and the final state if it is asked for."""
    names, (batch, tokens, _, _) = placement.names, operands.value.shape
    runs, reordered = _runs(static.layout, names, tokens)
    starts = _document_starts(operands.ids, static.layout, placement)
    per_token = _inputs(operands, starts), starts
    choice = table.choose(static.implementation, placement.chip, per_token[0])
    if choice.warning:
        performance.warn(choice.warning)
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), per_token[0])
    record = CallRecord(shapes, runs, reordered, choice, placement.chip)
    if reordered:
        per_token = _to_natural_order(per_token, static.layout, runs)

    held = per_token[0].value.shape[1] // runs.per_shard
    multiple = choice.kernel.chunk_size(held)
    # A token of zeros neither decays the state nor writes to it.
    inputs, starts = jax.tree.map(lambda x: pad_axis(runs.fold(x), 1, multiple), per_token)
    place = runs.places(batch)[:, None, None, None]
    state = jnp.where(place == 0, jnp.repeat(_initial_state(operands), runs.per_shard, 0), 0)
    # Replicated inputs become varying out here, so that their gradients are summed.
    axes = compat.varying_axes((inputs, state, starts)) | set(filter(overlap.is_mesh_axis, names))
    inputs, state, starts = compat.vary((inputs, state, starts), axes)

    job = Job(choice.kernel, runs, static.scale)
    if starts is None:
        out, final = call_custom_vjp(functools.partial(passes.recur, job), inputs, state)
    else:
        out, final = call_custom_vjp(functools.partial(isolation.recur, job), inputs, state, starts)
    out = runs.unfold(out[:, :held])
    if reordered:
        out = _reorder([out], static.layout, names, back=False)[0][:, :tokens]
    if not static.return_state:
        return marker.mark([out], record)
    final = jnp.where(place == runs.count - 1, final, 0)
    final = final.reshape(batch, runs.per_shard, *final.shape[1:])[:, -1]
    return marker.mark([out, lax.psum(final, names)], record)


def _runs(layout: str, names: tuple[str, ...], tokens: int) -> tuple[Runs, bool]:
    """The runs, and whether the tokens must first be put in natural order. That is so where a
    layout's own runs are so short that their summaries would outweigh their tokens."""
    shards = overlap.shard_coordinates(names)[0]
    vmapped = tuple((n, lax.axis_size(n)) for n in names if not overlap.is_mesh_axis(n))
    if shards == 1 or layout == "contiguous":
        return Runs(names, shards, 1, vmapped), False
    is_zigzag = layout != "striped" and 2 * layouts.run_length(layout, tokens) == tokens
    return Runs(names, shards, 1 + is_zigzag, vmapped), not is_zigzag


def _document_starts(ids: tuple[Array, ...], layout: str, placement: Placement) -> Array | None:
    """``[B, T]``: where a token's id differs from that of the token before it."""
    if not ids:
        return None
    (shards, shard), tokens = overlap.shard_coordinates(placement.names), ids[0].shape[1]
    layout = layout if shards > 1 else "contiguous"
    words = jnp.stack(ids, 2)
    before = Shift(1, layout, 1, placement.names)(words, jnp.int32(0))
    position = layouts.position_at(layout, shard, shards, tokens, jnp.arange(tokens))
    return (words != before).any(2) & (position > 0) & (position < placement.length)


def _inputs(operands: Operands, starts: Array | None) -> Inputs:
    """To a kernel, a document's start is a decay to nothing."""
    log_decay = operands.log_decay
    if log_decay is None:
        log_decay = jnp.zeros((*operands.value.shape[:3], 1), wide(operands.value.dtype))
    if starts is not None:
        log_decay = jnp.where(starts[..., None, None], -jnp.inf, log_decay)
    return Inputs(*operands[:3], log_decay, operands.beta)


def _initial_state(operands: Operands) -> Array:
    if operands.state is not None:
        return operands.state
    batch, _, heads, value_size = operands.value.shape
    return jnp.zeros((batch, heads, operands.key.shape[3], value_size), wide(operands.key.dtype))


def _to_natural_order(
    per_token: tuple[Inputs, Array | None], layout: str, runs: Runs
) -> tuple[Inputs, Array | None]:
    arrays, structure = jax.tree.flatten(per_token)
    if layout == "striped":  # The end of every shard is the end of the sequence.
        arrays = [pad_axis(x, 1, runs.shards) for x in arrays]
    return jax.tree.unflatten(structure, _reorder(arrays, layout, runs.names, back=True))


def _reorder(arrays: list[Array], layout: str, names: tuple[str, ...], back: bool) -> list[Array]:
    if layout == "striped":
        return [stripe_shard(x, 1, names, back) for x in arrays]
    return reorder_shards(arrays, [1] * len(arrays), layout, names, back)
