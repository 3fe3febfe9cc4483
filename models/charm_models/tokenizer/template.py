"""A model's chat template. It comes with the model, so it runs in Jinja's sandbox."""

import dataclasses
import datetime
import functools
import json
import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

from charm_models.extras import require

if TYPE_CHECKING:
    import jinja2

Message = Mapping[str, Any]  # A JSON object with a role and, usually, content.
MOST_MESSAGES = 1000
REASONING = ("reasoning_content", "thinking", "reasoning")  # Templates read the first two.
GENERATION_TAG = re.compile(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})")
# Unicode keeps these two for a program's own use.
OPEN, CLOSE = "\ufdd0", "\ufdd1"


@dataclasses.dataclass(frozen=True)
class ChatTemplate:
    """``source`` is Jinja, and ``variables`` are such as ``eos_token`` and ``tools``. A template
    that writes the date gets ``date``, or else today's."""

    source: str
    variables: Mapping[str, object]
    date: datetime.date | None = None

    def render(
        self, messages: Sequence[Message], add_generation_prompt: bool = False, marked: bool = False
    ) -> str:
        """The text that ``transformers`` gives. If ``marked``, each of the template's
        ``generation`` blocks stands between `OPEN` and `CLOSE`."""
        require("jinja2")
        today = (self.date or datetime.datetime.now()).strftime
        given = {"tools": None, "documents": None, "strftime_now": today, **self.variables}
        turns = [_as_templates_read(message) for message in messages]
        try:
            template = _compiled(self.source, marked)
            return template.render(
                given, messages=turns, add_generation_prompt=add_generation_prompt
            )
        except Exception as error:  # A template is a program, and can fail in any way.
            has_calls = any("tool_calls" in turn for turn in turns)
            if has_calls and "tool_calls" not in self.source:
                error.args = ("it has no place for tool calls",)
            raise ValueError(
                f"the chat template failed ({error}); give messages that it takes, or another"
                " template as --chat-template"
            ) from error

    def suited(self, messages: Sequence[Message]) -> list[Message]:
        """The same conversation, in the terms that this template knows."""
        result = [dict(message) for message in messages]
        for message in result:
            if message["role"] == "developer" and "developer" not in self.source:
                message["role"] = "system"
            if message.get("tool_calls") and _takes_arguments_as_text(self.source):
                message["tool_calls"] = list(map(_with_text_arguments, message["tool_calls"]))
        if "tool_call_id" in self.source:
            _number_calls(result)
        return list(result)


def check_messages(messages: object) -> None:
    form = 'give a list such as [{"role": "user", "content": "..."}]'
    if not isinstance(messages, list | tuple) or not messages:
        raise ValueError(f"the messages are {messages!r:.40}; {form}")
    if len(messages) > MOST_MESSAGES:
        raise ValueError(f"{len(messages):,} messages are over {MOST_MESSAGES:,}; split them")
    for number, message in enumerate(messages, 1):
        if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
            raise ValueError(f"message {number} has no role; {form}")
        if not (isinstance(message.get("content"), str | list) or message.get("tool_calls")):
            raise ValueError(f"message {number} has no text as its content; {form}")


def check_syntax(source: str) -> None:
    jinja = require("jinja2")
    try:
        _compiled(source, False)
    except jinja.TemplateSyntaxError as error:
        raise ValueError(f"line {error.lineno} is not valid Jinja ({error.message})") from error
    if "messages" not in source or "{%" not in source or source.lstrip().startswith('{"'):
        raise ValueError("it is no Jinja template that loops over messages")


def _as_templates_read(message: Message) -> Message:
    """A table gives every message every key, and templates ask whether a key is there."""
    present = {key: value for key, value in message.items() if value is not None}
    for name in REASONING:
        if name in present:
            return {"thinking": present[name], **present, "reasoning_content": present[name]}
    return present


@functools.lru_cache(8)
def _takes_arguments_as_text(source: str) -> bool:
    """Most templates write a call's arguments as JSON themselves. A few want that done."""
    call = {"id": "call00001", "type": "function", "function": {"name": "f", "arguments": {"a": 1}}}
    template = ChatTemplate(source, {"bos_token": "", "eos_token": ""})

    def written(call: Message) -> str:
        answer = {"role": "assistant", "content": "", "tool_calls": [call]}
        try:
            return template.render([{"role": "user", "content": "?"}, answer])
        except ValueError:
            return ""

    return '{"a": 1}' in written(_with_text_arguments(call)) and '"a"' not in written(call)


def _with_text_arguments(call: Message) -> Message:
    if isinstance(arguments := call["function"]["arguments"], str):
        return call
    text = json.dumps(arguments, ensure_ascii=False)
    return {**call, "function": {**call["function"], "arguments": text}}


def _number_calls(messages: Sequence[dict[str, Any]]) -> None:
    """Gives ids to the calls and results that have none. Mistral's must have 9 characters."""
    count, waiting = 0, []
    for message in messages:
        if calls := message.get("tool_calls"):
            numbered = enumerate(calls, count + 1)
            message["tool_calls"] = [{"id": f"call{n:05}", **call} for n, call in numbered]
            count, waiting = count + len(calls), [call["id"] for call in message["tool_calls"]]
        elif message["role"] == "tool" and waiting:
            message.setdefault("tool_call_id", waiting.pop(0))


@functools.lru_cache(8)
def _compiled(source: str, marked: bool) -> "jinja2.Template":
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    def refuse(reason: str) -> NoReturn:
        raise ValueError(reason)

    def as_filter(tag: re.Match[str]) -> str:
        return tag[1] + ("endfilter" if tag[2] else "filter generation") + tag[3]

    def to_json(value: object, ensure_ascii: bool = False, indent: Any = None, **more: Any) -> str:
        return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **more)

    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    sandbox.filters["generation"] = lambda text: f"{OPEN}{text}{CLOSE}" if marked else text
    sandbox.filters["tojson"] = to_json
    sandbox.globals["raise_exception"] = refuse
    return sandbox.from_string(GENERATION_TAG.sub(as_filter, source))
