"""Checks that no text of a record is silently dropped, by its format or by the chat template.

Each string of the record is looked for in the text that is tokenized. What is missing is reported
with its size, or refused if it should have counted in the loss.
"""

import functools
import json
import re
from collections.abc import Collection, Iterator, Mapping, Sequence

from charm_models.data.documents import Diagnostics
from charm_models.tokenizer.template import REASONING, Message
from charm_models.tokenizer.turns import Transcript

# Fields about a record, which no one expects a model to be trained on.
METADATA = re.compile(
    r"(.*[_ -])?(ids?|uu?id|idx|index|hash|sources?|origin|datasets?|subset|split|urls?|links?|path"
    r"|file|dump|licen[cs]es?|lang|language|categor(y|ies)|domain|topics?|tags?|labels?|type|role"
    r"|date|time|timestamp|created|updated|at|authors?|model|generator|version|name|quality"
    r"|difficulty|meta|metadata|info)|filename"
)
# Elsewhere, one word in ASCII is taken for a label.
CONTENT = re.compile(
    r"(.*_)?(text|content|value|input|context|instruction|prompt|question|system|output|answer"
    r"|response|completion|solution|reasoning|thinking|hint|chosen|rejected|choices|options|history"
    r"|tools|documents|image|audio|video)s?"
)
LABEL = re.compile(r"[!-~]*")
# Templates trim lines, and write their own tags around reasoning.
BREAKS = re.compile(r"[\r\n]+|</?\w+>")
MAX_WARNINGS = 50


def check_fields(
    fields: Mapping[str, object], text: str, place: str, diagnostics: Diagnostics
) -> None:
    """Reports those of a record's or a message's ``fields`` that ``text`` lacks."""
    for name, value in fields.items():
        if value and not is_metadata(name):
            strings = [s for s in _strings(value) if _is_content(name) or not LABEL.fullmatch(s)]
            _report(f"the field {name!r:.60}", _missing(strings, text), place, diagnostics)


def check_conversation(
    messages: Sequence[Message],
    skipped: Collection[int],
    transcript: Transcript,
    place: str,
    diagnostics: Diagnostics,
) -> None:
    """Reports or refuses the text of ``messages`` that the transcript lacks. ``skipped`` has the
    indices of the answers that don't count in the loss.
    """
    text, edges = transcript.text, [0, *(edge for span in transcript.spans for edge in span)]
    parts = [text[a:b] for a, b in zip(edges, [*edges[1:], len(text)], strict=True)]
    context = "\n".join(parts[::2])
    answers = text if transcript.from_blocks else "\n".join(parts[1::2])
    last = max((n for n, m in enumerate(messages) if m["role"] in ("user", "assistant")), default=0)
    for number, message in enumerate(messages):
        counts = message["role"] == "assistant" and number > 0 and number not in skipped
        within = answers if counts else text if message["role"] == "assistant" else context
        for what, strings in _parts(message).items():
            if not (size := _missing(strings, within)):
                continue
            if what == "reasoning" and number < last:
                _report(
                    "the reasoning of earlier turns", size, place, diagnostics, by_template=True
                )
            elif counts:
                raise ValueError(
                    f"the chat template leaves out the {what} of message {number + 1} ({size:,}"
                    " characters), which should count in the loss; give a template that writes"
                    " it as --chat-template, or take it out of the data"
                )
            else:
                whose = f"the {what} of {message['role']!r:.40} messages"
                _report(whose, size, place, diagnostics, by_template=True)
        rest = {k: v for k, v in message.items() if k not in ("content", "tool_calls", *REASONING)}
        check_fields(rest, text, place, diagnostics)


@functools.lru_cache(1024)
def is_metadata(name: str) -> bool:
    return bool(METADATA.fullmatch(re.sub("(?<=[a-z])(?=[A-Z])", "_", name).lower()))


@functools.lru_cache(1024)
def _is_content(name: str) -> bool:
    return bool(CONTENT.fullmatch(name.lower()))


def _parts(message: Message) -> dict[str, list[str]]:
    content, reasoning = message.get("content", ""), ""
    if message["role"] == "assistant":
        reasoning, _, content = content.rpartition("</think>")
    functions = [call["function"] for call in message.get("tool_calls", ())]
    return {
        "text": [content],
        "reasoning": [reasoning, *{s for name in REASONING for s in _strings(message.get(name))}],
        "tool calls": [s for f in functions for s in _strings([f["name"], f["arguments"]], True)],
    }


def _strings(value: object, with_keys: bool = False) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list):
        for item in value:
            yield from _strings(item, with_keys)
    elif isinstance(value, dict):
        for key, item in value.items():
            if with_keys:
                yield from _strings([key, item], True)
            elif key == "name" or not is_metadata(str(key)):
                yield from _strings(item)


def _missing(strings: Sequence[str], text: str) -> int:
    """How many of their characters ``text`` lacks, be they written plainly or in quotes."""

    def is_there(part: str) -> bool:
        return part in text or any(
            quoted[1:-1] in text
            for quoted in (json.dumps(part, ensure_ascii=False), json.dumps(part), repr(part))
        )

    parts = (part.strip() for s in strings if s not in text for part in BREAKS.split(s))
    return sum(len(part) for part in parts if not is_there(part))


def _report(
    what: str, size: int, place: str, diagnostics: Diagnostics, by_template: bool = False
) -> None:
    if size:
        message = f"the chat template leaves out {what}" if by_template else f"{what} is left out"
        if message not in diagnostics.warnings and len(diagnostics.warnings) >= MAX_WARNINGS:
            message = "other text is left out"
        diagnostics.warn(message, place, {"characters": size})
