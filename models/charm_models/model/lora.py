"""LoRA: Flax's ``nnx.LoRA`` beside each of the blocks' matrices."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jax.nn import initializers
from jax.sharding import NamedSharding
from jax.typing import ArrayLike

from charm_jax._base.checks import positive_number, whole_number
from charm_models.model.config import ModelConfig, lora_targets
from charm_models.model.layers.embedding import Embedding
from charm_models.model.layers.projections import Projection
from charm_models.parallel.parallelism import Parallelism
from charm_models.parallel.params import (
    ParamSpec,
    Tree,
    is_variable,
    param_spec,
    partition_spec,
    put_on_mesh,
)

# For each embedding table, the stored name of what LoRA adds to its trained rows.
TOKEN_DELTAS = {
    "embedding": "embedding.token_deltas",
    "unembedding": "embedding.unembedding_deltas",
}


def add_lora(
    model: nnx.Module,
    rank: int,
    *,
    alpha: float | None = None,
    targets: Sequence[str] | None = None,
    tokens: Sequence[int] = (),
    seed: int = 0,
) -> None:
    """Gives the matrices of attention and the MLP adapters, in place. The results don't change.

    ``model`` is a `GPT`, or any module that holds our layers. The new weights are
    ``nnx.LoRAParam``, and `Trainer` then trains only those.

    Args:
        alpha: Scales an adapter's result by ``alpha / rank``; by default, by 1.
        targets: Some of query, key, value, out, gate, up and down, and of linear attention's qkv,
            output_gate, beta, decay and readout; or PEFT's names for them, such as ``q_proj``. By
            default, all.
        tokens: Token ids whose rows in a GPT's embedding tables are trained too.
    """
    rank = whole_number("rank", rank)
    alpha = None if alpha is None else positive_number("alpha", alpha)
    targets = None if targets is None else lora_targets(targets)
    if isinstance(config := getattr(model, "config", None), ModelConfig):
        config = dataclasses.replace(
            config,
            lora_rank=rank,
            lora_alpha=alpha,
            lora_targets=targets,
            lora_tokens=tuple(tokens),
        )
        tokens = config.lora_tokens
    with jax.threefry_partitionable(True):
        attach(model, rank, (alpha or rank) / rank, targets, tuple(tokens), jax.random.key(seed))
    if isinstance(config, ModelConfig):
        model.config = config  # type: ignore[attr-defined]


def attach(
    model: nnx.Module,
    rank: int,
    scale: float,
    targets: Sequence[str] | None,
    tokens: tuple[int, ...],
    key: Array,
) -> None:
    """Adds the adapters in place. Unlike `add_lora`, it leaves the model's config alone."""
    projections, embeddings = _modules(model, Projection), _modules(model, Embedding)
    if not projections:
        raise ValueError("the model has no Attention or MLP to adapt; use nnx.LoRA on its layers")
    if any(each.lora is not None for _, each in projections):
        raise ValueError("the model has adapters already; call merge_lora first")
    widest = max(_kernel_spec(each).config.width for _, each in projections)
    if rank > widest:
        raise ValueError(f"a LoRA rank of {rank} is not low; give at most the width, {widest}")
    if absent := set(targets or ()) - {name for name, _ in projections}:
        raise ValueError(f"the model has no {absent.pop()} to adapt; drop that target")
    if tokens and not embeddings:
        raise ValueError("the model has no embedding of ours; drop the tokens")
    for number, (name, projection) in enumerate(projections):
        if targets is None or name in targets:
            projection.lora = _adapter(projection, rank, nnx.Rngs(jax.random.fold_in(key, number)))
            projection.lora_scale = scale
    for _, embedding in embeddings if tokens else ():
        embedding.lora_tokens, embedding.token_deltas = tokens, _deltas(embedding, len(tokens))
        if embedding.unembedding is not None:
            embedding.unembedding_deltas = _deltas(embedding, len(tokens))


def trainable_type(model: object) -> type[nnx.Param]:
    """The NNX filter of what training updates: the adapters if there are any, else all weights."""
    leaves = jax.tree.leaves(model, is_leaf=is_variable)
    return nnx.LoRAParam if any(isinstance(x, nnx.LoRAParam) for x in leaves) else nnx.Param


def trainable_params(model: object) -> nnx.State:
    """The part of the model's tree that training updates. It shares the model's variables."""
    return nnx.state(model, trainable_type(model))


