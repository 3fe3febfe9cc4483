"""The shapes and sizes of a config's weights, by stored name, without making any."""

import jax
import numpy as np
from flax import nnx
from jax.sharding import Mesh

from charm_models.model import lora
from charm_models.model.config import ModelConfig
from charm_models.model.weights import stored_names
from charm_models.model.weights.skeleton import skeleton
from charm_models.parallel.parallelism import Parallelism
from charm_models.parallel.params import param_spec


def abstract(config: ModelConfig, parallel: Parallelism) -> dict[str, jax.ShapeDtypeStruct]:
    """Each weight's shape, dtype and sharding, as a file's reader needs them."""
    return stored_names.arrays(skeleton(config, parallel))  # type: ignore[return-value]


def abstract_trained(config: ModelConfig, parallel: Parallelism) -> dict[str, jax.ShapeDtypeStruct]:
    """`abstract`, for the weights that training updates."""
    return stored_names.arrays(lora.trainable_params(skeleton(config, parallel)))  # type: ignore[return-value]


def matrices(config: ModelConfig) -> set[str]:
    """The names of the matrices, embedding tables and adapters: all but the vectors."""
    specs = {name: param_spec(v) for name, v in stored_names.variables(_unsharded(config)).items()}
    return {name for name, spec in specs.items() if spec and spec.kind != "vector"}


def logical_axes(config: ModelConfig) -> dict[str, tuple[str, ...]]:
    """Each weight's axes, named by the field of the config that gives their size."""
    return {
        name: ("layers",) * (variable.ndim - len(spec.axes)) + spec.axes
        for name, variable in stored_names.variables(_unsharded(config)).items()
        if (spec := param_spec(variable))
    }


def shapes(config: ModelConfig) -> dict[str, tuple[int, ...]]:
    return {name: x.shape for name, x in stored_names.arrays(_unsharded(config)).items()}


def count_parameters(config: ModelConfig, only_trained: bool = False) -> int:
    modules = _unsharded(config)
    tree = lora.trainable_params(modules) if only_trained else modules
    return sum(x.size for x in jax.tree.leaves(tree))


def size_in_bytes(config: ModelConfig) -> int:
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(_unsharded(config)))


def _unsharded(config: ModelConfig) -> nnx.Module:
    return skeleton(config, Parallelism(Mesh(np.array(jax.local_devices()[:1]), ("data",))))
