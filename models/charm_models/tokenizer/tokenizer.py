"""Text to tokens and back: UTF-8 bytes, or a Hugging Face tokenizer."""

import codecs
import contextlib
import dataclasses
import datetime
import functools
import hashlib
import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from charm_jax._base.compat import hf_tokenizers
from charm_models._base.extras import require
from charm_models.tokenizer import settings, template
from charm_models.tokenizer.template import ChatTemplate, Message

END_OF_BYTES = 256


@dataclasses.dataclass(frozen=True)
class Tokenizer:
    """``files`` holds the text of a Hugging Face tokenizer's files. Without a
    ``tokenizer.json`` among them, tokens are bytes.

    Any of ``end_tokens`` stops generation, and the first closes each document in training.
    """

    files: Mapping[str, str] = dataclasses.field(default_factory=dict, repr=False)
    end_tokens: tuple[int, ...] = (END_OF_BYTES,)

    @property
    def is_bytes(self) -> bool:
        return settings.VOCABULARY not in self.files

    @property
    def vocab_size(self) -> int:
        return END_OF_BYTES + 1 if self.is_bytes else self._backend.get_vocab_size()

    @functools.cached_property
    def fingerprint(self) -> str:
        """A hash of the vocabulary and its merges."""
        if self.is_bytes:
            return "bytes"
        model = json.loads(self.files[settings.VOCABULARY])["model"]
        return hashlib.sha256(json.dumps(model, sort_keys=True).encode()).hexdigest()[:16]

    @functools.cached_property
    def added_tokens(self) -> dict[str, int]:
        """The ids of the tokens that are matched whole, such as those that part a chat's turns."""
        description = json.loads(self.files.get(settings.VOCABULARY, "{}"))
        return {token["content"]: token["id"] for token in description.get("added_tokens", [])}

    @functools.cached_property
    def end_texts(self) -> tuple[str, ...]:
        """The end tokens, as a text spells them."""
        ends = () if self.is_bytes else self.end_tokens
        return tuple(filter(None, (self._backend.id_to_token(token) for token in ends)))

    @functools.cached_property
    def chat_templates(self) -> dict[str, str]:
        """The source of each, by its name."""
        return settings.templates(self.files)

    @functools.cached_property
    def turn_end(self) -> int | None:
        """The token with which the chat template ends the assistant's turn, if there is one."""
        chat = [{"role": "user", "content": "?"}, {"role": "assistant", "content": template.OPEN}]
        with contextlib.suppress(ValueError):  # There is no template, or it takes no such chat.
            _, found, after = self.chat_template().render(chat).rpartition(template.OPEN)
            ends = [text for text in self.added_tokens if after.lstrip().startswith(text)]
            if found and ends:
                return self.added_tokens[max(ends, key=len)]
        return None

    def with_chat_template(self, source: str) -> "Tokenizer":
        """A copy with this Jinja template in place of its own, which stops at the end of its
        turns."""
        template.check_syntax(source)
        return Tokenizer(
            settings.with_template(self.files, source), self.end_tokens
        ).with_turn_end()

    def with_turn_end(self) -> "Tokenizer":
        """A copy with `turn_end` among its end tokens. A base model's files don't list it."""
        if self.turn_end is None or self.turn_end in self.end_tokens:
            return self
        return Tokenizer(self.files, (*self.end_tokens, self.turn_end))

    def chat_template(
        self, variables: Mapping[str, object] | None = None, date: datetime.date | None = None
    ) -> ChatTemplate:
        """The template for a conversation with these variables, such as ``tools``."""
        variables, sources = variables or {}, self.chat_templates
        name = "tool_use" if variables.get("tools") and "tool_use" in sources else "default"
        if name not in sources:
            has = f"only {', '.join(sources)}, and no default" if sources else "none"
            raise ValueError(
                f"messages need a chat template, and this tokenizer has {has}; give one as"
                " --chat-template FILE, or name an instruction-tuned model as --tokenizer"
            )
        return ChatTemplate(sources[name], {**self._named_tokens, **variables}, date)

    @functools.cached_property
    def start_tokens(self) -> list[int]:
        """What the tokenizer puts before every text."""
        if self.is_bytes:
            return []
        wrapped, bare = list(self._backend.encode("a").ids), self.encode_pieces(["a"])[0]
        return wrapped[: wrapped.index(bare[0])] if len(bare) else []

    def encode(self, text: str) -> list[int]:
        """The text's tokens, after ``start_tokens`` unless the text begins with those itself."""
        tokens, start = self.encode_pieces([text])[0].tolist(), self.start_tokens
        return tokens if tokens[: len(start)] == start else start + tokens

    def encode_chat(
        self, messages: Sequence[Message], add_generation_prompt: bool = False
    ) -> list[int]:
        """A conversation's tokens, by the chat template. ``add_generation_prompt`` appends the
        header of the assistant's next turn.
        """
        template.check_messages(messages)
        text = self.chat_template().render(messages, add_generation_prompt)
        return self.encode_pieces([text])[0].tolist()

    def encode_pieces(self, pieces: Sequence[str]) -> list[np.ndarray]:
        """Each piece's tokens, without ``start_tokens``."""
        if self.is_bytes:
            return [np.frombuffer(piece.encode(), np.uint8) for piece in pieces]
        encodings = self._backend.encode_batch(list(pieces), add_special_tokens=False)
        return [np.array(encoding.ids, np.int64) for encoding in encodings]

    def decode(self, tokens: Iterable[int], skip_special_tokens: bool = True) -> str:
        ids = [int(token) for token in tokens]
        if not self.is_bytes:
            return self._backend.decode(ids, skip_special_tokens=skip_special_tokens)
        end = b"" if skip_special_tokens else b"<end>"
        parts = (bytes([token]) if token < END_OF_BYTES else end for token in ids)
        return b"".join(parts).decode(errors="replace")

    def decode_stream(self, tokens: Iterable[int], after: Sequence[int] = ()) -> Iterator[str]:
        """The text that ``tokens`` add to those of ``after``, each character once it is whole."""
        if self.is_bytes:
            data = (bytes([token]) for token in tokens if token < END_OF_BYTES)
            yield from codecs.iterdecode(data, "utf-8", "replace")
            return
        # A stream can't go on from a broken character, which a model is free to write.
        anew = functools.partial(self._stream, self.encode("a"))
        step = anew() if self.decode(after).endswith("\ufffd") else self._stream(after)
        waiting: list[int] = []
        for token in tokens:
            waiting.append(int(token))
            try:
                text = step(waiting[-1])
            except Exception:  # Before tokenizers 1.0, it raises nothing narrower.
                text, step = self.decode(waiting), anew()
            if text is not None:
                yield text
                waiting = []
        yield self.decode(waiting)

    def _stream(self, after: Sequence[int]) -> Callable[[int], str | None]:
        return hf_tokenizers.stream_decoder(self._backend, [int(token) for token in after])

    @functools.cached_property
    def _named_tokens(self) -> dict[str, str]:
        return (
            {"bos_token": "", "eos_token": ""}
            if self.is_bytes
            else settings.named_tokens(self.files)
        )

    @functools.cached_property
    def _backend(self) -> Any:  # Its class differs among versions of an optional package.
        tokenizers = require("tokenizers")
        description = json.loads(self.files[settings.VOCABULARY])
        # Some files ask to cut or pad every text to one length.
        description.update(truncation=None, padding=None)
        return hf_tokenizers.ready_to_use(tokenizers.Tokenizer.from_str(json.dumps(description)))
