"""Per-token log-probabilities from a user's own hidden states and unembedding table."""

import functools

import jax
import jax.numpy as jnp
from jax import Array, P
from jax.typing import ArrayLike

from charm_jax._base import compat, integers
from charm_jax._base.checks import known_values, positive_number
from charm_jax._base.compat import vmaps
from charm_jax._base.overlap import AxisName
from charm_jax._base.promotion import standard_promotion
from charm_jax.sharding import mapping, meshes
from charm_jax.sharding.meshes import AnyMesh, Names
from charm_models.model.cross_entropy import target_log_probabilities


def log_probabilities(
    hidden: ArrayLike,
    table: ArrayLike,
    targets: ArrayLike,
    *,
    temperature: float = 1.0,
    mesh: AnyMesh | None = None,
    axis_name: AxisName | None = None,
) -> Array:
    """``log_softmax(hidden @ tableᵀ / temperature)`` at each target, as float32 ``[B, T]``.

    Each device takes its own tokens, a chunk at a time, so neither this nor its gradient holds all
    the logits. It takes global arrays, or inside ``shard_map`` a shard's tokens, in any layout.

    Args:
        hidden: ``[B, T, D]``. The product is taken in its dtype, and summed in float32.
        table: ``[V, D]``, the whole vocabulary's. A sharded global one is gathered.
        targets: ``[B, T]``, the token that each hidden state predicts; ``charm_jax.shift(tokens,
            -1, fill=-1)`` gives the next. A negative target gives 0 and has no gradient. One past
            the table is refused, or gives NaN if it is traced.
        mesh: By default that of ``jax.set_mesh``, or of the arrays. All its devices share the work.
        axis_name: The Auto axes that shard the tokens, which ``jit`` hides; ``"seq"`` by default.
            Naming others costs a transfer of ``hidden``, and changes no value.
    """
    hidden, table, targets = _checked(hidden, table, targets)
    temperature = positive_number("temperature", temperature)
    mesh = meshes.find(mesh, [hidden, table, targets])
    if mesh is None:
        meshes.check_unnamed_without_mesh("axis_name", axis_name)
        return _on_global_arrays(None, (), (), temperature, hidden, table, targets)
    batch, tokens = _split(mesh, hidden, axis_name)
    return _on_global_arrays(mesh, batch, tokens, temperature, hidden, table, targets)


def _checked(hidden: ArrayLike, table: ArrayLike, targets: ArrayLike) -> tuple[Array, Array, Array]:
    hidden, table = jnp.asarray(hidden), jnp.asarray(table)
    labels = integers.checked("targets", targets)
    if hidden.ndim != 3 or not hidden.size:
        raise ValueError(f"hidden has shape {hidden.shape}; give [batch, length, width]")
    if table.shape[1:] != hidden.shape[2:] or not table.size:
        raise ValueError(f"table has shape {table.shape}; give [vocabulary, {hidden.shape[2]}]")
    if labels.shape != hidden.shape[:2]:
        raise ValueError(f"targets have shape {labels.shape}; give {hidden.shape[:2]}")
    for name, x in {"hidden": hidden, "table": table}.items():
        if not jnp.issubdtype(x.dtype, jnp.floating):
            raise ValueError(f"{name} is {x.dtype}; give floating-point numbers")
    if (values := known_values(labels)) is not None and values.max() >= len(table):
        raise ValueError(
            f"target {values.max()} is past the table's {len(table)} rows; give the whole"
            " vocabulary's table, and a negative target to leave a token out"
        )
    return hidden, table, integers.clipped(labels)


def _split(mesh: AnyMesh, hidden: Array, axis_name: AxisName | None) -> tuple[Names, Names]:
    """The mesh axes that split the batch, and those that split the tokens. Axes keep what they are
    known to shard, and each other one goes where it divides."""
    mapped = {*jax.sharding.get_abstract_mesh().manual_axes, *vmaps.sharded_axes(mesh)}
    batch, tokens = (meshes.visible_axes(hidden, dimension) for dimension in (0, 1))
    is_sharded = bool(tokens)
    named = meshes.sequence_axes(axis_name)
    if axis_name is not None:
        for name in set(named) - mapped:
            meshes.check_free("axis_name", name, mesh, "")
        if tokens and tokens != named:
            raise ValueError(f"{tokens} shard the tokens, not {named}; pass axis_name={tokens}")
    for name in dict.fromkeys((*named, *mesh.axis_names)):
        if name not in mesh.axis_names or name in (*mapped, *batch, *tokens):
            continue
        if name not in named and len(hidden) % meshes.size(mesh, (*batch, name)) == 0:
            batch += (name,)
        # Padding is free only where it gathers nothing.
        elif not is_sharded or hidden.shape[1] % meshes.size(mesh, (*tokens, name)) == 0:
            tokens += (name,)
    return batch, tokens


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))
@standard_promotion()
def _on_global_arrays(
    mesh: AnyMesh | None,
    batch: Names,
    tokens: Names,
    temperature: float,
    hidden: Array,
    table: Array,
    targets: Array,
) -> Array:
    def on_shard(*arrays: Array) -> list[Array]:
        # Typed alike, so that the table's gradient is summed over the devices.
        alike = compat.vary(arrays, compat.varying_axes(arrays))
        return [target_log_probabilities(*alike, temperature)]

    if mesh is None or not batch + tokens:
        return on_shard(hidden, table, targets)[0]
    length, spec = hidden.shape[1], P(batch or None, tokens or None)
    spare = {1: -length % meshes.size(mesh, tokens)}
    arrays = mapping.pad(hidden, spare), table, mapping.pad(targets, spare)
    (result,) = mapping.on_shards(on_shard, mesh, arrays, (spec, P(), spec), [spec])
    like_hidden = P(*(meshes.visible_axes(hidden, dimension) or None for dimension in (0, 1)))
    return meshes.reshard(mapping.unpad(result, 1, length), mesh, like_hidden)
