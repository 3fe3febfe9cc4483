"""A GPT on ``charm_jax`` and ``cais_jax``: pretrained weights, training and sampling."""

from charm_models.hf.export import save_pretrained
from charm_models.model.config import ModelConfig, RotaryScaling, preset
from charm_models.model.generation import generate
from charm_models.model.gpt import GPT
from charm_models.model.tokenizer import Tokenizer
from charm_models.training.pretrained import from_pretrained, load_tokenizer
from charm_models.training.step import build_step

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
