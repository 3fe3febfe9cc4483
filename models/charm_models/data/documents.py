"""What a file is read into, before it is tokenized. ``place`` says where, for errors."""

import collections
import dataclasses
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from charm_models.tokenizer.template import Message


class Text(NamedTuple):
    """Every token counts. A long text may come in blocks."""

    text: str | Iterable[str]
    place: str


class Pair(NamedTuple):
    """The completion counts."""

    prompt: str
    completion: str
    place: str


class Conversation(NamedTuple):
    """The assistant's turns count, but for the messages whose numbers are ``skipped``.

    ``variables`` go to the template, and ``rest`` has the record's other fields. An instruction and
    its answer are ``plain`` for a tokenizer that has no template.
    """

    messages: Sequence[Message]
    skipped: Collection[int]
    variables: Mapping[str, object]
    rest: Mapping[str, object]
    place: str
    plain: Pair | None = None


class Row(NamedTuple):
    """One document's token ids. Without masks beside them, ``counted`` is ``None``."""

    tokens: np.ndarray
    counted: np.ndarray | None
    place: str


class Stream(NamedTuple):
    """Token ids in which only end tokens part the documents."""

    blocks: Iterable[np.ndarray]
    place: str


Document = Text | Pair | Conversation | Row | Stream


@dataclasses.dataclass(frozen=True)
class Reading:
    """What the user has said of the files. The rest is told from their names and contents."""

    field: str | None = None
    format: str | None = None
    token_dtype: str | None = None


@dataclasses.dataclass
class Findings:
    """What the user should hear of a reading.

    ``warnings`` has, for each, how often it arose and its first place, and ``amounts`` how much it
    concerns, by unit.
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

    def __add__(self, other: "Findings") -> "Findings":
        return Findings(
            self.kinds + other.kinds,
            self.warnings | other.warnings,
            self.amounts | other.amounts,
        )