def with_params(model: Tree, params: nnx.State) -> Tree:
    """A copy of the model with ``params`` in place of its `trainable_params`."""
    graph, _, *frozen = nnx.split(model, trainable_type(model), ...)
    return nnx.merge(graph, params, *frozen)


def cast_frozen(model: nnx.Module, dtype: str) -> None:
    """Casts the matrices and embedding tables to ``dtype``, in place."""
    for weight in jax.tree.leaves(model, is_leaf=is_variable):
        if (spec := param_spec(weight)) and spec.kind in ("matrix", "table"):
            weight.set_value(weight.get_value().astype(dtype))


def merge_lora(model: nnx.Module) -> None:
    """Adds each adapter into its matrix and drops it, in place. The results don't change."""
    cast_frozen(model, "float32")
    for _, projection in _modules(model, Projection):
        if (lora := projection.lora) is not None:
            b = projection.lora_scale * lora.lora_b[...]
            _add_product(projection.kernel, projection.parallel, lora.lora_a[...], b)
            projection.lora, projection.lora_scale = None, 1.0
    for _, embedding in _modules(model, Embedding):
        rows = np.arange(embedding.config.vocab_size)[:, None] == np.array(embedding.lora_tokens)
        for table, deltas in [
            (embedding.tokens, embedding.token_deltas),
            (embedding.unembedding, embedding.unembedding_deltas),
        ]:
            if deltas is not None:
                _add_product(table, embedding.parallel, rows, deltas[...])
        embedding.lora_tokens, embedding.token_deltas, embedding.unembedding_deltas = (), None, None
    if isinstance(config := getattr(model, "config", None), ModelConfig):
        model.config = config.without_lora()  # type: ignore[attr-defined]


def _add_product(weight: nnx.Param, parallel: Parallelism, a: ArrayLike, b: Array) -> None:
    weight.set_value(_merged(parallel.sharding(partition_spec(weight)), weight[...], a, b))


@functools.partial(jax.jit, static_argnums=0)
def _merged(where: NamedSharding, kernel: Array, a: Array, b: Array) -> Array:
    def add(kernel: Array, a: Array, b: Array) -> Array:
        merged = kernel + jnp.matmul(a, b, precision="highest").reshape(kernel.shape)
        return jax.lax.with_sharding_constraint(merged, where.spec) if explicit else merged

    if explicit := bool(where.mesh.explicit_axes):
        return jax.sharding.auto_axes(add, out_sharding=where)(kernel, a, b)
    return jax.lax.with_sharding_constraint(add(kernel, a, b), where)


def _deltas(embedding: Embedding, count: int) -> nnx.LoRAParam:
    config, parallel = embedding.config, embedding.parallel
    zeros = put_on_mesh(jnp.zeros((count, config.width), jnp.float32), parallel, jax.P())
    return nnx.LoRAParam(
        zeros, **ParamSpec("vector", ("lora_tokens", "width"), config).metadata(parallel, 2)
    )


def _adapter(projection: Projection, rank: int, rngs: nnx.Rngs) -> nnx.LoRA:
    kernel, parallel, input_axes = (
        _kernel_spec(projection),
        projection.parallel,
        projection.input_axes,
    )
    layers = projection.kernel.shape[: -len(kernel.axes)]
    he_uniform = initializers.he_uniform(batch_axis=tuple(range(len(layers))))
    a, b = (
        ParamSpec("adapter", axes, kernel.config).metadata(parallel, len(layers) + 2)
        for axes in [(kernel.axes[0], "lora_rank"), ("lora_rank", kernel.axes[input_axes])]
    )
    lora = nnx.LoRA(
        math.prod(kernel.shape[:input_axes]),
        rank,
        math.prod(kernel.shape[input_axes:]),
        a_initializer=lambda key, shape, dtype: he_uniform(key, (*layers, *shape), dtype),
        b_initializer=lambda key, shape, dtype: jnp.zeros((*layers, *shape), dtype),
        a_metadata=a,
        b_metadata=b,
        rngs=rngs,
    )
    for weight in (lora.lora_a, lora.lora_b):
        weight.set_value(put_on_mesh(weight[...], parallel, partition_spec(weight)))
    return lora


def _modules(model: nnx.Module, kind: type) -> list[tuple[str, Any]]:
    """The submodules of this type, each with its attribute's name in its parent."""
    found = (pair for pair in nnx.iter_modules(model) if isinstance(pair[1], kind))
    return [(str(path[-1]) if path else "", module) for path, module in found]


def _kernel_spec(projection: Projection) -> ParamSpec:
    spec = param_spec(projection.kernel)
    assert spec is not None
    return spec
