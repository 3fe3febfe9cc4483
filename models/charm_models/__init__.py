"""A GPT on ``charm_jax`` and ``cais_jax``: pretrained weights, training and sampling."""

from charm_models.config import ModelConfig, RotaryScaling, preset
from charm_models.generation import generate
from charm_models.gpt import GPT
from charm_models.pretrained import from_pretrained, load_tokenizer, save_pretrained
from charm_models.step import build_step
from charm_models.tokenizer import Tokenizer

__all__ = [
    "GPT",
    "ModelConfig",
    "RotaryScaling",
    "Tokenizer",
    "build_step",
    "from_pretrained",
    "generate",
    "load_tokenizer",
    "preset",
    "save_pretrained",
]
