"""Finds the assistant's turns in the text that a chat template makes of a conversation.

A turn starts where the prompt that asks for it ends. Many templates write a message otherwise once
another follows it, so that prompt need not be the beginning of the whole conversation's text.
"""

import bisect
import contextlib
import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

from charm_models.tokenizer.template import CLOSE, GENERATION_TAG, OPEN, ChatTemplate, Message

Span = tuple[int, int]
TAG = re.compile(r"<[^<>\s]+>")


class Transcript(NamedTuple):
    """A conversation's text, and the ``spans`` of its characters that count in the loss.
    ``from_blocks`` says that the template marked them itself."""

    text: str
    spans: list[Span]
    from_blocks: bool = False


def transcribe(
    template: ChatTemplate,
    messages: Sequence[Message],
    stops: Sequence[str],
    skipped: Collection[int] = (),
) -> Transcript:
    """Renders a conversation, and finds the assistant's turns but those in ``skipped``.

    The template's ``generation`` blocks say where a turn is. Without them, a turn runs from after
    its header through the one of ``stops`` that ends it.
    """
    text = template.render(messages)
    answers = [n for n, message in enumerate(messages) if n and message["role"] == "assistant"]
    blocks = _generation_blocks(template, messages, text)
    if blocks is not None and not skipped:
        return Transcript(text, blocks, True)
    if blocks is None and answers:
        text = _as_last_asked(template, messages[: answers[-1]], text)
    spans, done = [], 0
    for number in answers:
        start = _start(template, messages[:number], text, done, stops)
        done = _end(template.render(messages[: number + 1]), text, start, stops)
        if number in skipped and start == done:
            raise ValueError("the chat template joins turns, so none can be left out")
        spans += [(start, done)] * (number not in skipped and start < done)
    if blocks is None:
        return Transcript(text, spans)
    return Transcript(
        text, [b for b in blocks if any(a < b[1] and b[0] < z for a, z in spans)], True
    )


def _generation_blocks(
    template: ChatTemplate, messages: Sequence[Message], text: str
) -> list[Span] | None:
    if not GENERATION_TAG.search(template.source):
        return None
    marked = template.render(messages, marked=True)
    if re.sub(f"[{OPEN}{CLOSE}]", "", marked) != text:
        return None
    blocks = enumerate(re.finditer(f"(?s){OPEN}.*?{CLOSE}", marked))
    return [(block.start() - 2 * n, block.end() - 2 * n - 2) for n, block in blocks]


def _as_last_asked(template: ChatTemplate, before: Sequence[Message], text: str) -> str:
    """Mistral's templates write the system message only while an answer is awaited. The model is
    to see it, so the text then begins as the prompt for the last answer does."""
    contents = [m["content"].strip() for m in before if m["role"] in ("system", "developer")]
    if not any(contents):
        return text
    asked = template.render(before)
    if all(text.count(content) >= asked.count(content) for content in contents if content):
        return text
    return asked + text[_locate(asked, text, 0, last=True) :]


def _start(
    template: ChatTemplate, before: Sequence[Message], text: str, after: int, stops: Sequence[str]
) -> int:
    prompt = template.render(before, add_generation_prompt=True)
    if text.startswith(prompt):
        return len(prompt)
    turns = _shared(prompt, template.render(before))
    # A later turn may repeat this one's question, but lies past one more of the stops.
    stop = re.compile("|".join(map(re.escape, stops)) or "$^")
    later = [found.start() for found in stop.finditer(text)][len(stop.findall(turns)) :]
    within = text[: later[0]] if later and later[0] >= after else text
    at, header = _locate(turns, within, after), prompt[len(turns) :]
    shared = _shared(header, text[at : at + len(header)])
    if shared != header:  # It opens the answer, as with <think>, and the answer opens otherwise.
        shared = re.sub(r"<[^<>\s]*$", "", shared)
    return at + len(shared)


def _end(through: str, text: str, start: int, stops: Sequence[str]) -> int:
    """Where the turn at ``start`` ends in ``text``. ``through`` is the conversation rendered up to
    it.
    """
    if text.startswith(through):
        ends = [at + len(stop) for stop in stops if (at := through.rfind(stop, start)) >= 0]
        return max(ends, default=max(len(through), start))
    ends = [at + len(stop) for stop in stops if (at := text.find(stop, start)) >= 0]
    if not ends:
        return _locate(through, text, start)
    # Some templates close the last turn with a stop, and the others with another tag.
    closing = max(through.rfind(stop) for stop in stops)
    with contextlib.suppress(ValueError):
        at = _locate(through[:closing], text[: min(ends)], start)
        if at > start and (tag := TAG.match(text, at, min(ends))):
            return tag.end()
    return min(ends)


def _shared(first: str, second: str) -> str:
    """Their common beginning."""
    sizes = range(1, len(first) + 1)
    return first[: bisect.bisect(sizes, False, key=lambda n: not second.startswith(first[:n]))]


def _locate(part: str, text: str, after: int, last: bool = False) -> int:
    """Where ``part`` ends in ``text``, which may word its beginning otherwise: the first place from
    ``after`` on, or the ``last``, at which the longest ending of ``part`` ends."""
    if text.startswith(part):
        return max(len(part), after)
    if (shared := len(_shared(part, text))) >= after and not last and text.endswith(part[shared:]):
        return shared  # The rest is what the template ends every text with.

    def find(size: int) -> int:
        return (text.rfind if last else text.find)(part[-size:], max(after - size, 0))

    size = bisect.bisect(range(1, len(part) + 1), False, key=lambda size: find(size) < 0)
    if not size:
        raise ValueError(
            "the chat template rewrites earlier turns so that an answer can't be found in its"
            " text; mark the answers with {% generation %} in a copy, given as --chat-template"
        )
    return find(size) + size
