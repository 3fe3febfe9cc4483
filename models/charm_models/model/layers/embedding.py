"""The token embedding, learned positions, and the unembedding that gives the logits."""

import math

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from charm_models.model.config import ModelConfig
from charm_models.model.layers.context import Context
from charm_models.model.layers.projections import INITIAL_STDDEV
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
        """``[B/d, T/(s·t)] -> [B/d, T/(s·t), D]``"""
        x, positions = self.tokens[...][tokens].astype(jnp.float32), context.positions
        if self.token_deltas is not None:
            is_row = (tokens[..., None] == np.array(self.lora_tokens)).astype(jnp.float32)
            x += jnp.matmul(is_row, self.token_deltas[...], precision="highest")
        if self.config.features.scaled_embeddings:
            x *= math.sqrt(self.config.width)
        if self.positions is not None:
            assert positions is not None
            own = positions if context.decoding else self.parallel.local_tokens(positions)
            x += jnp.take(self.positions[...], own, 0, mode="clip")  # Only padding lies past it.
        return self.parallel.vary(x.astype(self.parallel.dtype))

    @property
    def output_table(self) -> Array:
        """The ``[V, D]`` unembedding, with any rows that LoRA has trained."""
        table, deltas = self.tokens, self.token_deltas
        if self.unembedding is not None:
            table, deltas = self.unembedding, self.unembedding_deltas
        if deltas is None:
            return table[...]
        return table[...].astype(jnp.float32).at[np.array(self.lora_tokens)].add(deltas[...])


def logits(hidden: Array, table: Array) -> Array:
    return jnp.matmul(hidden, table.astype(hidden.dtype).T, preferred_element_type=jnp.float32)
