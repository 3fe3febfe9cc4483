"""Tokenizes documents into the stored form of `token_file`, with its flags."""

import dataclasses
import datetime
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from charm_models.data import dropped_text, long_text, readers, records
from charm_models.data.documents import (
    Conversation,
    Diagnostics,
    Document,
    PromptCompletion,
    Text,
    TokenRow,
    TokenStream,
)
from charm_models.data.token_file import MAX_TOKEN, START, UNCOUNTED, WHOLE
from charm_models.tokenizer.tokenizer import Tokenizer
from charm_models.tokenizer.turns import Span, transcribe

CHARACTERS_AT_ONCE = 1 << 20
ROLES = {"system", "developer", "user", "assistant", "tool"}
NOTHING_COUNTS = "no token counts in the loss, as without an assistant's turn, so skipped"
NO_END = "the chat template ends no answer with an end token, so one is added after the last"
END_UNCOUNTED = (
    "the template's generation blocks hold no end token, so the model won't learn to stop"
)


class ShortText(NamedTuple):
    """A text that is short enough to tokenize in one piece.

    ``spans`` are the ranges of characters that count in the loss, or None for all. The two flags
    say whether start tokens and an end token are still to be added.
    """

    text: str
    spans: Sequence[Span] | None
    needs_start: bool
    needs_end: bool
    place: str


