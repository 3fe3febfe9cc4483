"""What a record says reaches the tokens, or is reported, or is refused."""

import datetime
import functools
import json

import pyarrow as pa
import pytest
from charm_models import Tokenizer
from charm_models.data import corpus, summary
from models.small_templates import GEMMA, LLAMA, MISTRAL, QWEN
from models.small_tokenizers import for_chats
from models.test_data_formats import as_csv, as_lines, as_parquet
from pyarrow import parquet

tokenizer_with = functools.cache(for_chats)
DATE, DATED = datetime.date(2026, 3, 1), "<s><go>date 01 Mar 2026<stop>"


def turn(role, content=None, **more):
    return {"role": role, "content": content, **more}


def said(role, value, **more):
    return {"from": role, "value": value, **more}


def call(name, arguments):
    return [{"type": "function", "function": {"name": name, "arguments": arguments}}]


def tool(name, **types):
    schema = {"type": "object", "properties": {key: {"type": kind} for key, kind in types.items()}}
    return {"name": name, "description": f'The "{name}" tool.', "parameters": schema}


ASK, ANSWER = turn("user", "Why?"), turn("assistant", "So.")
PLAIN = "<s><go>user:Why?<stop>\n<go>model:«So.<stop>»\n"


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.setattr(summary, "RUN_TOKENS", 9999)

    def load(rows, template=GEMMA, write=as_lines, name="a.jsonl", **options):
        write(tmp_path / name, rows)
        tokenizer = Tokenizer() if template is None else tokenizer_with(template)
        return corpus.load_corpus([tmp_path / name], tokenizer, 300, date=DATE, **options)

    return load


@pytest.fixture
def read(load):
    """The first document with «what counts», and the warnings without their places."""

    def read(rows, template=GEMMA, **options):
        loaded = load(rows if isinstance(rows, list) else [rows], template, **options)
        text = summary.sample(loaded, tokenizer_with(template) if template else Tokenizer())
        return text, [line.partition(": ")[2] for line in loaded.diagnostics.lines()]

    return read


