"""The weights: their shapes, where their shards live, and how a device gets those it multiplies by.

Shapes never depend on the mesh, so a checkpoint opens on any. Matrices are split over ``tensor``
by head or hidden unit, and over the other axes along the model's width.
"""

import functools
import itertools
import math
import zlib

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import PartitionSpec as P
from jax.typing import DTypeLike

from charm_jax._base import compat
from charm_models.model.config import ModelConfig
from charm_models.model.parallel import Parallelism

Weights = dict[str, Array]
INITIAL_DEVIATION = 0.02


def dimensions(config: ModelConfig) -> dict[str, tuple[str, ...]]:
    """Each weight's axes, named by the field of the config that gives their size."""
    gpt2 = config.family == "gpt2"
    outer = {"embedding": "vocab_size width", "final_scale": "width"}
    layer = {
        "attention_scale": "width",
        "query": "width heads head_dim",
        "key": "width kv_heads head_dim",
        "value": "width kv_heads head_dim",
        "out": "heads head_dim width",
        "mlp_scale": "width",
        "up": "width hidden",
        "down": "hidden width",
    }
    if not config.tied_embeddings:
        outer["unembedding"] = outer["embedding"]
    if gpt2:
        outer |= {"positions": "max_length width", "final_bias": "width"}
        layer |= {f"{name}_bias": "width" for name in ("attention", "out", "mlp", "down")}
        for name in ("query", "key", "value", "up"):
            layer[f"{name}_bias"] = layer[name].removeprefix("width ")
    else:
        layer["gate"] = layer["up"]
    named = outer | {name: f"layers {axes}" for name, axes in layer.items()}
    return {name: tuple(axes.split()) for name, axes in named.items()}


def shapes(config: ModelConfig) -> dict[str, tuple[int, ...]]:
    return {
        name: tuple(getattr(config, axis) for axis in axes)
        for name, axes in dimensions(config).items()
    }


def count(config: ModelConfig) -> int:
    return sum(math.prod(shape) for shape in shapes(config).values())


def is_matrix(name: str) -> bool:
    return not name.endswith(("_scale", "_bias"))


def specs(config: ModelConfig, parallel: Parallelism, gathered: bool = False) -> dict[str, P]:
    """Where the weights are kept. If ``gathered``, they are split by head and hidden unit only."""

    def spec(name: str, axes: tuple[str, ...]) -> P:
        split = {axis: "tensor" for axis in axes if _splits_evenly(config, parallel, axis)}
        if is_matrix(name) and not gathered:
            free = ("data", "seq") if split else ("data", "seq", "tensor")
            return P(
                *({**split, "width": _width_axes(config, parallel, free)}.get(a) for a in axes)
            )
        return P(*(split.get(axis) for axis in axes))

    return {name: spec(name, axes) for name, axes in dimensions(config).items()}


def abstract(config: ModelConfig, parallel: Parallelism) -> dict[str, jax.ShapeDtypeStruct]:
    layout = specs(config, parallel)
    return {
        name: jax.ShapeDtypeStruct(shape, jnp.float32, sharding=parallel.sharding(layout[name]))
        for name, shape in shapes(config).items()
    }


def initialize(config: ModelConfig, parallel: Parallelism, seed: int) -> Weights:
    """Random weights, made in their shards. They depend on the seed and not on the mesh."""

    def make(name: str, shape: tuple[int, ...]) -> Array:
        if not is_matrix(name):
            return jnp.full(shape, float(name.endswith("_scale")), jnp.float32)
        key = jax.random.fold_in(jax.random.key(seed), zlib.crc32(name.encode()))
        # What writes to the residual stream shrinks with depth, as in GPT-2.
        depth = 2 * config.layers if name in ("out", "down") else 1
        return jax.random.normal(key, shape, jnp.float32) * (INITIAL_DEVIATION / math.sqrt(depth))

    wanted = abstract(config, parallel)
    shardings = {name: weight.sharding for name, weight in wanted.items()}
    with jax.threefry_partitionable(True):
        return jax.jit(
            lambda: {name: make(name, weight.shape) for name, weight in wanted.items()},
            out_shardings=shardings,
        )()


def distribute(config: ModelConfig, parallel: Parallelism, arrays: Weights) -> Weights:
    """Puts weights from any mesh, or from the host, in their shards."""
    wanted = abstract(config, parallel)
    for name in sorted(wanted.keys() | arrays.keys()):
        given, needed = (tree[name].shape if name in tree else None for tree in (arrays, wanted))
        if given != needed:
            raise ValueError(f"weight {name!r} has shape {given}; this config needs {needed}")
    return {
        name: jax.device_put(arrays[name].astype(np.float32), weight.sharding)
        for name, weight in wanted.items()
    }