@dataclasses.dataclass(frozen=True)
class Encoder:
    tokenizer: Tokenizer
    vocab_size: int
    diagnostics: Diagnostics
    date: datetime.date

    def blocks(self, documents: Iterable[Document]) -> Iterator[np.ndarray]:
        group: list[ShortText] = []
        size = 0
        for document in documents:
            prepared = self._prepare(document)
            if isinstance(prepared, ShortText):
                group.append(prepared)
                size += len(prepared.text) + 100  # Short texts cost memory too.
                if size < CHARACTERS_AT_ONCE:
                    continue
            yield from self._group(group)
            group, size = [], 0
            if not isinstance(prepared, ShortText):
                yield from prepared
        yield from self._group(group)

    def _prepare(self, document: Document) -> ShortText | Iterator[np.ndarray]:
        match document:
            case Text(text, place):
                self.diagnostics.saw("text")
                chunks = self._chunks([text] if isinstance(text, str) else text)
                first, second = next(chunks), next(chunks, None)
                if second is None:
                    return ShortText(first, None, True, True, place)
                return self._long(itertools.chain([first, second], chunks), place)
            case PromptCompletion(prompt, completion, place):
                self.diagnostics.saw("prompts and completions")
                text = prompt + self._trimmed(completion)
                return ShortText(
                    text, [(len(prompt), len(text))] * bool(completion), True, True, place
                )
            case Conversation(plain=PromptCompletion() as pair) if (
                not self.tokenizer.chat_templates
            ):
                text = pair.prompt + pair.completion
                dropped_text.check_fields(document.rest, text, pair.place, self.diagnostics)
                return self._prepare(pair)
            case Conversation():
                self.diagnostics.saw("conversations")
                try:
                    return self._conversation(document)
                except ValueError as error:
                    raise ValueError(f"{document.place}: {error}") from error
        self.diagnostics.saw("token ids")
        return self._row(document) if isinstance(document, TokenRow) else self._stream(document)

    def _conversation(self, conversation: Conversation) -> ShortText:
        given, skipped, variables, rest, place, _ = conversation
        if any(message["role"] not in ROLES for message in given):
            self.diagnostics.warn("a role is unusual; only turns of 'assistant' count", place)
        template, stops = (
            self.tokenizer.chat_template(variables, self.date),
            self.tokenizer.end_texts,
        )
        transcript = transcribe(template, template.adapt_messages(given), stops, skipped)
        text, spans, _ = transcript
        if records.SURROGATE.search(text):
            raise ValueError("a message has half of a surrogate pair; fix or drop the line")
        dropped_text.check_conversation(given, skipped, transcript, place, self.diagnostics)
        dropped_text.check_fields(rest, text, place, self.diagnostics)
        start, end = spans[-1] if spans else (0, 0)
        needs_end = bool(spans) and not any(stop in text[start:] for stop in stops)
        if needs_end and not text[end:].strip():
            self.diagnostics.warn(NO_END, place)
            return ShortText(text, spans, False, True, place)
        if transcript.from_blocks and spans and not any(stop in text[start:end] for stop in stops):
            self.diagnostics.warn(END_UNCOUNTED, place)
        return ShortText(text, spans, False, False, place)

    def _group(self, group: Sequence[ShortText]) -> Iterator[np.ndarray]:
        """Tokenizes many texts in one call, which keeps the tokenizer's threads busy."""
        encoded = self.tokenizer.encode_pieces([short.text for short in group]) if group else []
        for short, tokens in zip(group, encoded, strict=True):
            if short.spans is not None:
                yield from self._supervised(short, tokens)
            elif len(tokens):
                stored = self._stored(np.concatenate(self._wrapped(tokens)), short.place)
                stored[0] |= START
                yield stored

    def _supervised(self, short: ShortText, tokens: np.ndarray) -> Iterator[np.ndarray]:
        edges = [edge for span in short.spans or () for edge in span]
        cuts = itertools.pairwise([0, *edges, len(short.text)])
        parts = self.tokenizer.encode_pieces([short.text[a:b] for a, b in cuts])
        if np.array_equal(np.concatenate(parts), tokens):
            counts = np.cumsum([len(part) for part in parts[:-1]], dtype=int).tolist()
        else:  # A token crosses an edge, or the tokenizer marks the start of each text.
            before = (self.tokenizer.encode_pieces([short.text[:edge]])[0] for edge in edges)
            counts = [long_text.common_start(part, tokens) for part in before]
        counted = np.zeros(len(tokens), bool)
        for start, stop in zip(counts[::2], counts[1::2], strict=True):
            counted[start:stop] = True
        if short.needs_end and edges:
            opening, _, closing = self._wrapped(tokens)
            opening = opening if short.needs_start else opening[:0]
            counted = np.pad(counted, (len(opening), len(closing)), constant_values=(False, True))
            tokens = np.concatenate([opening, tokens, closing])
        yield from self._unsplit(tokens, counted, short.place)

    def _unsplit(self, tokens: np.ndarray, counted: np.ndarray, place: str) -> Iterator[np.ndarray]:
        if not counted[1:].any():  # Nothing predicts the first.
            self.diagnostics.warn(NOTHING_COUNTS, place)
            return
        stored = self._stored(tokens, place)
        stored[1:][~counted[1:]] |= UNCOUNTED
        stored[0] |= START | WHOLE
        yield stored

    def _row(self, row: TokenRow) -> Iterator[np.ndarray]:
        tokens, counted, place = row
        ends = self._is_end(tokens)
        if counted is not None:
            yield from self._unsplit(tokens, counted, place)
        elif ends[:-1].any():
            # Without a mask, a run of end tokens at either edge is padding, and one of it is kept.
            (words,) = np.nonzero(~ends)
            kept = tokens[max(words[0] - 1, 0) : words[-1] + 2] if len(words) else tokens[:0]
            yield from self._unsplit(kept, np.ones(len(kept), bool), place)
        elif len(tokens):
            stored = self._stored(tokens, place)
            stored[0] |= START
            yield stored

    def _stream(self, stream: TokenStream) -> Iterator[np.ndarray]:
        ended = True
        for tokens in stream.blocks:
            stored, ends = self._stored(tokens, stream.place), self._is_end(tokens)
            stored[np.append(ended, ends[:-1])] |= START
            ended = ends[-1]
            yield stored

    def _long(self, chunks: Iterator[str], place: str) -> Iterator[np.ndarray]:
        last = None
        for tokens in filter(len, long_text.encode(self.tokenizer, chunks)):
            first, last = last is None, tokens
            stored = self._stored(
                np.append(self._opening(tokens), tokens) if first else tokens, place
            )
            stored[0] |= START * first
            yield stored
        if last is not None and len(closing := self._closing(last)):
            yield self._stored(closing, place)

    def _chunks(self, blocks: Iterable[str]) -> Iterator[str]:
        """The same text in pieces of one size, and at least one."""
        held, size = "", readers.PIECE
        for block in blocks:
            held += block
            stop = max(len(held) - long_text.OVERLAP, 0) // size * size
            yield from (held[start : start + size] for start in range(0, stop, size))
            held = held[stop:]
        yield self._trimmed(held)

    def _trimmed(self, text: str) -> str:
        """Strips whitespace after a spelled-out end token, or a second one would be added."""
        return text.rstrip() if text.rstrip().endswith(self.tokenizer.end_texts[:1]) else text

    def _wrapped(self, tokens: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        return self._opening(tokens), tokens, self._closing(tokens)

    def _opening(self, tokens: np.ndarray) -> np.ndarray:
        start = self.tokenizer.start_tokens
        return self._unless_there(start, tokens[: len(start)])

    def _closing(self, tokens: np.ndarray) -> np.ndarray:
        return self._unless_there(list(self.tokenizer.end_tokens[:1]), tokens[-1:])

    def _unless_there(self, special: list[int], found: np.ndarray) -> np.ndarray:
        return np.array([] if found.tolist() == special else special, np.int64)

    def _is_end(self, tokens: np.ndarray) -> np.ndarray:
        """Which ids end a document. None do under the byte tokenizer, which did not make these
        ids."""
        ends = () if self.tokenizer.is_bytes else self.tokenizer.end_tokens
        return tokens == ends[0] if ends else np.zeros(len(tokens), bool)

    def _stored(self, tokens: np.ndarray, place: str) -> np.ndarray:
        limit = min(self.vocab_size, MAX_TOKEN + 1)
        if tokens.min() < 0 or tokens.max() >= limit:
            worst = tokens.min() if tokens.min() < 0 else tokens.max()
            raise ValueError(
                f"{place}: token {worst} is outside the model's 0 to {limit - 1};"
                " use the model's own tokenizer, or a larger --vocab-size"
            )
        return 2 * tokens.astype(np.uint32)
