"""A GPT built on ``charm_jax`` and ``cais_jax``, with pretrained weights, training and sampling.

Start with `model/`, which is the GPT itself. Below it, `parallel/` shards weights and batches over
a mesh, and `tokenizer/` turns text into tokens. Above it, `data/` reads corpora and `hf/` reads and
writes Hugging Face's files. `training/` joins them all into a training run.
"""

from charm_models.hf.export import save_pretrained
from charm_models.model.config import ModelConfig, preset
from charm_models.model.generation import generate, generate_batch
from charm_models.model.gpt import GPT
from charm_models.model.layers.attention import Attention
from charm_models.model.layers.block import Block
from charm_models.model.layers.context import Context
from charm_models.model.layers.linear_attention import LinearAttention
from charm_models.model.layers.mlp import MLP
from charm_models.model.layers.norm import Norm
from charm_models.model.log_probabilities import log_probabilities
from charm_models.model.lora import add_lora, merge_lora
from charm_models.model.rotary import RotaryScaling, YaRN
from charm_models.tokenizer.tokenizer import Tokenizer
from charm_models.training.pretrained import from_pretrained, load_tokenizer
from charm_models.training.step import build_step
from charm_models.training.trainer import Trainer

__all__ = [
    "GPT",
    "MLP",
    "Attention",
    "Block",
    "Context",
    "LinearAttention",
    "ModelConfig",
    "Norm",
    "RotaryScaling",
    "Tokenizer",
    "Trainer",
    "YaRN",
    "add_lora",
    "build_step",
    "from_pretrained",
    "generate",
    "generate_batch",
    "load_tokenizer",
    "log_probabilities",
    "merge_lora",
    "preset",
    "save_pretrained",
]