ALPACA = {"instruction": "Add.", "input": "3, 2", "output": "5"}
ADDED = "<s><go>user:Add.\n\n3, 2<stop>\n<go>model:«5<stop>»\n"
BRIEF = PLAIN.replace("Why?", "Be brief.|Why?")
THOUGHT = "<go>user:Why?<stop>\n<go>assistant:«<think>Hm, well.</think>So.<stop>»\n"
CALLED = DATED + '<go>user:Why?<stop><go>assistant:«ping{"port": 7}<stop>»'
KEPT = {
    "alpaca": (ALPACA, GEMMA, ADDED),
    "alpaca without input": ({"instruction": "Why?", "output": "So."}, GEMMA, PLAIN),
    "alpaca without a template": (ALPACA, None, "Add.\n\n3, 2\n\n«5<end>»"),
    "dolly": ({"instruction": "Add.", "context": "3, 2", "response": "5"}, GEMMA, ADDED),
    "history": (ALPACA | {"history": [["Why?", "So."]]}, GEMMA, PLAIN + ADDED[3:]),
    "a system field": ({"system": "Be brief.", "messages": [ASK, ANSWER]}, GEMMA, BRIEF),
    "a system field beside a pair": (
        {"system_prompt": "Be brief.", "prompt": "Why?", "completion": " So."},
        GEMMA,
        "<s>Be brief.\n\nWhy?« So.</s>»",
    ),
    "developer": ({"messages": [turn("developer", "Be brief."), ASK, ANSWER]}, GEMMA, BRIEF),
    "typed roles": (
        {"messages": [turn("Human:", "Why?"), turn("Assistant ", "So.")]},
        GEMMA,
        PLAIN,
    ),
    "messages as text": ({"messages": json.dumps([ASK, ANSWER])}, GEMMA, PLAIN),
    "a refusal": ({"messages": [ASK, turn("assistant", refusal="So.")]}, GEMMA, PLAIN),
    "metadata": (
        {"messages": [ASK, ANSWER], "id": "a b", "dataSource": "A blog", "meta": {"a": "b c"}}
        | {"url": "x", "tier": "gold", "score": 3, "label": True, "prompt": "Why?"},
        GEMMA,
        PLAIN,
    ),
    **{
        name: ({"messages": [ASK, ANSWER | {name: "Hm, well."}]}, QWEN, THOUGHT)
        for name in ("reasoning", "thinking", "reasoning_content")
    },
    "arguments as text": (
        {"messages": [ASK, turn("assistant", tool_calls=call("ping", '{"port":7}'))]},
        LLAMA,
        CALLED,
    ),
    "an older call": (
        {
            "messages": [
                ASK,
                turn("assistant", function_call=call("ping", {"port": 7})[0]["function"]),
            ]
        },
        LLAMA,
        CALLED,
    ),
    "a template that wants arguments as text": (
        {"messages": [ASK, turn("assistant", tool_calls=call("ping", {"port": 7}))]},
        LLAMA.replace("arguments | tojson", "arguments"),
        CALLED,
    ),
    "no calls": (
        {"messages": [ASK, ANSWER | {"tool_calls": []}]},
        LLAMA,
        DATED + "<go>user:Why?<stop><go>assistant:«So.<stop>»",
    ),
    "a system message that only a prompt has": (
        {"messages": [turn("system", "Be brief."), ASK, ANSWER]},
        MISTRAL,
        "<s>[Q]Be brief.|Why?[/Q]«So.</s>»",
    ),
    "the same, with a question repeated": (
        {
            "messages": [
                turn("system", "Be brief."),
                ASK,
                ANSWER,
                ASK,
                turn("assistant", "As said."),
            ]
        },
        MISTRAL,
        "<s>[Q]Why?[/Q]«So.</s>»[Q]Be brief.|Why?[/Q]«As said.</s>»",
    ),
    "two answers in a row": (
        {"messages": [ASK, turn("assistant", "Wait."), ANSWER]},
        QWEN,
        "<go>user:Why?<stop>\n<go>assistant:«Wait.<stop>»\n"
        "<go>assistant:«<think></think>So.<stop>»\n",
    ),
}


@pytest.mark.parametrize(("row", "template", "text"), KEPT.values(), ids=KEPT)
def test_all_is_kept_without_a_word(read, row, template, text):
    assert read(row, template) == (text, [])


def test_named_fields_keep_the_input(read):
    assert read(ALPACA, field="instruction,output") == ("<s>Add.\n\n3, 2«5</s>»", [])
    assert read(dict(zip("qca", ALPACA.values(), strict=True)), field="q,c,a") == (ADDED, [])


USES = [("ping", tool("ping", port="integer"), {"port": 7})]
USES += [("time", tool("time", port="number", zone="string"), {"port": 0.5, "zone": "Åland"})]


@pytest.mark.parametrize("template", [QWEN, LLAMA, MISTRAL], ids=["qwen", "llama", "mistral"])
def test_tools_give_the_same_tokens_from_every_format(load, tmp_path, template):
    def openai(encode):
        return [
            {
                "tools": [{"type": "function", "function": schema}],
                "messages": [
                    turn("system", "Be brief."),
                    ASK,
                    turn("assistant", tool_calls=call(name, encode(arguments))),
                    turn("tool", "It is up."),
                    ANSWER,
                ],
            }
            for name, schema, arguments in USES
        ]

    sharegpt = [
        {
            "system": "Be brief.",
            "tools": json.dumps([schema]),
            "conversations": [
                said("human", "Why?"),
                said("function_call", json.dumps({"name": name, "arguments": arguments})),
                said("observation", "It is up."),
                said("gpt", "So."),
            ],
        }
        for name, schema, arguments in USES
    ]
    plain = load(openai(dict), template)
    text = summary.sample(plain, tokenizer_with(template))
    called, answered = (part.partition("»")[0] for part in text.split("«")[1:])
    assert '{"port": 7}' in called and "So." in answered and "It is up." in text
    others = [
        load(openai(json.dumps), template),
        load(sharegpt, template),
        load(sharegpt, template, as_parquet, "a.parquet"),
        load(openai(dict), template, as_parquet, "a.parquet"),
        # As a table writes itself back, with every row's keys.
        load(parquet.read_table(tmp_path / "a.parquet").to_pylist(), template),
    ]
    assert pa.types.is_list(parquet.read_schema(tmp_path / "a.parquet").field("tools").type)
    assert {other.fingerprint for other in others} == {plain.fingerprint}


