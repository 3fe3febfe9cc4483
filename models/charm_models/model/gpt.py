"""The GPT as a Flax NNX module."""

import functools
import warnings
from collections.abc import Callable
from typing import Any, Unpack

import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.sharding import Mesh

from charm_models.model import initial, inputs, lora, names, objective, sharding
from charm_models.model.batch import Batch
from charm_models.model.config import ModelConfig
from charm_models.model.inputs import Tokens
from charm_models.model.layers import stack
from charm_models.model.layers.block import Block
from charm_models.model.layers.context import Context
from charm_models.model.layers.embedding import Embedding
from charm_models.model.layers.norm import Norm
from charm_models.model.names import Weights
from charm_models.model.parallel import Parallelism, ParallelKeywords, parallelism

# (config, *, rngs, **options) -> a module that is called as (x, context)
MakeBlock = Callable[..., nnx.Module]


class GPT(nnx.Module):
    """A decoder whose weights and activations are sharded over a mesh.

    Args:
        mesh: With any of the axes ``data``, ``seq`` and ``tensor``, all Auto or all Explicit. By
            default that of ``jax.set_mesh``, or else one device.
        seed: Of the random weights, which are the same on every mesh. 0 by default.
        arrays: Weights to start from in their place, as `arrays` returns them. Adapters and the
            weights that ``block`` adds may be left out.
        block: Makes each layer, with the arguments of `Block`.
        options: ``dtype`` (of the arithmetic: float32 or bfloat16), ``remat``, the loss's
            ``layout``, attention's ``schedule``, ``topology`` and ``implementation``, and the
            matmuls' ``tensor_mode``, ``partial_dtype`` and ``switch``.
    """

    def __init__(
        self,
        config: ModelConfig,
        *,
        mesh: Mesh | None = None,
        seed: int | None = None,
        arrays: Weights | None = None,
        block: MakeBlock = Block,
        **options: Unpack[ParallelKeywords],
    ) -> None:
        self.config = config
        self.parallel = parallelism(mesh, **options)
        empty = skeleton(config, self.parallel, block)
        build = functools.partial(_parts, config, self.parallel, block)
        parts: Any = names.with_arrays(empty, initial.weights(build, empty, seed, arrays))
        self.embedding: Embedding = parts.embedding
        self.blocks: nnx.Module = parts.blocks
        self.final_norm: Norm = parts.final_norm

    def on_shards(self, tokens: Array, context: Context) -> tuple[Array, Array]:
        """Inside ``shard_map``: ``[B/d, T/(s·t)]`` tokens give the last hidden states, and the
        table that turns them into logits."""
        embedding, final_norm = sharding.assemble((self.embedding, self.final_norm), self.parallel)
        x = embedding(tokens, context)
        x = stack.scan(self.blocks, x, context, self.config, self.parallel)
        return final_norm(x), embedding.output_table

    def __call__(self, tokens: Tokens, segment_ids: Tokens | None = None) -> Array:
        """``[B, T]`` tokens of any batch and length give float32 ``[B, T, V]`` logits."""
        tokens, _, segment_ids = inputs.checked(self.config, tokens, None, segment_ids)
        return objective.all_logits(self, tokens, segment_ids)

    def loss(
        self, tokens: Tokens, mask: Tokens | None = None, segment_ids: Tokens | None = None
    ) -> Array:
        """The mean cross-entropy of each token but the first, given those before it.

        It never holds all the logits. With ``mask [B, T]``, only the tokens where it is true count;
        if there is none, the loss is 0. With ``segment_ids [B, T]``, each run of one id is a packed
        document, which counts as if it stood alone.
        """
        total, count = objective.loss_total(self, self._batch(tokens, mask, segment_ids))
        return total / jnp.maximum(count, 1)

    def arrays(self) -> Weights:
        """The weights by name. Those of the layers are stacked along their first axis."""
        return names.arrays(self)

    @property
    def weights(self) -> dict[str, nnx.Param]:
        """The parameters that hold `arrays`."""
        return names.variables(self)

    def _batch(
        self, tokens: Tokens, mask: Tokens | None, segment_ids: Tokens | None, parts: int = 1
    ) -> Batch[Array]:
        checked = inputs.checked(self.config, tokens, mask, segment_ids)
        if (length := checked[0].shape[1]) > self.config.reach:
            warnings.warn(
                f"{length:,} tokens are more than the {self.config.reach:,} that this model knows;"
                " give it a larger max_length, with a rotary_scaling or a larger rotary_base if it"
                " is pretrained",
                stacklevel=3,
            )
        return inputs.batch(self.parallel, self.parallel.layout, parts, *checked)


def _parts(config: ModelConfig, parallel: Parallelism, block: MakeBlock, key: Array) -> nnx.Module:
    rngs, options = nnx.Rngs(key), parallel.layer_options
    adapted, config = config, config.without_lora()
    parts = nnx.Dict(
        embedding=Embedding(config, parallel, rngs),
        blocks=stack.stack(lambda own: block(config, rngs=own, **options), config.layers, rngs()),
        final_norm=Norm(config, rngs=rngs, **options),
    )
    if rank := adapted.lora_rank:
        lora.attach(
            parts, rank, adapted.lora_scale, adapted.lora_targets, adapted.lora_tokens, rngs()
        )
        lora.cast_frozen(parts, adapted.frozen_dtype)
    return parts


@functools.lru_cache(maxsize=32)
def skeleton(config: ModelConfig, parallel: Parallelism, block: MakeBlock = Block) -> nnx.Module:
    """The GPT's parts, with shapes in place of weights."""
    return initial.skeleton(functools.partial(_parts, config, parallel, block), parallel)
