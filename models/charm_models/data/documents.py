"""The kinds of document that files are read into, before they are tokenized.

Each has a ``place``, its file and line, for messages. A token "counts" if it is a target of the
loss.
"""

import collections
import dataclasses
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from charm_models.tokenizer.template import Message


class Text(NamedTuple):
    """Plain text, of which every token counts. A long text may come in blocks."""

    text: str | Iterable[str]
    place: str


class PromptCompletion(NamedTuple):
    """A prompt and its completion. Only the completion counts."""

    prompt: str
    completion: str
    place: str


class Conversation(NamedTuple):
    """A chat. The assistant's turns count, except the messages whose indices are in ``skipped``.

    ``variables`` go to the chat template, and ``rest`` has the record's other fields. ``plain`` is
    the same record as a prompt and a completion, for a tokenizer that has no template.
    """

    messages: Sequence[Message]
    skipped: Collection[int]
    variables: Mapping[str, object]
    rest: Mapping[str, object]
    place: str
    plain: PromptCompletion | None = None


class TokenRow(NamedTuple):
    """One document's token ids. ``counted`` is its loss mask, or None if it has none."""

    tokens: np.ndarray
    counted: np.ndarray | None
    place: str


class TokenStream(NamedTuple):
    """The token ids of many documents, separated only by end tokens."""

    blocks: Iterable[np.ndarray]
    place: str


Document = Text | PromptCompletion | Conversation | TokenRow | TokenStream


@dataclasses.dataclass(frozen=True)
class ReadOptions:
    """The user's flags for reading files. What is None is detected from each file."""

    field: str | None = None
    format: str | None = None
    token_dtype: str | None = None


@dataclasses.dataclass
class Diagnostics:
    """What to tell the user about the data that was read.

    ``kinds`` lists the kinds of document seen. ``warnings`` maps each message to its count and its
    first place, and ``amounts`` to the total it concerns in each unit, such as characters.
    """

    kinds: list[str] = dataclasses.field(default_factory=list)
    warnings: dict[str, tuple[int, str]] = dataclasses.field(default_factory=dict)
    amounts: dict[str, dict[str, int]] = dataclasses.field(default_factory=dict)

    def saw(self, kind: str) -> None:
        if kind not in self.kinds:
            self.kinds.append(kind)

    def warn(self, message: str, place: object, amounts: Mapping[str, int] | None = None) -> None:
        count, first = self.warnings.get(message, (0, str(place)))
        self.warnings[message] = count + 1, first
        if amounts:
            totals = collections.Counter(self.amounts.get(message))
            totals.update(amounts)
            self.amounts[message] = dict(totals)

    def lines(self) -> list[str]:
        lines = []
        for message, (count, first) in self.warnings.items():
            places = first + f" and {count - 1:,} more" * (count > 1)
            sizes = ", ".join(f"{n:,} {unit}" for unit, n in self.amounts.get(message, {}).items())
            lines.append(f"{places}: {message}" + f" ({sizes})" * bool(sizes))
        return lines

    def __add__(self, other: "Diagnostics") -> "Diagnostics":
        return Diagnostics(
            self.kinds + other.kinds,
            self.warnings | other.warnings,
            self.amounts | other.amounts,
        )