def test_ids_that_a_template_refuses_are_replaced_in_calls_and_their_results(read):
    ids = "call_first", "123456789"
    calls = [{"id": each, **call("ping", {})[0]} for each in ids]
    results = [turn("tool", f"<{each}>", tool_call_id=each) for each in reversed(ids)]
    text, _ = read({"messages": [ASK, turn("assistant", tool_calls=calls), *results]}, MISTRAL)
    assert "}call00001[C]" in text
    assert text.endswith("[R]123456789<123456789>[/R][R]call00001<call_first>[/R]")


def test_words_and_the_calls_after_them_are_one_turn(read):
    calls = [said("function_call", json.dumps({"name": n, "arguments": {}})) for n in "ab"]
    text, _ = read({"conversations": [said("human", "Why?"), said("gpt", "So."), *calls]}, QWEN)
    assert text.count("assistant") == 1 and text.count("<call>") == 2


CHAT = {"messages": [ASK, ANSWER]}
TWICE = [ASK, ANSWER | {"reasoning": "Hm, well."}, turn("user", "And?"), ANSWER]
REPORTED = {
    "a field": (CHAT | {"notes": "Two words"}, GEMMA, "the field 'notes' is left out (18 char"),
    "beside a text": ({"text": "a", "title": "A b"}, GEMMA, "the field 'title' is left out (6 "),
    "one word": ({"prompt": "a", "completion": "b", "hint": "x"}, GEMMA, "'hint' is left out (2 "),
    "in a message": ({"messages": [ASK | {"aside": "A b"}, ANSWER]}, GEMMA, "'aside' is left out"),
    "tools": (CHAT | {"tools": [tool("ping")]}, GEMMA, "the field 'tools' is left out (40 "),
    "a role": (
        {"messages": [turn("narrator", "So."), ASK, ANSWER]},
        QWEN,
        "leaves out the text of 'narrator' messages (6 characters)",
    ),
    "earlier reasoning": ({"messages": TWICE}, QWEN, "reasoning of earlier turns (18 characters)"),
    "a weight": ({"messages": [ASK, ANSWER | {"weight": 0.5}]}, GEMMA, "is taken as 1"),
}


@pytest.mark.parametrize(("row", "template", "warning"), REPORTED.values(), ids=REPORTED)
def test_what_is_left_out_is_told_with_its_size(load, row, template, warning):
    for way in [(as_lines, "a.jsonl"), (as_parquet, "a.parquet")]:
        if "tools" in row and way[0] is as_parquet:  # It can't store an empty object.
            row = row | {"tools": json.dumps(row["tools"])}
        line = load([row, row], template, *way).diagnostics.lines()[-1]
        assert warning in line and " 1 and 1 more: " in line


