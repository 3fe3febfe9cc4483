"""Maps the NNX tree to and from a flat dictionary of arrays by their stored names.

Checkpoints, the families' tables for Hugging Face's files and `GPT.arrays` use these names.
"""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import jax
from flax import nnx
from jax import Array

from charm_models.model.config import LINEAR_TARGETS
from charm_models.model.families.family import LayerType
from charm_models.parallel.params import is_variable, param_spec

NamedArrays = dict[str, Array]
Tree = TypeVar("Tree")

# The built-in weights' names. They must never change: checkpoints store them, and a seed's weights
# depend on them. Any other weight is named by its path in the tree.
NAME_BY_PATH = {
    "embedding.tokens": "embedding",
    "embedding.positions": "positions",
    "embedding.unembedding": "unembedding",
    "final_norm.scale": "final_scale",
    "final_norm.bias": "final_bias",
    "blocks.attention.query_norm.scale": "query_scale",
    "blocks.attention.key_norm.scale": "key_scale",
}
for _norm in ("attention", "mlp", "post_attention", "post_mlp"):
    NAME_BY_PATH |= {f"blocks.{_norm}_norm.{part}": f"{_norm}_{part}" for part in ("scale", "bias")}
for _layer, _names in {"attention": "query key value out", "mlp": "up gate down"}.items():
    for _name in _names.split():
        NAME_BY_PATH[f"blocks.{_layer}.{_name}.kernel"] = _name
        NAME_BY_PATH[f"blocks.{_layer}.{_name}.bias"] = f"{_name}_bias"

# The blocks of linear attention are a stack of their own, whose names start with `LINEAR`.
LINEAR = "linear_"
NAME_BY_PATH |= {
    f"linear_{path}": LINEAR + name
    for path, name in NAME_BY_PATH.items()
    if path.startswith("blocks.") and not path.startswith("blocks.attention.")
}
for _name in LINEAR_TARGETS:
    NAME_BY_PATH[f"linear_blocks.attention.{_name}.kernel"] = LINEAR + _name
for _name in ("conv", "log_rate", "step_bias", "output_scale"):
    NAME_BY_PATH[f"linear_blocks.attention.{_name}"] = LINEAR + _name
PATH_BY_NAME = {name: path for path, name in NAME_BY_PATH.items()}


def layer_type(name: str) -> LayerType:
    """The type of the layers whose weights are stacked under this name."""
    return "linear_attention" if name.startswith(LINEAR) else "attention"


def map_named(function: Callable[[str, Any], Any], model: Tree) -> Tree:
    """A copy with ``function(name, variable)`` in place of each variable, or bare array."""

    def one(keys: jax.tree_util.KeyPath, variable: Any) -> Any:
        path = jax.tree_util.keystr(keys, simple=True, separator=".")
        return function(NAME_BY_PATH.get(path, path) if param_spec(variable) else path, variable)

    return jax.tree.map_with_path(one, model, is_leaf=is_variable)


def variables(model: object) -> dict[str, Any]:
    """The tree's variables by stored name. They are not copies, so setting one changes the tree."""
    found: dict[str, Any] = {}
    map_named(found.setdefault, model)
    return found


def arrays(model: object) -> NamedArrays:
    """The tree's arrays by stored name."""
    return {name: value(v) for name, v in variables(model).items()}


def with_arrays(model: Tree, given: Mapping[str, Any]) -> Tree:
    """A copy of the tree in which the ``given`` arrays replace those of the same names."""

    def one(name: str, variable: Any) -> Any:
        new = given.get(name, value(variable))
        return variable.replace(new) if is_variable(variable) else new

    return map_named(one, model)


def value(variable: Any) -> Array:
    return variable.get_value() if isinstance(variable, nnx.Variable) else variable
