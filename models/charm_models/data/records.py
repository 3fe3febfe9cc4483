"""Interprets a record, a JSON object or a table's row, as a document."""

import functools
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from charm_models.data import dropped_text, skip_flags
from charm_models.data.documents import (
    Conversation,
    Diagnostics,
    Document,
    PromptCompletion,
    Text,
    TokenRow,
)
from charm_models.data.json_values import shown, unpacked
from charm_models.data.messages import JsonObject, read_messages, read_tools

DataRecord = Mapping[str, Any]  # As yet unchecked.
CHATS = ("messages", "conversations")
# Alpaca's and Dolly's. Their second field may be absent.
INSTRUCTIONS = ("instruction,input,output", "instruction,context,response")
FIELDS = ("text", *CHATS, "input_ids", "prompt,completion", "conversation", *INSTRUCTIONS)
LOSS_MASKS = ("loss_mask", "completion_mask", "assistant_masks")
BESIDE_IDS = ("labels", "attention_mask", "position_ids", *LOSS_MASKS)
SYSTEM, TOOLS = ("system", "system_prompt"), ("tools", "functions")
BESIDE_CHATS = (*SYSTEM, *TOOLS, "history", "documents", "chat_template_kwargs")
IGNORED_LABEL = -100
SURROGATE = re.compile("[\ud800-\udfff]")


def columns(field: str | None) -> set[str]:
    """The names of all the fields that `document` reads."""
    names = [*FIELDS, *BESIDE_IDS, *BESIDE_CHATS, *skip_flags.NAMES, field or "text"]
    return {*",".join(names).split(","), field or "text"}


@functools.lru_cache(64)
def readable(names: tuple[str, ...], field: str | None) -> list[list[str]]:
    """The ways in which a record with these names can be read, each as the fields that it takes."""
    present, ways = set(names), []
    for choice in [field] if field else FIELDS:
        way = [choice] if choice in present else [name.strip() for name in choice.split(",")]
        needed = way[::2] if choice in INSTRUCTIONS else way
        if len(way) <= 3 and present.issuperset(needed):
            ways.append(way)
    return ways


def document(
    record: object, place: str, field: str | None, diagnostics: Diagnostics
) -> Document | None:
    """The record as a document, or None if it is flagged as not to be trained on.

    It is read from ``field``, or else from the first of `FIELDS` that it has. Two fields are a
    prompt and its completion, and three are an instruction, its input and the answer.
    """
    try:
        if not isinstance(record, dict):
            raise ValueError(f'not a JSON object; write each as {{"{field or "text"}": "..."}}')
        names = _chosen_fields(record, place, field, diagnostics)
        rest = {name: value for name, value in record.items() if name not in names}
        found = _read(record, names, rest, place, diagnostics)
        # Beside a text or token ids, a label is a class and a mask is one for each token.
        is_answer = isinstance(found, PromptCompletion | Conversation)
        given = rest if is_answer else {"train": rest.get("train")}
        if isinstance(found, PromptCompletion) and _is_the_answer(
            rest.get("label"), found.completion
        ):
            given = {**given, "label": None}
        if name := skip_flags.excluding_field(given, place, diagnostics):
            diagnostics.warn(
                f"{name!r} marks the record as not to be trained on, so skipped", place
            )
            return None
    except ValueError as error:
        raise ValueError(f"{place}: {error}") from error
    if isinstance(found, PromptCompletion):
        dropped_text.check_fields(rest, found.prompt + found.completion, place, diagnostics)
    elif not isinstance(found, Conversation):  # Whose text only its template knows.
        dropped_text.check_fields(
            rest, record[names[0]] if type(found) is Text else "", place, diagnostics
        )
    return found


