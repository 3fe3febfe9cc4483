"""FSDP (ZeRO-3): weights are stored in shards, and all-gathered just before a layer uses them."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero
from jax.sharding import PartitionSpec as P
from jax.typing import DTypeLike

from charm_jax._base import overlap
from charm_models.parallel.parallelism import Parallelism
from charm_models.parallel.params import (
    ParamSpec,
    Tree,
    is_variable,
    map_variables,
    param_spec,
    partition_spec,
)
from charm_models.parallel.tensor import TENSOR_AXES, uneven_split


def fsdp_all_gather(module: Tree, parallel: Parallelism) -> Tree:
    """Inside ``shard_map``: a copy of the module with the weights that this device multiplies by.

    Each weight is all-gathered along the model's width, and keeps only this device's heads or
    hidden units. A parameter without a `ParamSpec` is gathered whole. The copy's parameters are
    marked as unsharded, so a second call, by a layer inside this one, gathers nothing.
    """

    def gather(variable: nnx.Variable) -> nnx.Variable:
        if not isinstance(variable, nnx.Param) and not any(partition_spec(variable)):
            return variable.copy()
        return _for_use(variable, _gathered(variable, variable.get_value(), parallel), parallel)

    return map_variables(gather, module)


def fsdp_all_gather_for(module: Tree, x: Array, parallel: Parallelism) -> tuple[Tree, Array]:
    """`fsdp_all_gather` for a module that is about to be called on ``x``. Call it on the ``x`` that
    this returns, which has the same value, and the backward pass hides its reduce-scatters.

    Left alone, XLA joins a layer's reduce-scatters and waits for them with nothing else to run.
    Here they are chained from the largest weight to the smallest: each is in flight while the
    next weight's gradient is multiplied out, and the last while that of ``x`` is.
    """
    leaves, structure = jax.tree.flatten(module, is_leaf=is_variable)
    sharded = [i for i, leaf in enumerate(leaves) if is_variable(leaf) and _fsdp_dimensions(leaf)]
    sharded.sort(key=lambda i: leaves[i].size)
    chain = [x]
    for i in sharded:
        chain[-1], shard = _join_gradients(chain[-1], parallel.vary(leaves[i].get_value()))
        chain.append(_gathered(leaves[i], shard, parallel))
    for i, weight in zip(sharded, chain[1:], strict=True):
        leaves[i] = _for_use(leaves[i], weight, parallel)
    return fsdp_all_gather(jax.tree.unflatten(structure, leaves), parallel), chain[0]


def fsdp_look_up(
    table: nnx.Variable, rows: Array, parallel: Parallelism, dtype: DTypeLike
) -> Array:
    """Inside ``shard_map``: ``table[rows]`` in ``dtype``, for a table sharded along its width.

    Each device looks up its columns of every device's rows, and an all-to-all returns them. The
    table is gathered only if that moves less, when the rows are over half as many as its own.
    """
    names = _fsdp_dimensions(table).get(1)
    if not names or 2 * rows.size > table.shape[0]:
        return fsdp_all_gather(table, parallel)[...][rows].astype(dtype)
    columns = parallel.vary(table.get_value())[lax.all_gather(parallel.vary(rows), names)]
    return lax.all_to_all(columns.astype(dtype), names, 0, columns.ndim - 1, tiled=True)[0]


def without_fsdp(module: Tree, parallel: Parallelism) -> Tree:
    """Under ``jit``: a copy in the compute dtype whose weights are sharded over ``tensor`` only.

    Sampling makes this copy once, and so does not gather the weights again for every token.
    """

    def reshard(variable: nnx.Variable) -> nnx.Variable:
        spec, weight = param_spec(variable), variable.get_value()
        own = spec.mesh_axes(parallel, fsdp=False) if spec else ()
        entries = (None,) * (weight.ndim - len(own)) + own
        if spec and spec.kind != "vector":
            weight = weight.astype(parallel.dtype)
        return variable.replace(parallel.place(weight, P(*entries)), out_sharding=entries)

    return map_variables(reshard, module)


def _fsdp_dimensions(variable: nnx.Variable) -> dict[int, tuple[str, ...]]:
    """The mesh axes to gather each dimension over. Heads and hidden units stay split."""
    spec = param_spec(variable)
    return {
        index: names
        for index, names in enumerate(partition_spec(variable))
        if names and not (spec and spec.axes[index] in TENSOR_AXES)
    }


def _dtype_in_use(variable: nnx.Variable, parallel: Parallelism) -> DTypeLike:
    spec = param_spec(variable)
    return parallel.dtype if spec and spec.kind in ("matrix", "adapter") else variable.dtype


def _gathered(variable: nnx.Variable, shard: Array, parallel: Parallelism) -> Array:
    # Typed as varying while still float32, so that its gradient is summed in float32.
    weight = parallel.vary(shard)
    for index, names in _fsdp_dimensions(variable).items():
        weight = _all_gather(weight, names, index, _dtype_in_use(variable, parallel))
    return weight


def _for_use(variable: nnx.Variable, weight: Array, parallel: Parallelism) -> nnx.Variable:
    """A copy of the variable that holds this device's part of its gathered ``weight``."""
    if spec := param_spec(variable):
        weight = _take_local_units(weight, spec, parallel)
    weight = weight.astype(_dtype_in_use(variable, parallel))
    return variable.replace(weight, param_spec=None, out_sharding=())


