"""Hugging Face's optional ``tokenizers`` package, whose interface changed in version 1.0."""

import functools
import importlib
from collections.abc import Callable
from typing import Any


def ready_to_use(tokenizer: Any) -> Any:
    """From 1.0, a ``Tokenizer`` is compiled before it encodes."""
    return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer


def stream_decoder(tokenizer: Any, after: list[int]) -> Callable[[int], str | None]:
    """A function from each token that follows ``after`` to the text it completes, if any."""
    if hasattr(tokenizer, "decode_stream"):  # From 1.0.
        return tokenizer.decode_stream(after, skip_special_tokens=True).step
    decoders = importlib.import_module("tokenizers.decoders")
    return functools.partial(decoders.DecodeStream(after, skip_special_tokens=True).step, tokenizer)
