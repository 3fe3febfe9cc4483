"""Text to tokens and back: UTF-8 bytes, or a Hugging Face tokenizer."""

import codecs
import dataclasses
import functools
import hashlib
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from charm_models.model.extras import require

END_OF_BYTES = 256


@dataclasses.dataclass(frozen=True)
class Tokenizer:
    """``files`` holds the text of a Hugging Face tokenizer's files. With none, tokens are bytes.

    Any of ``end_tokens`` stops generation, and the first closes each document in training.
    """

    files: Mapping[str, str] = dataclasses.field(default_factory=dict, repr=False)
    end_tokens: tuple[int, ...] = (END_OF_BYTES,)

    @property
    def vocab_size(self) -> int:
        return self._backend.get_vocab_size() if self.files else END_OF_BYTES + 1

    @functools.cached_property
    def fingerprint(self) -> str:
        text = f"{self.files.get('tokenizer.json')}{self.end_tokens}"
        return hashlib.sha256(text.encode()).hexdigest()[:16] if self.files else "bytes"

    @functools.cached_property
    def start_tokens(self) -> list[int]:
        """What the tokenizer puts before every text."""
        if not self.files:
            return []
        wrapped, bare = list(self._backend.encode("a").ids), self.encode_pieces(["a"])[0]
        return wrapped[: wrapped.index(bare[0])] if len(bare) else []

    def encode(self, text: str) -> list[int]:
        return self.start_tokens + self.encode_pieces([text])[0].tolist()

    def encode_pieces(self, pieces: Sequence[str]) -> list[np.ndarray]:
        """Each piece's tokens, without ``start_tokens``."""
        if not self.files:
            return [np.frombuffer(piece.encode(), np.uint8) for piece in pieces]
        encodings = self._backend.encode_batch(list(pieces), add_special_tokens=False)
        return [np.array(encoding.ids, np.int64) for encoding in encodings]

    def decode(self, tokens: Iterable[int]) -> str:
        return "".join(self.decode_stream(tokens))

    def decode_stream(self, tokens: Iterable[int], after: Sequence[int] = ()) -> Iterator[str]:
        """The text that ``tokens`` add to those of ``after``, each character once it is whole."""
        if not self.files:
            data = (bytes([token]) for token in tokens if token < END_OF_BYTES)
            yield from codecs.iterdecode(data, "utf-8", "replace")
            return
        # Whether a token starts with a space can depend on the ones before it.
        seen = list(after[-8:])
        text = shown = self._backend.decode(seen)
        for token in tokens:
            seen.append(int(token))
            text = self._backend.decode(seen)
            if not text.endswith("\ufffd"):
                yield text[len(shown) :]
                seen = seen[-8:]
                text = shown = self._backend.decode(seen)
        yield text[len(shown) :]

    @functools.cached_property
    def _backend(self) -> Any:  # Its class differs among versions of an optional package.
        tokenizers = require("tokenizers")
        description = json.loads(self.files["tokenizer.json"])
        # Some files ask to cut or pad every text to one length.
        description.update(truncation=None, padding=None)
        backend = tokenizers.Tokenizer.from_str(json.dumps(description))
        return backend.compile() if hasattr(backend, "compile") else backend  # From tokenizers 1.0.
