"""The weights that a config has, by name, for code that holds them apart from a model."""

import math

import jax
import numpy as np
from flax import nnx
from jax.sharding import Mesh

from charm_models.model.config import ModelConfig
from charm_models.model.weights import stored_names
from charm_models.model.weights.skeleton import skeleton
from charm_models.parallel.parallelism import Parallelism
from charm_models.parallel.params import param_spec


def abstract(config: ModelConfig, parallel: Parallelism) -> dict[str, jax.ShapeDtypeStruct]:
    return stored_names.arrays(skeleton(config, parallel))  # type: ignore[return-value]


def trained(module: nnx.Module) -> list[str]:
    """The adapters if there are any, and otherwise all the parameters."""
    return list(
        stored_names.arrays(module, nnx.LoRAParam) or stored_names.arrays(module, nnx.Param)
    )


def abstract_trained(config: ModelConfig, parallel: Parallelism) -> dict[str, jax.ShapeDtypeStruct]:
    every = abstract(config, parallel)
    return {name: every[name] for name in trained(skeleton(config, parallel))}


def matrices(config: ModelConfig) -> set[str]:
    """The weights that decay."""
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
    every = shapes(config)
    return sum(
        math.prod(every[n]) for n in (trained(_unsharded(config)) if only_trained else every)
    )


def size_in_bytes(config: ModelConfig) -> int:
    return sum(x.size * x.dtype.itemsize for x in stored_names.arrays(_unsharded(config)).values())


def _unsharded(config: ModelConfig) -> nnx.Module:
    return skeleton(config, Parallelism(Mesh(np.array(jax.local_devices()[:1]), ("data",))))
