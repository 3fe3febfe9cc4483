"""Initialises a model's weights directly in their shards, so no device holds them all."""

import zlib
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, ShapeDtypeStruct

from charm_models.model.weights import stored_names
from charm_models.model.weights.stored_names import NamedArrays
from charm_models.parallel.params import param_spec

Build = Callable[[Array], nnx.Module]  # From a random key.


def initialize(
    build: Build, empty: nnx.Module, seed: int | None, given: Mapping[str, Any] | None
) -> nnx.Module:
    """Fills the skeleton ``empty`` with the ``given`` arrays, and draws the others from ``seed``.

    ``given`` must have every built-in weight. It may leave out adapters and a custom block's
    weights.
    """
    wanted = stored_names.arrays(empty)
    missing = wanted.keys() - (given or {}).keys()
    if given is not None:
        optional = missing - set(stored_names.NAME_BY_PATH.values())
        for name in sorted((wanted.keys() | given.keys()) - optional):
            found, needed = (tree[name].shape if name in tree else None for tree in (given, wanted))
            if found != needed:
                raise ValueError(f"weight {name!r} has shape {found}; this config needs {needed}")
        if seed is not None and not missing:
            raise ValueError(f"seed={seed} has no use beside arrays; give one of them")
    placed = {name: _distribute(x, wanted[name]) for name, x in (given or {}).items()}
    if missing:
        placed |= _draw(build, seed or 0, {name: wanted[name].sharding for name in missing})
    return stored_names.with_arrays(empty, placed)


def _distribute(x: Any, wanted: Array) -> Array:
    if isinstance(x, ShapeDtypeStruct):
        return wanted
    return jax.device_put(x.astype(wanted.dtype), wanted.sharding)


def _draw(build: Build, seed: int, shardings: dict[str, jax.sharding.Sharding]) -> NamedArrays:
    """Random weights. A matrix depends only on the seed and its name, not on the mesh."""

    def make(name: str, variable: nnx.Variable) -> Array:
        spec = param_spec(variable)
        if spec is None or spec.stddev is None:
            return stored_names.value(variable)
        key = jax.random.fold_in(jax.random.key(seed), zlib.crc32(name.encode()))
        drawn = jax.random.normal(key, variable.shape, jnp.float32) * spec.stddev
        return drawn.astype(variable.dtype)

    def draw() -> NamedArrays:
        variables = stored_names.variables(build(jax.random.key(seed)))
        return {name: make(name, variables[name]) for name in shardings}

    with jax.threefry_partitionable(True):
        return jax.jit(draw, out_shardings=shardings)()
