"""Imports the optional packages, with an error that says how to install them."""

import importlib
from types import ModuleType


def require(package: str) -> ModuleType:
    """Imports a package of the ``hf`` extra."""
    try:
        return importlib.import_module(package)
    except ImportError as error:
        raise ValueError(
            f"pretrained models and tokenizers need {package};"
            ' run pip install ".[hf]" in a clone of charm-jax'
        ) from error
