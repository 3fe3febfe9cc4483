"""A model's chat template. It comes with the model, so it runs in Jinja's sandbox."""

import dataclasses
import datetime
import functools
import json
import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

from charm_models._base.extras import require

if TYPE_CHECKING:
    import jinja2

Message = Mapping[str, Any]  # A JSON object with a role and, usually, content.
MAX_MESSAGES = 1000
REASONING = ("reasoning_content", "thinking", "reasoning")  # Templates read the first two.
GENERATION_TAG = re.compile(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})")
A_CALL: dict[str, Any] = {
    "id": "call00001",
    "type": "function",
    "function": {"name": "f", "arguments": {"a": 1}},
}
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

    def adapt_messages(self, messages: Sequence[Message]) -> list[Message]:
        """Rewrites roles, tool arguments and call ids into the forms that this template accepts."""
        result = [dict(message) for message in messages]
        for message in result:
            if message["role"] == "developer" and "developer" not in self.source:
                message["role"] = "system"
            if message.get("tool_calls") and _takes_arguments_as_text(self.source):
                message["tool_calls"] = list(map(_with_text_arguments, message["tool_calls"]))
        if "tool_call_id" in self.source:
            _number_calls(result, _takes_any_id(self.source))
        return list(result)


def check_messages(messages: object) -> None:
    form = 'give a list such as [{"role": "user", "content": "..."}]'
    if not isinstance(messages, list | tuple) or not messages:
        raise ValueError(f"the messages are {messages!r:.40}; {form}")
    if len(messages) > MAX_MESSAGES:
        raise ValueError(f"{len(messages):,} messages are over {MAX_MESSAGES:,}; split them")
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
    """Drops null keys, which a template would take as present, and gives reasoning both its
    names."""
    present = {key: value for key, value in message.items() if value is not None}
    for name in REASONING:
        if name in present:
            return {"thinking": present[name], **present, "reasoning_content": present[name]}
    return present


@functools.lru_cache(8)
def _takes_arguments_as_text(source: str) -> bool:
    """Most templates write a call's arguments as JSON themselves. A few want that done."""
    as_text = _written(source, _with_text_arguments(A_CALL))
    return '{"a": 1}' in as_text and '"a"' not in _written(source, A_CALL)


@functools.lru_cache(8)
def _takes_any_id(source: str) -> bool:
    """Mistral's templates refuse a call whose id has not 9 characters, as OpenAI's have not."""
    return bool(_written(source, A_CALL | {"id": "call_1"})) or not _written(source, A_CALL)


def _written(source: str, call: Message) -> str:
    """A conversation that ends in this call, or nothing if the template refuses it."""
    answer = {"role": "assistant", "content": "", "tool_calls": [call]}
    try:
        template = ChatTemplate(source, {"bos_token": "", "eos_token": ""})
        return template.render([{"role": "user", "content": "?"}, answer])
    except ValueError:
        return ""


def _with_text_arguments(call: Message) -> Message:
    if isinstance(arguments := call["function"]["arguments"], str):
        return call
    text = json.dumps(arguments, ensure_ascii=False)
    return {**call, "function": {**call["function"], "arguments": text}}


def _number_calls(messages: Sequence[dict[str, Any]], takes_any: bool) -> None:
    """Gives ids to the calls whose own are absent or won't do, and the same to their results."""
    count = 0
    waiting: list[tuple[object, object]] = []  # The latest calls' old and new ids.
    for message in messages:
        if calls := message.get("tool_calls"):
            waiting = []
            for call in calls:
                count, old = count + 1, call.get("id")
                is_kept = old is not None and (takes_any or len(str(old)) == len(A_CALL["id"]))
                waiting.append((old, old if is_kept else f"call{count:05}"))
            pairs = zip(calls, waiting, strict=True)
            message["tool_calls"] = [{**call, "id": new} for call, (_, new) in pairs]
        elif message["role"] == "tool" and waiting:
            own = message.get("tool_call_id")
            answered = next((pair for pair in waiting if own in (None, pair[0])), None)
            if answered:
                waiting.remove(answered)
                message["tool_call_id"] = answered[1]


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
