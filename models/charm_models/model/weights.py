"""The weights that a config has, by name, for code that holds them apart from a model."""

import math
from typing import Any

import jax
import numpy as np
from flax import nnx
from jax.sharding import Mesh

from charm_models.model import gpt, names
from charm_models.model.config import ModelConfig
from charm_models.model.gpt import GPT
from charm_models.model.names import Weights
from charm_models.model.parallel import Parallelism
from charm_models.model.sharding import role_of


def model(
    config: ModelConfig, parallel: Parallelism, arrays: Any = None, seed: int | None = None
) -> GPT:
    return GPT(config, arrays=arrays, seed=seed, **vars(parallel))


def abstract(config: ModelConfig, parallel: Parallelism) -> dict[str, jax.ShapeDtypeStruct]:
    return names.arrays(gpt.skeleton(config, parallel))  # type: ignore[return-value]


def abstract_model(config: ModelConfig, parallel: Parallelism) -> GPT:
    return model(config, parallel, abstract(config, parallel))


def trained(module: nnx.Module) -> list[str]:
    """The adapters if there are any, and otherwise all the parameters."""
    return list(names.arrays(module, nnx.LoRAParam) or names.arrays(module, nnx.Param))


def abstract_trained(config: ModelConfig, parallel: Parallelism) -> dict[str, jax.ShapeDtypeStruct]:
    every = abstract(config, parallel)
    return {name: every[name] for name in trained(gpt.skeleton(config, parallel))}


def initialize(config: ModelConfig, parallel: Parallelism, seed: int) -> Weights:
    return model(config, parallel, seed=seed).arrays()


def matrices(config: ModelConfig) -> set[str]:
    """The weights that decay."""
    roles = {name: role_of(v) for name, v in names.variables(_unsharded(config)).items()}
    return {name for name, role in roles.items() if role and role.kind != "vector"}


def dimensions(config: ModelConfig) -> dict[str, tuple[str, ...]]:
    """Each weight's axes, named by the field of the config that gives their size."""
    return {
        name: ("layers",) * (variable.ndim - len(role.axes)) + role.axes
        for name, variable in names.variables(_unsharded(config)).items()
        if (role := role_of(variable))
    }


def shapes(config: ModelConfig) -> dict[str, tuple[int, ...]]:
    return {name: x.shape for name, x in names.arrays(_unsharded(config)).items()}


def count(config: ModelConfig, only_trained: bool = False) -> int:
    every = shapes(config)
    return sum(
        math.prod(every[n]) for n in (trained(_unsharded(config)) if only_trained else every)
    )


def size_in_bytes(config: ModelConfig) -> int:
    return sum(x.size * x.dtype.itemsize for x in names.arrays(_unsharded(config)).values())


def _unsharded(config: ModelConfig) -> nnx.Module:
    return gpt.skeleton(config, Parallelism(Mesh(np.array(jax.local_devices()[:1]), ("data",))))
