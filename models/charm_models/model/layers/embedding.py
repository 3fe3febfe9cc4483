"""The token embedding, learned positions, and the unembedding that gives the logits."""

import math

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from charm_models.model.config import ModelConfig
from charm_models.model.layers.context import Context
from charm_models.model.layers.projections import INITIAL_STDDEV
from charm_models.parallel.fsdp import fsdp_all_gather, fsdp_all_gather_for, fsdp_look_up
from charm_models.parallel.parallelism import Parallelism
from charm_models.parallel.params import ParamSpec, make_param


class Embedding(nnx.Module):
    def __init__(self, config: ModelConfig, parallel: Parallelism, rngs: nnx.Rngs) -> None:
        def table(rows: str) -> nnx.Param:
            spec = ParamSpec("table", (rows, "width"), config, INITIAL_STDDEV)
            return make_param(spec, parallel, rngs)

        self.config, self.parallel = config, parallel
        self.tokens = table("vocab_size")
        self.positions = table("max_length") if config.features.learned_positions else None
        self.unembedding = None if config.tied_embeddings else table("vocab_size")
        # LoRA can train the rows of a few tokens, as what is added to each.
        self.lora_tokens: tuple[int, ...] = ()
        self.token_deltas: nnx.LoRAParam | None = nnx.data(None)
        self.unembedding_deltas: nnx.LoRAParam | None = nnx.data(None)

    def __call__(self, tokens: Array, context: Context) -> Array:
        """Inside ``shard_map``: ``[B/d, T/(s·t)] -> [B/d, T/(s·t), D]``"""
        parallel, scaled = self.parallel, self.config.features.scaled_embeddings
        # Rows travel in the compute dtype, unless that would round them twice.
        is_final = not scaled and self.token_deltas is None and self.positions is None
        x = fsdp_look_up(self.tokens, tokens, parallel, parallel.dtype if is_final else jnp.float32)
        if self.token_deltas is not None:
            is_row = (tokens[..., None] == np.array(self.lora_tokens)).astype(jnp.float32)
            deltas = fsdp_all_gather(self.token_deltas, parallel)
            x += jnp.matmul(is_row, deltas[...], precision="highest")
        if scaled:
            x *= math.sqrt(self.config.width)
        if self.positions is not None:
            positions = context.positions
            assert positions is not None
            own = positions if context.decoding else parallel.local_tokens(positions)
            own = jnp.minimum(own, self.positions.shape[0] - 1)  # Only padding lies past it.
            x += fsdp_look_up(self.positions, own, parallel, jnp.float32)
        return parallel.vary(x.astype(parallel.dtype))

    def output_table(self, x: Array) -> tuple[Array, Array]:
        """Inside ``shard_map``: the whole ``[V, D]`` unembedding, with any rows that LoRA has
        trained, and the last layer's result ``x`` as `fsdp_all_gather_for` returns it."""
        shards = self.tokens, self.token_deltas
        if self.unembedding is not None:
            shards = self.unembedding, self.unembedding_deltas
        (table, deltas), x = fsdp_all_gather_for(shards, x, self.parallel)
        if deltas is None:
            return table[...], x
        return table[...].astype(jnp.float32).at[np.array(self.lora_tokens)].add(deltas[...]), x


def logits(hidden: Array, table: Array) -> Array:
    return jnp.matmul(hidden, table.astype(hidden.dtype).T, preferred_element_type=jnp.float32)