def assemble(
    shards: Weights, config: ModelConfig, parallel: Parallelism, gathered: bool = False
) -> Weights:
    """Inside ``shard_map``: one layer's weights, or the outer ones, at full width and with this
    device's heads and hidden units. A layer's matrices come in the compute dtype."""
    layout, all_axes = specs(config, parallel, gathered), dimensions(config)

    def one(name: str, shard: Array) -> Array:
        stacked = all_axes[name][0] == "layers"
        axes, spec = all_axes[name][stacked:], layout[name][stacked:]
        dtype = parallel.dtype if stacked and is_matrix(name) else shard.dtype
        # Typed as varying while still float32, so that its gradient is summed in float32.
        weight = compat.vary(shard, parallel.mesh.axis_names)
        if "width" in axes and spec[axes.index("width")]:
            weight = _gather(weight, spec[axes.index("width")], axes.index("width"), dtype)
        for index, axis in enumerate(axes):
            if (table := _uneven_split(config, parallel, axis)) is not None:
                mine = jnp.asarray(table)[lax.axis_index("tensor")]
                weight = jnp.take(weight, mine, index, mode="fill", fill_value=0)
        return weight.astype(dtype)

    return {name: one(name, shard) for name, shard in shards.items()}


def local_size(config: ModelConfig, parallel: Parallelism, axis: str) -> int:
    """How many ``heads``, ``kv_heads`` or ``hidden`` units a device computes."""
    table = _uneven_split(config, parallel, axis)
    return getattr(config, axis) // parallel.size("tensor") if table is None else table.shape[1]


@functools.partial(jax.custom_vjp, nondiff_argnums=(1, 2, 3))
def _gather(shard: Array, names: tuple[str, ...], axis: int, dtype: DTypeLike) -> Array:
    """Travels in ``dtype``; its gradient comes back summed in float32."""
    return lax.all_gather(shard.astype(dtype), names, axis=axis, tiled=True)


def _gather_forward(
    shard: Array, names: tuple[str, ...], axis: int, dtype: DTypeLike
) -> tuple[Array, None]:
    return _gather(shard, names, axis, dtype), None


def _gather_backward(
    names: tuple[str, ...], axis: int, dtype: DTypeLike, _: None, gradient: Array
) -> tuple[Array]:
    gradient = gradient.astype(jnp.float32)
    return (lax.psum_scatter(gradient, names, scatter_dimension=axis, tiled=True),)


_gather.defvjp(_gather_forward, _gather_backward)


def _width_axes(
    config: ModelConfig, parallel: Parallelism, free: tuple[str, ...]
) -> tuple[str, ...] | None:
    """The mesh axes that cut the width into most pieces."""
    useful = [axis for axis in free if parallel.size(axis) > 1]
    choices = (c for n in range(len(useful) + 1) for c in itertools.combinations(useful, n))
    fitting = (choice for choice in choices if config.width % parallel.size(*choice) == 0)
    return max(fitting, key=lambda choice: parallel.size(*choice)) or None


def _splits_evenly(config: ModelConfig, parallel: Parallelism, axis: str) -> bool:
    units = {"heads": config.kv_heads, "kv_heads": config.kv_heads, "hidden": config.hidden}
    devices = parallel.size("tensor")
    return devices > 1 and axis in units and units[axis] % devices == 0


def _uneven_split(config: ModelConfig, parallel: Parallelism, axis: str) -> np.ndarray | None:
    """``[tensor, units]``: what each device computes where ``tensor`` doesn't divide an axis.

    Indices past the end stand for zeros. A key head is copied to several devices, each with some
    of its query heads, when that is less work than leaving devices with zeros.
    """
    devices = parallel.size("tensor")
    if devices == 1 or axis not in ("heads", "kv_heads", "hidden"):
        return None
    if _splits_evenly(config, parallel, axis):
        return None
    if axis == "hidden":
        return np.arange(-(-config.hidden // devices) * devices).reshape(devices, -1)
    group = config.heads // config.kv_heads

    def key_slots(copies: int) -> int:
        return -(-config.kv_heads * copies // devices)

    divisors = (n for n in range(1, group + 1) if group % n == 0)
    copies = min(divisors, key=lambda n: key_slots(n) * (group // n + 2))
    slots = devices * key_slots(copies)
    table = np.arange(slots) // copies if axis == "kv_heads" else np.arange(slots * group // copies)
    return table.reshape(devices, -1)
