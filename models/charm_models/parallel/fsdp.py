"""FSDP (ZeRO-3): weights are stored in shards, and all-gathered just before a layer uses them."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array, lax
from jax.sharding import PartitionSpec as P
from jax.typing import DTypeLike

from charm_models.parallel.parallelism import Parallelism
from charm_models.parallel.params import ParamSpec, Tree, map_variables, param_spec, partition_spec
from charm_models.parallel.tensor import TENSOR_AXES, uneven_split


def fsdp_all_gather(module: Tree, parallel: Parallelism) -> Tree:
    """Inside ``shard_map``: a copy of the module with the weights that this device multiplies by.

    Each weight is all-gathered along the model's width, and keeps only this device's heads or
    hidden units. A parameter without a `ParamSpec` is gathered whole. The copy's parameters are
    marked as unsharded, so a second call, by a layer inside this one, gathers nothing.
    """

    def gather(variable: nnx.Variable) -> nnx.Variable:
        spec, weight = param_spec(variable), variable.get_value()
        if not isinstance(variable, nnx.Param) and not any(partition_spec(variable)):
            return variable.copy()
        multiplied = spec is not None and spec.kind in ("matrix", "adapter")
        dtype = parallel.dtype if multiplied else weight.dtype
        # Typed as varying while still float32, so that its gradient is summed in float32.
        weight = parallel.vary(weight)
        for index, names in enumerate(partition_spec(variable)):
            if names and not (spec and spec.axes[index] in TENSOR_AXES):
                weight = _all_gather(weight, names, index, dtype)
        if spec:
            weight = _take_local_units(weight, spec, parallel)
        return variable.replace(weight.astype(dtype), param_spec=None, out_sharding=())

    return map_variables(gather, module)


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
    """All-gathers in ``dtype``. The gradient is reduce-scattered in float32."""
    return lax.all_gather(shard.astype(dtype), names, axis=axis, tiled=True)


def _all_gather_forward(
    shard: Array, names: tuple[str, ...], axis: int, dtype: DTypeLike
) -> tuple[Array, None]:
    return _all_gather(shard, names, axis, dtype), None


def _all_gather_backward(
    names: tuple[str, ...], axis: int, dtype: DTypeLike, _: None, gradient: Array
) -> tuple[Array]:
    gradient = gradient.astype(jnp.float32)
    return (lax.psum_scatter(gradient, names, scatter_dimension=axis, tiled=True),)


_all_gather.defvjp(_all_gather_forward, _all_gather_backward)
