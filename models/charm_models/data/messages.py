"""Messages and tools as data sets write them, turned into the one form that chat templates take."""

import json
import unicodedata
from collections.abc import Mapping, Sequence
from typing import Any

from charm_models.data.json_values import shown, unpacked
from charm_models.tokenizer.template import REASONING, check_messages

JsonObject = dict[str, Any]
CALL = "function_call"
ROLES = {
    "user": ("human", "prompter"),
    "assistant": ("gpt", "chatgpt", "bot", "ai", "model"),
    "tool": ("observation", "function", "function_response", "tool_response", "ipython"),
    CALL: ("tool_call",),
}
ALIASES = {alias: role for role, aliases in ROLES.items() for alias in aliases}


def read_messages(given: Sequence[object], tools: Sequence[JsonObject] = ()) -> list[JsonObject]:
    """Normalises messages in OpenAI's or ShareGPT's form. Unknown keys are kept."""
    messages: list[Any] = []
    for number, item in enumerate(given, 1):
        message = unpacked(item, f"message {number}")
        if isinstance(message, dict):
            message = _message(message)
            if message.get("role") == CALL:
                calls = unpacked(message.pop("content", None), f"the call in message {number}")
                message |= {"role": "assistant", "tool_calls": message.get("tool_calls", calls)}
                # ShareGPT gives a turn's words and each of its calls a message of their own.
                if messages and _same_turn(messages[-1], message):
                    messages[-1].setdefault("tool_calls", []).extend(_calls(message, tools))
                    continue
            if calls := _calls(message, tools):
                message["tool_calls"] = calls
        messages.append(message)
    check_messages(messages)
    return messages


def read_tools(given: object) -> list[JsonObject]:
    """Normalises tool definitions to ``{"type": "function", "function": ...}``."""
    tools = []
    for tool in _objects(given, "'tools'"):
        tool = _without_filling(tool)
        if "name" in tool and tool.get("type", "function") == "function":
            tool = {"type": "function", "function": {k: v for k, v in tool.items() if k != "type"}}
        if isinstance(function := tool.get("function"), dict) and "parameters" in function:
            function["parameters"] = unpacked(function["parameters"], "a tool's 'parameters'")
        tools.append(tool)
    return tools


def _message(given: Mapping[str, Any]) -> JsonObject:
    message = {key: value for key, value in given.items() if value is not None}
    for name, other in [("role", "from"), ("content", "value"), ("content", "refusal")]:
        if name not in message and other in message:
            message[name] = message.pop(other)
    if isinstance(role := message.get("role"), str):
        role = unicodedata.normalize("NFKC", role).strip().rstrip(".:").lower()
        message["role"] = role = ALIASES.get(role, role)
    for name in REASONING:
        if message.get(name) == "" and any(message.get(other) for other in REASONING):
            del message[name]
    content = message.get("content")
    if isinstance(content, list) and content and all(map(_is_text_part, content)):
        message["content"] = "".join(part["text"] for part in content)
    elif role == "tool" and not isinstance(content, str | None):
        message["content"] = json.dumps(content, ensure_ascii=False)
    elif isinstance(content, list) and role != CALL:
        if content:
            raise ValueError("a message has a part that is not text; drop that part")
        message["content"] = ""
    return message


def _is_text_part(part: object) -> bool:
    is_text = isinstance(part, dict) and isinstance(part.get("text"), str)
    return is_text and str(part.get("type", "text")).endswith("text")  # type: ignore[attr-defined]


def _same_turn(earlier: object, later: JsonObject) -> bool:
    def rest(message: JsonObject) -> JsonObject:
        return {k: v for k, v in message.items() if k not in ("content", "tool_calls", *REASONING)}

    has_reasoning = any(name in later for name in REASONING)
    return isinstance(earlier, dict) and rest(earlier) == rest(later) and not has_reasoning


def _calls(message: JsonObject, tools: Sequence[JsonObject]) -> list[JsonObject]:
    """Removes the tool calls from the message, and returns them normalised."""
    calls = []
    for name in ("tool_calls", CALL):
        for call in _objects(message.pop(name, None), "a tool call"):
            function = unpacked(call.get("function") or call, "a tool call")
            if not isinstance(function, dict) or not isinstance(function.get("name"), str):
                raise ValueError(f"the tool call {shown(call)} has no name; give one")
            arguments = _arguments(function, tools)
            known = {"type": "function", "function": {"name": function["name"], **arguments}}
            calls.append({"id": call["id"], **known} if call.get("id") else known)
    return calls


def _arguments(function: JsonObject, tools: Sequence[JsonObject]) -> JsonObject:
    """A call's arguments. Parquet fills in other rows' keys as nulls and may turn integers into
    floats, so the tool's declared parameters are used to undo both.
    """
    given = {k: v for k, v in function.items() if k not in ("name", "id", "type") and v is not None}
    if len(given) > 1 or given.keys() - {"arguments", "parameters", "args", "input"}:
        raise ValueError(f"a tool call has {', '.join(map(repr, given))}; put all in 'arguments'")
    arguments = unpacked(next(iter(given.values()), None) or {}, "a tool call's 'arguments'")
    declared = _parameters(function["name"], tools)
    if not isinstance(arguments, dict) or declared is None:
        return {"arguments": arguments}
    kept = {name: x for name, x in arguments.items() if x is not None or name in declared}
    for name, x in kept.items():
        is_integer = isinstance(kind := declared.get(name), dict) and kind.get("type") == "integer"
        if is_integer and isinstance(x, float) and x.is_integer():
            kept[name] = int(x)
    return {"arguments": kept}


def _parameters(name: str, tools: Sequence[JsonObject]) -> JsonObject | None:
    for tool in tools:
        if isinstance(function := tool.get("function"), dict) and function.get("name") == name:
            schema = function.get("parameters")
            if isinstance(schema, dict) and isinstance(schema.get("properties"), dict):
                return schema["properties"]
    return None


def _objects(given: object, name: str) -> list[JsonObject]:
    found = unpacked(given or [], name)
    items = [unpacked(item, name) for item in (found if isinstance(found, list) else [found])]
    objects = [item for item in items if isinstance(item, dict)]
    if len(objects) < len(items):
        raise ValueError(f"{name} is {shown(given)}; give JSON objects")
    return objects


def _without_filling(schema: Any) -> Any:
    """Drops the nulls that a table filled into a JSON schema, but not a null default or const."""
    if not isinstance(schema, dict):
        return schema
    return {
        key: _without_filling(value)
        for key, value in schema.items()
        if value is not None or key in ("default", "const")
    }