def _chosen_fields(
    record: DataRecord, place: str, field: str | None, diagnostics: Diagnostics
) -> list[str]:
    ways = readable(tuple(record), field)
    names, *others = [w for w in ways if record[w[-1]] not in (None, "")] or ways or [[]]
    is_preference = all(_is_answer(record.get(name)) for name in ("chosen", "rejected"))
    reads_one = names and (names[-1] == "rejected" or record[names[-1]] == record.get("chosen"))
    if is_preference and not reads_one:
        asked = [n for n in ("prompt", "question", "instruction", *CHATS) if record.get(n)]
        raise ValueError(
            "'chosen' and 'rejected' are a preference pair, and there is no preference training;"
            f" to train on the chosen answers, give --field {','.join([*asked[:1], 'chosen'])}"
        )
    if not names:
        wanted = repr(field) if field else "'text', 'messages', 'input_ids' or 'prompt,completion'"
        raise ValueError(
            f"no field {wanted}; it has {', '.join(map(repr, record)) or 'none'}. Name one with"
            " --field, a prompt and its completion as --field question,answer, or a user's turn in"
            " two parts and its answer as --field question,context,answer"
        )
    for other in others:
        chosen, other_name = ",".join(names), ",".join(other)
        diagnostics.warn(f"read {chosen!r} and not {other_name!r}; choose with --field", place)
    return names


def _is_the_answer(label: object, completion: str) -> bool:
    """Whether the label just repeats the completion, as in a true-or-false task."""
    return str(label).lower() == completion.strip().lower()


def _is_answer(value: object) -> bool:
    return isinstance(value, str | list | dict) and str(value).lower() not in (
        "",
        *skip_flags.TRUTH,
    )


def _read(
    record: DataRecord, names: Sequence[str], rest: DataRecord, place: str, diagnostics: Diagnostics
) -> Document:
    first, last = record[names[0]], record[names[-1]]
    if len(names) == 1:
        value = unpacked(last, repr(names[0])) if names[0] in CHATS else last
        if isinstance(value, list) and all(type(item) is int for item in value):
            return _row(record, np.array(value), place)
        if isinstance(value, list) and (names[0] in CHATS or isinstance(value[0], dict)):
            return _conversation(rest, [], value, place, diagnostics)
        if names[0] in (*CHATS, "input_ids") and value != "":
            raise ValueError(
                f"{names[0]!r} is {shown(value)}; give a list of messages or of token ids"
            )
        return Text(_text(record, names[0]), place)
    if len(names) == 2 and (isinstance(first, list) or isinstance(last, list | dict)):
        prompt, answer = _turns(record, names[0], "user"), _turns(record, names[1], "assistant")
        # Some preference sets repeat the prompt before each answer.
        repeats = read_messages(answer)[: len(prompt)] == read_messages(prompt)
        return _conversation(rest, prompt, answer[repeats * len(prompt) :], place, diagnostics)
    inputs = names[1:-1] or ["input"] * (names[0] == "instruction" and "input" in rest)
    parts = [_text(record, names[0]), *(_cell(record, name) for name in inputs)]
    question, answer_text = "\n\n".join(filter(None, parts)), _text(record, names[-1])
    system = _system(rest)
    prompt_text = f"{system}\n\n{question}" if system not in question else question
    if len(names) == 2:
        return PromptCompletion(prompt_text, answer_text, place)
    turns = [{"role": "user", "content": question}, {"role": "assistant", "content": answer_text}]
    found = _conversation(rest, [], turns, place, diagnostics)
    return found._replace(plain=PromptCompletion(f"{prompt_text}\n\n", answer_text, place))


def _text(record: DataRecord, name: str) -> str:
    if not isinstance(value := record[name], str):
        raise ValueError(f"{name!r} is {shown(value)}; give text, messages or token ids")
    if SURROGATE.search(value):
        raise ValueError(f"{name!r} has half of a surrogate pair; fix or drop the line")
    return value


def _cell(record: DataRecord, name: str) -> str:
    """A text that may be absent."""
    return "" if record.get(name) is None else _text(record, name)


def _system(rest: DataRecord) -> str:
    texts = (_text(rest, name) for name in SYSTEM if isinstance(rest.get(name), str))
    return "\n\n".join(dict.fromkeys(filter(str.strip, texts)))


