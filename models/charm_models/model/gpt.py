"""The GPT as a Flax NNX module."""

import dataclasses
import functools
import warnings
from typing import Any, Unpack

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jax.sharding import Mesh

from charm_jax._base.checks import positive_number
from charm_models.model import inputs, remat_choice
from charm_models.model.config import ModelConfig
from charm_models.model.inputs import Tokens
from charm_models.model.layers import hybrid
from charm_models.model.layers.block import Block
from charm_models.model.layers.context import Context
from charm_models.model.layers.embedding import Embedding
from charm_models.model.layers.norm import Norm
from charm_models.model.loss import all_logits, loss_total, token_log_probabilities
from charm_models.model.weights import initial, stored_names
from charm_models.model.weights.skeleton import MakeBlock, build_modules, skeleton
from charm_models.model.weights.stored_names import NamedArrays
from charm_models.parallel.batch import Batch, shard_batch
from charm_models.parallel.fsdp import fsdp_all_gather
from charm_models.parallel.parallelism import Parallelism, ParallelKeywords, parallelism


class GPT(nnx.Module):
    """A decoder whose weights and activations are sharded over a mesh.

    Args:
        mesh: With any of the axes ``data``, ``seq`` and ``tensor``, all Auto or all Explicit. By
            default that of ``jax.set_mesh``, or else one device.
        seed: The seed of the random weights, which are the same on every mesh. 0 by default.
        arrays: Initial weights by name, as `arrays` returns them. Adapters and the weights that
            ``block`` adds may be left out, and are then initialised from the seed.
        block: Makes each layer, with the arguments of `Block`.
        options: ``dtype`` (the compute dtype: float32 or bfloat16), ``remat``, the loss's
            ``layout``, attention's ``schedule``, ``topology`` and ``implementation``, and the
            matmuls' ``tensor_mode``, ``partial_dtype`` and ``switch``.
    """

    def __init__(
        self,
        config: ModelConfig,
        *,
        mesh: Mesh | None = None,
        seed: int | None = None,
        arrays: NamedArrays | None = None,
        block: MakeBlock = Block,
        **options: Unpack[ParallelKeywords],
    ) -> None:
        self.config = config
        self.parallel = parallelism(mesh, **options)
        empty = skeleton(config, self.parallel, block)
        build = functools.partial(build_modules, config, self.parallel, block)
        modules: Any = initial.initialize(build, empty, seed, arrays)
        self.embedding: Embedding = modules.embedding
        # The layers of softmax attention, and those of linear attention.
        self.blocks: nnx.Module | None = getattr(modules, "blocks", None)
        self.linear_blocks: nnx.Module | None = getattr(modules, "linear_blocks", None)
        self.final_norm: Norm = modules.final_norm

    def on_shards(self, tokens: Array, context: Context) -> tuple[Array, Array]:
        """The forward pass on one device, inside ``shard_map``.

        Takes ``[B/d, T/(s·t)]`` tokens. Returns their final hidden states, and the ``[V, D]``
        unembedding table that turns those into logits.
        """
        if context.cache is None:  # Sampling has no backward pass.
            policy = remat_choice.policy_on_shards(self, tokens)
            context = dataclasses.replace(context, remat=policy)
        x = self.embedding(tokens, context)
        x = hybrid.scan(self, x, context, self.config, self.parallel)
        table, x = self.embedding.output_table(x)
        return fsdp_all_gather(self.final_norm, self.parallel)(x), table

    def __call__(self, tokens: Tokens, segment_ids: Tokens | None = None) -> Array:
        """``[B, T]`` tokens of any batch and length give float32 ``[B, T, V]`` logits."""
        tokens, _, segment_ids = inputs.check_inputs(self.config, tokens, None, segment_ids)
        return all_logits(self, tokens, segment_ids)

    def loss(
        self, tokens: Tokens, mask: Tokens | None = None, segment_ids: Tokens | None = None
    ) -> Array:
        """The mean cross-entropy of each token but the first, given those before it.

        It never holds all the logits. With ``mask [B, T]``, only the tokens where it is true count;
        if there is none, the loss is 0. With ``segment_ids [B, T]``, each run of one id is a packed
        document, which counts as if it stood alone.
        """
        total, count = loss_total(self, self._batch(tokens, mask, segment_ids))
        return total / jnp.maximum(count, 1)

    def log_probabilities(
        self,
        tokens: Tokens,
        mask: Tokens | None = None,
        segment_ids: Tokens | None = None,
        *,
        temperature: float = 1.0,
    ) -> Array:
        """Float32 ``[B, T]``: each token's log-probability, given those before it in its document.

        It is 0 for the tokens that `loss` does not count: a document's first, and those where
        ``mask`` is false. The logits are divided by ``temperature``. Neither it nor its gradient
        holds all the logits.
        """
        temperature = positive_number("temperature", temperature)
        batch = self._batch(tokens, mask, segment_ids)
        return token_log_probabilities(self, batch, np.shape(tokens), temperature)

    def arrays(self) -> NamedArrays:
        """The weights by name. Those of the layers are stacked along their first axis."""
        return stored_names.arrays(self)

    def _batch(
        self, tokens: Tokens, mask: Tokens | None, segment_ids: Tokens | None, microbatches: int = 1
    ) -> Batch[Array]:
        checked = inputs.check_inputs(self.config, tokens, mask, segment_ids)
        if (length := checked[0].shape[1]) > self.config.max_context:
            warnings.warn(
                f"{length:,} tokens are more than the {self.config.max_context:,} that this model"
                " knows; give it a larger max_length, with a rotary_scaling or a larger rotary_base"
                " if it is pretrained",
                stacklevel=3,
            )
        return shard_batch(self.parallel, self.parallel.layout, microbatches, *checked)


def make_gpt(
    config: ModelConfig, parallel: Parallelism, arrays: Any = None, seed: int | None = None
) -> GPT:
    """`GPT(...)` for a caller that has the mesh and the options as one `Parallelism`."""
    return GPT(config, arrays=arrays, seed=seed, **vars(parallel))


def abstract_gpt(config: ModelConfig, parallel: Parallelism) -> GPT:
    """A GPT whose weights are sharded ``ShapeDtypeStruct``s, for tracing without memory."""
    return make_gpt(config, parallel, stored_names.arrays(skeleton(config, parallel)))
