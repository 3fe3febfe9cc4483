"""Text to tokens and back: UTF-8 bytes, or a Hugging Face tokenizer."""

import codecs
import dataclasses
import functools
import hashlib
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from charm_models import hub

FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "generation_config.json",
    "chat_template.jinja",
)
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
    def _backend(self) -> Any:
        tokenizers = hub.require("tokenizers")
        description = json.loads(self.files["tokenizer.json"])
        # Some files ask to cut or pad every text to one length.
        description.update(truncation=None, padding=None)
        backend = tokenizers.Tokenizer.from_str(json.dumps(description))
        return backend.compile() if hasattr(backend, "compile") else backend  # From tokenizers 1.0.


def load_hf_tokenizer(source: str | Path) -> Tokenizer:
    """That of a model in a folder or on the Hugging Face hub."""
    folder = hub.fetch(source, "config.json", *FILES)
    if not (folder / "tokenizer.json").is_file():
        if _settings(folder, "config.json").get("charm_tokenizer") == "bytes":
            return Tokenizer()
        raise ValueError(
            f"{source} has no tokenizer.json; name a model that has one, or bytes, as the tokenizer"
        )
    hub.require("tokenizers")
    present = [folder / name for name in FILES if (folder / name).is_file()]
    try:
        files = {path.name: path.read_text("utf-8-sig") for path in present}
        backend = Tokenizer(files)._backend
    except Exception as error:  # The tokenizers library raises nothing narrower.
        raise ValueError(
            f"can't read the tokenizer of {source} ({error}); fix or download it again"
        ) from error
    return Tokenizer(files, _end_tokens(folder, backend))


def _end_tokens(folder: Path, backend: Any) -> tuple[int, ...]:
    name = _settings(folder, "tokenizer_config.json").get("eos_token")
    name = name.get("content") if isinstance(name, dict) else name
    tokens = [backend.token_to_id(name)] if name else []
    for file in ("generation_config.json", "config.json"):
        listed = _settings(folder, file).get("eos_token_id")
        tokens += listed if isinstance(listed, list) else [listed]
    return tuple(dict.fromkeys(token for token in tokens if token is not None))


def _settings(folder: Path, name: str) -> dict[str, Any]:
    return hub.read_json(folder / name) if (folder / name).is_file() else {}