def _turns(record: DataRecord, name: str, role: str) -> list[Any]:
    if isinstance(value := record[name], list | dict):
        return value if isinstance(value, list) else [value]
    return [{"role": role, "content": _text(record, name)}]


def _conversation(
    rest: DataRecord, prompt: list[Any], given: list[Any], place: str, diagnostics: Diagnostics
) -> Conversation:
    """The messages ``prompt``, then ``given``. Only the answers in ``given`` count in the loss."""
    tools = read_tools(rest.get("tools") or rest.get("functions"))
    opening = _history(rest.get("history")) if given else []
    messages = read_messages([*opening, *prompt, *given], tools)
    answered = len(read_messages([*opening, *prompt], tools)) if prompt else 0
    if (system := _system(rest)) and not any(system in m.get("content", "") for m in messages[:1]):
        if messages[0]["role"] in ("system", "developer"):
            messages[0]["content"] = f"{system}\n\n{messages[0]['content']}"
        else:
            messages, answered = [{"role": "system", "content": system}, *messages], answered + 1
    skipped = {
        number
        for number, message in enumerate(messages)
        if message["role"] == "assistant"
        and (number < answered or skip_flags.excluding_field(message, place, diagnostics))
    }
    variables = unpacked(rest.get("chat_template_kwargs") or {}, "'chat_template_kwargs'")
    if not isinstance(variables, dict):
        raise ValueError(f"'chat_template_kwargs' is {shown(variables)}; give an object")
    variables = {"tools": tools or None, "documents": rest.get("documents") or None, **variables}
    # What was spelled as JSON is checked as it was read.
    checked = {**rest, "history": opening or rest.get("history"), "tools": tools}
    checked["functions"] = rest.get("tools") and rest.get("functions")
    checked["chat_template_kwargs"] = {k: variables[k] for k in list(variables)[2:]}
    return Conversation(messages, skipped, variables, checked, place)


def _history(given: object) -> list[JsonObject]:
    """Earlier questions and answers in pairs, as beside an instruction."""
    pairs = unpacked(given, "'history'") if str(given).startswith(("[[", "[]")) else None
    if not isinstance(pairs, list) or not all(isinstance(p, list) and len(p) == 2 for p in pairs):
        return []
    roles = "user", "assistant"
    return [{"role": r, "content": text} for p in pairs for r, text in zip(roles, p, strict=True)]


def _row(record: DataRecord, tokens: np.ndarray, place: str) -> TokenRow:
    def beside(name: str, allowed: np.ndarray | None = None) -> np.ndarray | None:
        value = record.get(name)
        if isinstance(value, str) and re.match(r"\s*\[|\s*-?\d+[\s,]+-?\d", value):
            raise ValueError(f"{name!r} is the text {shown(value)}; give a list of numbers")
        if not isinstance(value, list):  # Such as the label of a class.
            return None
        if len(value) != len(tokens) or not all(isinstance(item, int | float) for item in value):
            raise ValueError(f"{name!r} is no list of {len(tokens)} numbers; give one a token")
        if allowed is not None and not np.isin(value, allowed).all():
            raise ValueError(f"{name!r} has more than 0 and 1; give each document its own row")
        return np.array(value)

    masks = {name: beside(name, np.arange(2)) for name in ("attention_mask", *LOSS_MASKS)}
    real = np.ones(len(tokens), bool) if (seen := masks["attention_mask"]) is None else seen == 1
    counted = np.all([real, *(mask == 1 for mask in masks.values() if mask is not None)], axis=0)
    if (labels := beside("labels")) is not None:
        counted &= labels != IGNORED_LABEL
        if (labels != tokens)[counted].any():
            raise ValueError(
                f"'labels' differ from the token ids; give each token's own id or {IGNORED_LABEL},"
                " not shifted"
            )
    if (positions := beside("position_ids")) is not None and (np.diff(positions[real]) != 1).any():
        raise ValueError("'position_ids' start again; give each document its own row")
    return TokenRow(tokens[real], None if counted.all() else counted[real], place)