CUTS_REASONING = GEMMA.replace("m.content |", "m.content.split('</think>')[-1] |")
PREFERENCE = {"prompt": "Why?", "chosen": [ASK, ANSWER], "rejected": [ASK, turn("assistant", "No")]}
REFUSED = {
    "reasoning that is cut": (
        {"messages": [ASK, turn("assistant", "<think>Hm, well.</think>So.")]},
        CUTS_REASONING,
        r"line 1: .* leaves out the reasoning of message 2 \(9 characters\), which should count",
    ),
    "reasoning with no place": ({"messages": TWICE[:2]}, LLAMA, "the reasoning of message 2"),
    "a call with no place": (
        {"messages": [ASK, ANSWER | {"tool_calls": call("ping", {})}]},
        GEMMA,
        "the tool calls of message 2",
    ),
    "words beside a call": (
        {"messages": [ASK, turn("assistant", "Why?", tool_calls=call("ping", {}))]},
        LLAMA,
        "the text of message 2",
    ),
    "a bad answer that is joined to a good one": (
        {"messages": [ASK, ANSWER, turn("assistant", "No.", train=False)]},
        MISTRAL.replace("{{- eos_token }}", "{{- eos_token if loop.last }}"),
        "joins turns",
    ),
    "broken arguments": (
        {"messages": [ASK, turn("assistant", tool_calls=call("ping", "{port"))]},
        QWEN,
        "'arguments' is not valid JSON",
    ),
    "preferences": (PREFERENCE, GEMMA, "'chosen' and 'rejected' .* --field prompt,chosen"),
    "beside messages": (PREFERENCE | {"messages": [ASK]}, GEMMA, "'chosen' and 'rejected'"),
    "a label of 0": ({"prompt": "a", "completion": "b", "label": 0}, GEMMA, "'label' is 0"),
    "parts of a turn": (
        {"messages": [ASK, ANSWER | {"train_detail": [{"train": False}]}]},
        GEMMA,
        "'train_detail' marks parts",
    ),
}


@pytest.mark.parametrize(("row", "template", "message"), REFUSED.values(), ids=REFUSED)
def test_what_should_count_and_would_not_is_refused(load, row, template, message):
    with pytest.raises(ValueError, match=message):
        load([row], template)


@pytest.mark.parametrize("chosen", [[ASK, ANSWER], [ANSWER], said("gpt", "So.")])
def test_the_advice_for_preferences_trains_on_the_chosen(read, chosen):
    left = ["the field 'rejected' is left out (2 characters)"]
    assert read(PREFERENCE | {"chosen": chosen}, field="prompt,chosen") == (PLAIN, left)


@pytest.mark.parametrize(
    "mark", [{"train": False}, {"weight": 0}, {"loss": "no"}, {"masked": True}]
)
def test_a_marked_turn_does_not_count(read, mark):
    text, _ = read({"messages": [ASK, turn("assistant", "No.", **mark), ASK, ANSWER]})
    assert text == "<s><go>user:Why?<stop>\n<go>model:No.<stop>\n" + PLAIN[3:]


@pytest.mark.parametrize("name", ["label", "kto_tag", "train"])
@pytest.mark.parametrize("way", [{}, {"write": as_csv, "name": "a.csv"}], ids=["json", "csv"])
def test_a_record_marked_as_bad_is_skipped(read, name, way):
    rows = [{"prompt": "a", "completion": text, name: text == "b"} for text in "xb"]
    skipped = f"{name!r} marks the record as not to be trained on, so skipped"
    assert read(rows, **way) == ("<s>a«b</s>»", [skipped])


def test_an_answer_without_an_end_token_gets_one(read):
    text, (warning,) = read(CHAT, GEMMA.replace("<stop>", "[end]"))
    assert text.endswith("«So.[end]\n</s>»") and "one is added" in warning


def test_a_cache_is_for_one_date_only_where_the_template_writes_it(tmp_path):
    as_lines(path := tmp_path / "a.jsonl", [CHAT])
    for template, count in [(GEMMA, 1), (LLAMA, 2)]:
        for date in (DATE, DATE + datetime.timedelta(1)):
            tokenizer, cache = tokenizer_with(template), tmp_path / str(count)
            corpus.load_corpus([path], tokenizer, 300, cache_dir=cache, date=date)
        assert len(list(cache.iterdir())) == count