def _take_local_units(weight: Array, spec: ParamSpec, parallel: Parallelism) -> Array:
    """Selects this device's heads or hidden units along the axes that ``tensor`` can't divide."""
    for index, axis in enumerate(spec.axes):
        if (table := uneven_split(spec.config, parallel, axis)) is not None:
            # An adapter has its heads and their channels on one axis.
            unit = weight.shape[index] // getattr(spec.config, axis)
            table = (unit * table[..., None] + np.arange(unit)).reshape(len(table), -1)
            mine = jnp.asarray(table)[lax.axis_index("tensor")]
            weight = jnp.take(weight, mine, index, mode="fill", fill_value=0)
    return weight


@functools.partial(jax.custom_vjp, nondiff_argnums=(1, 2, 3))
def _all_gather(shard: Array, names: tuple[str, ...], axis: int, dtype: DTypeLike) -> Array:
    """All-gathers in ``dtype``. The gradient is reduce-scattered in float32.

    The result has the shard's dtype again, so that its gradient has too. XLA drops that cast along
    with the caller's to ``dtype``.
    """
    return lax.all_gather(shard.astype(dtype), names, axis=axis, tiled=True).astype(shard.dtype)


def _all_gather_forward(
    shard: Array, names: tuple[str, ...], axis: int, dtype: DTypeLike
) -> tuple[Array, None]:
    return _all_gather(shard, names, axis, dtype), None


def _all_gather_backward(
    names: tuple[str, ...], axis: int, dtype: DTypeLike, _: None, gradient: Array
) -> tuple[Array]:
    total = lax.psum_scatter(
        gradient.astype(jnp.float32), names, scatter_dimension=axis, tiled=True
    )
    return (total.astype(gradient.dtype),)


_all_gather.defvjp(_all_gather_forward, _all_gather_backward)


@jax.custom_jvp
def _join_gradients(first: Array, second: Array) -> tuple[Array, Array]:
    """Returns its arguments. In the backward pass, neither's gradient is used until both exist."""
    return first, second


@functools.partial(_join_gradients.defjvp, symbolic_zeros=True)
def _join_tangents(
    primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
    # A frozen weight has no gradient, and a fence would have it computed.
    frozen = any(isinstance(tangent, SymbolicZero) for tangent in tangents)
    return primals, tangents if frozen else overlap.fence(tangents)
